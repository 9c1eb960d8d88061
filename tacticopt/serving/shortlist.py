"""Ranking server configurations by simulation, for the few that are worth a real run."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tacticopt.core.records.serving import ServerConfig
from tacticopt.core.records.tensors import Array
from tacticopt.serving.simulation import MOST_LOAD, Simulation
from tacticopt.serving.verdicts import allowed_late

_FINALISTS = 3
# A configuration that is simulated to be this far behind the best gets no real run.
_CONTENDING = 0.75
# A plan uses only this share of the time that the limit leaves for waiting, so that it holds again.
_SLACK_USED = 0.9
_DELAY_SHARES = (0.05, 0.2)


@dataclass(frozen=True)
class Limit:
    p99_ms: float
    # The median time of a lone request.
    alone_ms: float
    # How many requests the confirmation would have at a rate.
    requests_at: Callable[[float], int]

    @property
    def aim_ms(self) -> float:
        return self.alone_ms + _SLACK_USED * (self.p99_ms - self.alone_ms)

    def is_met(self, latencies_ms: Array, rate_per_s: float) -> bool:
        """Whether simulated latencies leave a margin, and would pass the confirmation."""
        requests = self.requests_at(rate_per_s)
        late_share = (allowed_late(requests) + 0.5) / requests
        p99, tail = np.quantile(latencies_ms, (0.99, 1 - late_share))
        return bool(p99 <= self.aim_ms and tail <= self.p99_ms)


def handicap(config: ServerConfig) -> float:
    """The factor by which a configuration must beat the plainest, so that noise adds no part."""
    delay = 1.03 if config.queue_delay_ms else 1.0
    return delay * 1.02 ** (config.contexts - 1) * math.pow(1.005, math.log2(config.max_batch))


def fastest(simulation: Simulation, limit: Limit, requests: int) -> dict[ServerConfig, float]:
    """The configurations that carry most within the limit, with their rates. The best is first.

    The rates are from simulations of so many requests.
    """
    # No delay is worth more than a few requests' time, however generous the limit.
    slack_ms = min(limit.p99_ms - limit.alone_ms, 20 * limit.alone_ms)
    configs = simulation.configs(_delays_ms(slack_ms))
    rates: dict[ServerConfig, float] = {}
    for config in sorted(configs, key=simulation.capacity, reverse=True):
        least = _CONTENDING * max(rates.values(), default=0.0)
        if rate := simulation.highest_rate(config, limit.is_met, least):
            rates[config] = rate
    finalists = _finalists({config: rate / handicap(config) for config, rate in rates.items()})
    longer = simulation.longer(requests)
    for config in finalists:
        least = rates[config] / 2
        rates[config] = longer.highest_rate(config, limit.is_met, least) or least
    finalists.sort(key=lambda config: -rates[config] / handicap(config))
    return {config: rates[config] for config in finalists}


def quickest(simulation: Simulation, rate_per_s: float, alone_ms: float) -> list[ServerConfig]:
    """The configurations that have the lowest p99 at this rate. The best is first."""
    merits = {
        config: 1 / (simulation.p99_ms(config, rate_per_s) * handicap(config))
        for config in simulation.configs(_delays_ms(4 * alone_ms))
        if rate_per_s <= MOST_LOAD * simulation.capacity(config) * (1 + 1e-9)
    }
    return _finalists(merits)


def _delays_ms(slack_ms: float) -> tuple[float, ...]:
    """Whole microseconds, which is how Triton takes them."""
    delays = (round(float(f"{share * slack_ms:.2g}"), 3) for share in _DELAY_SHARES)
    return tuple(dict.fromkeys(delay for delay in delays if delay > 0))


def _finalists(merits: dict[ServerConfig, float]) -> list[ServerConfig]:
    """The best of each number of contexts first: the simulation is least sure of their overlap."""
    ranked = sorted(merits, key=lambda config: -merits[config])
    ranked = [config for config in ranked if merits[config] >= _CONTENDING * merits[ranked[0]]]
    places = {
        config: sum(other.contexts == config.contexts for other in ranked[:place])
        for place, config in enumerate(ranked)
    }
    return sorted(ranked, key=places.__getitem__)[:_FINALISTS]
