"""Measuring how long batches take from host to host, with one context busy and with several."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from tacticopt.core.errors import BackendError
from tacticopt.core.records.serving import Goal, ServerConfig, ServiceTime
from tacticopt.core.records.tensors import Array
from tacticopt.core.text import counted
from tacticopt.serving.testbed import Testbed

# Samples in seconds, by the number of busy contexts and the batch size.
Samples = dict[tuple[int, int], Array]

_CONTEXTS = (1, 2, 3, 4, 6, 8)
# Another context must add this much throughput, or no more are tried.
_WORTHWHILE = 1.03
# A batch size is sampled for this long, or for so many rounds if the time allows.
_AMPLE_S = 0.25
_AMPLE_ROUNDS = 30
_MOST_BATCHES = 1000
_FEWEST_ROUNDS = 3


@dataclass(frozen=True)
class Choices:
    """The bounds of the configurations that a plan may have."""

    batch_sizes: tuple[int, ...] = (1,)
    most_contexts: int = _CONTEXTS[-1]


def batch_sizes(largest: int, tuned: Sequence[int]) -> tuple[int, ...]:
    """Powers of two, the largest size, and the sizes that the engine was tuned for."""
    powers = (1 << power for power in range(largest.bit_length()))
    return tuple(sorted({*powers, largest, *(size for size in tuned if size <= largest)}))


def measure_service_times(
    testbed: Testbed,
    choices: Choices,
    goal: Goal,
    seconds: float,
    clock: Callable[[], float],
    notify: Callable[[str], None],
) -> Samples:
    """Sample the configurations that fit the goal, for about so many seconds."""
    counts = [count for count in _CONTEXTS if count <= choices.most_contexts]
    cell_s = seconds / (len(counts) * len(choices.batch_sizes))
    # A lone request's time decides whether a limit can be met at all, so it gets more samples.
    samples = {(1, 1): _saturated(testbed, ServerConfig(), 2 * cell_s, effort=4)}
    sizes, best_rate = list(choices.batch_sizes), 0.0
    for contexts in counts:
        for size in sizes:
            config, started = ServerConfig(size, contexts), clock()
            if goal.max_memory and testbed.footprint.of(config) > goal.max_memory:
                break
            try:
                if (contexts, size) not in samples:
                    samples[contexts, size] = _saturated(testbed, config, cell_s)
            except BackendError as error:
                tried = f"{counted(contexts, 'context')} at a batch of {size}"
                notify(f"Nothing from {tried} on was tried: {error.cause}")
                return samples
            is_late = goal.p99_ms and 1000 * np.median(samples[contexts, size]) > goal.p99_ms
            is_spent = clock() - started > seconds / 2 and not _still_gains(samples, contexts, size)
            if is_late or is_spent:
                break
        rates = {
            each.batch: each.rate_per_s for each in means(samples) if each.contexts == contexts
        }
        if not rates or max(rates.values()) < _WORTHWHILE * best_rate:
            break
        sizes, best_rate = list(rates), max(rates.values())
    return samples


def means(samples: Samples) -> tuple[ServiceTime, ...]:
    return tuple(ServiceTime(*cell, 1000 * float(each.mean())) for cell, each in samples.items())


def _still_gains(samples: Samples, contexts: int, size: int) -> bool:
    rates = [each.rate_per_s for each in means(samples) if each.contexts == contexts]
    return size > 1 and rates[-1] > 1.2 * max(rates[:-1])


def _saturated(testbed: Testbed, config: ServerConfig, seconds: float, effort: int = 1) -> Array:
    """The times of full batches, with every context kept busy."""
    testbed.warm(config.contexts, [config.max_batch])

    def run(rounds: int) -> Array:
        waiting = [0.0] * (rounds * config.contexts * config.max_batch)
        return testbed.serve(config, waiting).service_times

    round_s = float(run(1).mean())
    ample = effort * max(_AMPLE_S / round_s, _AMPLE_ROUNDS)
    rounds = min(ample, seconds / round_s, _MOST_BATCHES / config.contexts)
    return run(max(_FEWEST_ROUNDS, int(rounds)))
