"""A batch's time from host to host, by its shape and size and by the number of busy contexts."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from tacticopt.core.errors import BackendError
from tacticopt.core.records.serving import Goal, ServerConfig, ServiceTime
from tacticopt.core.records.tensors import Array
from tacticopt.core.text import counted
from tacticopt.serving.mix import Mix
from tacticopt.serving.testbed import CONTEXTS, Choices, Testbed

# Another context must add this much throughput, or no more are tried.
_WORTHWHILE = 1.03
# A batch size is sampled for this long, or for so many rounds if the time allows.
_AMPLE_S = 0.25
_AMPLE_ROUNDS = 30
_MOST_BATCHES = 1000
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Samples:
    mix: Mix
    # By the number of busy contexts and the batch size: seconds, with a column for each kind.
    cells: dict[tuple[int, int], Array] = field(default_factory=dict)

    def means_s(self, busy: int, largest: int) -> Array:
        """By size from 1 and by kind, while so many contexts are busy, or the next count up."""
        contexts = min(count for count, _ in self.cells if count >= busy)
        sizes = sorted(size for count, size in self.cells if count == contexts)
        by_kind = np.transpose([self.cells[contexts, size].mean(axis=0) for size in sizes])
        return np.transpose([np.interp(range(1, largest + 1), sizes, each) for each in by_kind])

    def under_backlog(self, contexts: int, limit: int) -> ServiceTime:
        batches = self.mix.batches(limit)
        mean_s = np.average(self.means_s(contexts, limit), weights=batches)
        mean_batch = float(1 / batches.sum()) if len(self.mix) > 1 else None
        return ServiceTime(contexts, limit, 1000 * float(mean_s), mean_batch)

    def rates(self, contexts: int) -> dict[int, float]:
        """The requests a second under a backlog, by the batch limit."""
        sizes = (size for count, size in self.cells if count == contexts)
        return {size: self.under_backlog(contexts, size).rate_per_s for size in sizes}

    @property
    def alone_s(self) -> Array:
        """The times of a lone request of the kind that sets the p99."""
        alone = self.cells[1, 1]
        return alone[:, self.mix.at_p99(np.median(alone, axis=0))]

    @property
    def usual_s(self) -> float:
        """A lone request's median time, averaged over the kinds."""
        return float(np.median(self.cells[1, 1], axis=0) @ self.mix.shares)


def measure_service_times(
    testbed: Testbed,
    choices: Choices,
    goal: Goal,
    seconds: float,
    clock: Callable[[], float],
    notify: Callable[[str], None],
) -> Samples:
    """Sample the configurations that fit the goal, for about so many seconds."""
    counts = [count for count in CONTEXTS if count <= choices.most_contexts]
    cell_s = seconds / (len(counts) * len(choices.batch_sizes))
    # A lone request's time decides whether a limit can be met at all, so it gets more samples.
    cells = {(1, 1): _saturated(testbed, ServerConfig(), 2 * cell_s, effort=4)}
    samples = Samples(testbed.mix, cells)
    sizes, best_rate = list(choices.batch_sizes), 0.0
    for contexts in counts:
        for size in sizes:
            config, started = ServerConfig(size, contexts), clock()
            if goal.max_memory and testbed.footprint.of(config) > goal.max_memory:
                break
            try:
                if (contexts, size) not in cells:
                    cells[contexts, size] = _saturated(testbed, config, cell_s)
            except BackendError as error:
                tried = f"{counted(contexts, 'context')} at a batch of {size}"
                notify(f"Nothing from {tried} on was tried: {error.cause}")
                return samples
            quickest_ms = 1000 * np.median(cells[contexts, size], axis=0).min()
            is_late = goal.p99_ms and quickest_ms > goal.p99_ms
            is_spent = clock() - started > seconds / 2 and not _still_gains(samples, contexts, size)
            if is_late or is_spent:
                break
        rates = samples.rates(contexts)
        if not rates or max(rates.values()) < _WORTHWHILE * best_rate:
            break
        sizes, best_rate = list(rates), max(rates.values())
    return samples


def _still_gains(samples: Samples, contexts: int, size: int) -> bool:
    rates = list(samples.rates(contexts).values())
    return size > 1 and rates[-1] > 1.2 * max(rates[:-1])


def _saturated(testbed: Testbed, config: ServerConfig, seconds: float, effort: int = 1) -> Array:
    """The times of full batches of each kind in turn, with every context kept busy."""
    testbed.warm(config.contexts, [config.max_batch])
    count = len(testbed.mix)

    def run(rounds: int, fewest_each: int) -> Array:
        each = max(fewest_each, math.ceil(rounds * config.contexts / count))
        kinds = np.repeat(range(count), config.max_batch).tolist() * each
        responses = testbed.serve(config, [0.0] * len(kinds), kinds=kinds)
        return responses.service_times.reshape(each, count)

    round_s = float(run(1, 1).mean())
    ample = effort * max(_AMPLE_S / round_s, _AMPLE_ROUNDS)
    rounds = min(ample, seconds / round_s, _MOST_BATCHES / config.contexts)
    return run(max(_FEWEST_ROUNDS, int(rounds)), _FEWEST_ROUNDS)
