"""An engine's contexts on the real device, set up as Triton's instances."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from itertools import product
from typing import Protocol

import numpy as np

from tacticopt.backends.protocol import BatchingSession, EngineFiles, Runtime, Session
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.request import Workload
from tacticopt.core.records.serving import ServerConfig
from tacticopt.core.records.tensors import Arrays
from tacticopt.serving.load_generator import LoadGenerator, Queue, Responses
from tacticopt.serving.mix import Mix

CONTEXTS = (1, 2, 3, 4, 6, 8)
# A context captures a CUDA graph on the second run of a shape.
_WARMING_RUNS = 2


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
    mix: Mix

    def warm(self, contexts: int, sizes: Iterable[int]) -> None:
        """Make so many contexts ready for batches of these sizes, of every kind."""

    def serve(
        self,
        config: ServerConfig,
        arrivals: Sequence[float],
        late_s: float = math.inf,
        most_late: int = 0,
        kinds: Sequence[int] | None = None,
    ) -> Responses:
        """Serve requests that arrive at these times, or give up once too many are late.

        Without `kinds`, they are drawn from the mix.
        """


class DeviceTestbed:
    def __init__(
        self,
        runtime: Runtime,
        plan: EngineFiles,
        requests: Workload,
        is_batched: bool,
        opened: ExitStack,
    ) -> None:
        """If `is_batched`, a request is one row of an input set, and otherwise a whole set."""
        self._runtime = runtime
        self._plan = plan
        self._inputs = [arrays for arrays, _ in requests]
        self.mix = Mix(tuple(share for _, share in requests))
        self._random = np.random.default_rng(2)
        self._is_batched = is_batched
        self._opened = opened
        self._sessions: list[Session] = []
        self._warmed: list[set[int]] = []
        # Views of one array for each input, by the kind and the number of requests.
        self._batches: list[list[Arrays]] = [[{}, arrays] for arrays in self._inputs]
        self._tile(1)
        self.request = self._batches[0][1]
        self._add_context()
        self.footprint = self._footprint(self._sessions[0])

    def warm(self, contexts: int, sizes: Iterable[int]) -> None:
        wanted = set(sizes)
        if max(wanted) >= len(self._batches[0]):
            self._tile(max(wanted))
        while len(self._sessions) < contexts:
            self._add_context()
        if self._plan.settings.get(CUDA_GRAPH):
            # A buffer that grows takes the graphs with it, so each has its full size beforehand.
            order = [max(wanted), *sorted(wanted, reverse=True) * _WARMING_RUNS]
        else:
            wanted = {min(wanted), max(wanted)}
            order = sorted(wanted, reverse=True) * _WARMING_RUNS
        for index, session in enumerate(self._sessions[:contexts]):
            if not wanted <= self._warmed[index]:
                for size, kind in product(order, range(len(self.mix))):
                    self._run(session, kind, size)
                self._warmed[index] = wanted

    def serve(
        self,
        config: ServerConfig,
        arrivals: Sequence[float],
        late_s: float = math.inf,
        most_late: int = 0,
        kinds: Sequence[int] | None = None,
    ) -> Responses:
        queue = Queue(arrivals, kinds or self.mix.draw(len(arrivals), self._random), config)
        contexts = [partial(self._run, session) for session in self._sessions[: config.contexts]]
        return LoadGenerator(queue, late_s, most_late).run(contexts)

    def _run(self, session: Session, kind: int, size: int) -> Arrays:
        return session.run(self._batches[kind][size])

    def _tile(self, rows: int) -> None:
        for kind, arrays in enumerate(self._inputs if self._is_batched else ()):
            tiled = {n: a.take(range(rows), 0, mode="wrap") for n, a in arrays.items()}
            self._batches[kind] = [{n: a[:s] for n, a in tiled.items()} for s in range(rows + 1)]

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
        sizes = [
            [array.nbytes for array in (*own[1].values(), *self._run(session, kind, 1).values())]
            for kind, own in enumerate(self._batches)
        ]
        per_request = max(map(sum, sizes))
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
    most_contexts: int = CONTEXTS[-1]


def batch_sizes(largest: int, tuned: Sequence[int]) -> tuple[int, ...]:
    """Powers of two, the largest size, and the sizes that the engine was tuned for."""
    powers = (1 << power for power in range(largest.bit_length()))
    return tuple(sorted({*powers, largest, *(size for size in tuned if size <= largest)}))
