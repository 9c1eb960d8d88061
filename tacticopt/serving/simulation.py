"""A discrete-event simulation of the batcher, to shortlist the configurations worth a real run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from heapq import heapreplace
from itertools import cycle

import numpy as np

from tacticopt.core.records.serving import CurvePoint, ServerConfig
from tacticopt.core.records.tensors import Array
from tacticopt.serving.load_generator import Queue, allowed_late, poisson_arrivals
from tacticopt.serving.service_times import Samples

# Nearer to its capacity, a drift of a few percent in the device's speed overloads a server.
MOST_LOAD = 0.9
# At this load, under 1% of requests meet another, so the p99 is that of a lone request.
IDLE_LOAD = 0.002

_FEWEST_REQUESTS = 3000
_FULL_BATCHES = 200
_RESOLUTION = 1.02
_CURVE_LOADS = (0.02, 0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.85, 0.9, 0.95)

_FINALISTS = 3
# A configuration that is simulated to be this far behind the best gets no real run.
_CONTENDING = 0.75
# A plan uses only this share of the time that the limit leaves for waiting, so that it holds again.
_SLACK_USED = 0.9
_DELAY_SHARES = (0.05, 0.2)


class QueueSimulation:
    def __init__(self, samples: Samples, requests: int = _FEWEST_REQUESTS) -> None:
        self._samples = samples
        self._requests = max(requests, _FEWEST_REQUESTS)

    def longer(self, requests: int) -> "QueueSimulation":
        """Under a high load, the long queues that set the p99 are too rare for a short run."""
        return QueueSimulation(self._samples, requests)

    def without_noise(self) -> "QueueSimulation":
        cells = self._samples.cells.items()
        medians = {cell: np.median(own, axis=0, keepdims=True) for cell, own in cells}
        return QueueSimulation(replace(self._samples, cells=medians))

    def configs(self, delays_ms: tuple[float, ...]) -> Iterator[ServerConfig]:
        for contexts, size in self._samples.cells:
            for delay_ms in (0.0, *delays_ms) if size > 1 else (0.0,):
                yield ServerConfig(size, contexts, delay_ms)

    def capacity(self, config: ServerConfig) -> float:
        """The requests a second under a backlog."""
        return self._samples.under_backlog(config.contexts, config.max_batch).rate_per_s

    def latencies_ms(self, config: ServerConfig, rate_per_s: float) -> Array:
        # The same seed for every configuration and rate, so that they differ by no luck.
        random = np.random.default_rng(0)
        count = max(self._requests, _FULL_BATCHES * min(config.max_batch, 128))
        arrivals = poisson_arrivals(rate_per_s, count, random)
        samples, contexts = self._samples, range(1, config.contexts + 1)
        own = samples.cells[config.contexts, config.max_batch]
        noise = cycle(random.permutation((own / own.mean(axis=0)).ravel()).tolist())
        queue = Queue(arrivals, kinds := samples.mix.draw(count, random), config)
        means_s = [samples.means_s(busy, config.max_batch).tolist() for busy in contexts]
        free_at, head, start = [0.0] * config.contexts, 0, 0.0
        sizes, finished = [], []
        while head < count:
            start = max(start, free_at[0], queue.due_time(head))
            end = queue.batch_end(head, start)
            others = sum(time > start for time in free_at)
            finished.append(start + means_s[others][end - head - 1][kinds[head]] * next(noise))
            sizes.append(end - head)
            heapreplace(free_at, finished[-1])
            head = end
        latencies: Array = 1000 * (np.repeat(finished, sizes) - arrivals)
        return latencies

    def p99_ms(self, config: ServerConfig, rate_per_s: float) -> float:
        return float(np.quantile(self.latencies_ms(config, rate_per_s), 0.99))

    def highest_rate(
        self, config: ServerConfig, is_met: Callable[[Array, float], bool], least: float = 0.0
    ) -> float | None:
        """The highest rate whose latencies are acceptable, unless that is below `least`."""
        high = MOST_LOAD * self.capacity(config)
        low = max(least, IDLE_LOAD * self.capacity(config))
        if low > high or not is_met(self.latencies_ms(config, low), low):
            return None
        middle = high
        while high > _RESOLUTION * low:
            if is_met(self.latencies_ms(config, middle), middle):
                low = middle
            else:
                high = middle
            middle = math.sqrt(low * high)
        return low

    def curve(self, config: ServerConfig) -> tuple[CurvePoint, ...]:
        rates = (load * self.capacity(config) for load in _CURVE_LOADS)
        return tuple(CurvePoint(rate, self.p99_ms(config, rate)) for rate in rates)


@dataclass(frozen=True)
class Limit:
    p99_ms: float
    # The median time of a lone request, of the shape that sets the p99.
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


def fastest(simulation: QueueSimulation, limit: Limit, requests: int) -> dict[ServerConfig, float]:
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


def quickest(simulation: QueueSimulation, rate_per_s: float, alone_ms: float) -> list[ServerConfig]:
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
