"""An engine's contexts on the real device, set up as Triton's instances, and their service times.

A service time is a batch's from host to host, with one context busy or with several.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Protocol

import numpy as np

from tacticopt.backends.protocol import BatchingSession, EngineFiles, Runtime, Session
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.serving import Goal, ServerConfig, ServiceTime
from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.core.text import counted
from tacticopt.serving.load_generator import LoadGenerator, Responses

# A context captures a CUDA graph on the second run of a shape.
_WARMING_RUNS = 2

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
class Footprint:
    """A service's memory in bytes, by what it grows with."""

    shared: int
    per_context: int
    per_request: int

    def of(self, config: ServerConfig) -> int:
        return self.shared + config.contexts * (
            self.per_context + config.max_batch * self.per_request
        )


class Testbed(Protocol):
    footprint: Footprint

    def warm(self, contexts: int, sizes: Iterable[int]) -> None:
        """Make so many contexts ready for batches of these sizes."""

    def serve(
        self,
        config: ServerConfig,
        arrivals: Sequence[float],
        late_s: float = math.inf,
        most_late: int = 0,
    ) -> Responses:
        """Serve requests that arrive at these times, or give up once too many are late."""


class DeviceTestbed:
    def __init__(
        self,
        runtime: Runtime,
        plan: EngineFiles,
        inputs: Arrays,
        is_batched: bool,
        opened: ExitStack,
    ) -> None:
        """If `is_batched`, a request is one row of `inputs`, and otherwise all of them."""
        self._runtime = runtime
        self._plan = plan
        self._inputs = inputs
        self._is_batched = is_batched
        self._opened = opened
        self._sessions: list[Session] = []
        self._warmed: list[set[int]] = []
        # Views of one array for each input, by the number of requests.
        self._batches: list[Arrays] = [{}, inputs]
        self._tile(1)
        self.request = self._batches[1]
        self._add_context()
        self.footprint = self._footprint(self._sessions[0])

    def warm(self, contexts: int, sizes: Iterable[int]) -> None:
        wanted = set(sizes)
        if max(wanted) >= len(self._batches):
            self._tile(max(wanted))
        while len(self._sessions) < contexts:
            self._add_context()
        if not self._plan.settings.get(CUDA_GRAPH):
            wanted = {min(wanted), max(wanted)}
        for index, session in enumerate(self._sessions[:contexts]):
            if not wanted <= self._warmed[index]:
                # The largest first, since a buffer that grows takes the graphs with it.
                for size in sorted(wanted, reverse=True):
                    for _ in range(_WARMING_RUNS):
                        self._run(session, size)
                self._warmed[index] = wanted

    def serve(
        self,
        config: ServerConfig,
        arrivals: Sequence[float],
        late_s: float = math.inf,
        most_late: int = 0,
    ) -> Responses:
        contexts = [partial(self._run, session) for session in self._sessions[: config.contexts]]
        return LoadGenerator(arrivals, config, late_s, most_late).run(contexts)

    def _run(self, session: Session, size: int) -> Arrays:
        return session.run(self._batches[size])

    def _tile(self, rows: int) -> None:
        if self._is_batched:
            tiled = {n: a.take(range(rows), 0, mode="wrap") for n, a in self._inputs.items()}
            self._batches = [{n: a[:size] for n, a in tiled.items()} for size in range(rows + 1)]

    def _add_context(self) -> None:
        # On the processor, each of Triton's instances has its own copy of the model, and threads.
        if self._sessions and isinstance(self._sessions[0], BatchingSession):
            session = self._sessions[0].new_context()
        else:
            session = self._runtime.open(self._plan)
        self._opened.callback(session.close)
        if isinstance(session, BatchingSession):
            session.run_as_triton(self._is_batched)
        self._sessions.append(session)
        self._warmed.append(set())

    def _footprint(self, session: Session) -> Footprint:
        tensors = (*self.request.values(), *self._run(session, 1).values())
        per_request = sum(array.nbytes for array in tensors)
        engine = self._plan.engine
        if (whole := session.memory_bytes()) is None:
            # ONNX Runtime keeps large weights in a file beside the graph.
            files = engine.parent.glob(f"{engine.stem}.*")
            return Footprint(0, sum(file.stat().st_size for file in files), per_request)
        is_shared = isinstance(session, BatchingSession) and session.shares_weights
        shared = engine.stat().st_size if is_shared else 0
        return Footprint(shared, whole - shared, per_request)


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
