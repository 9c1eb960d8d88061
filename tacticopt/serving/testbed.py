"""An engine's contexts on the real device, set up as Triton's instances would be."""

import math
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from tacticopt.backends.protocol import BatchingSession, Plan, Runtime, Session
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.serving import ServerConfig
from tacticopt.core.records.tensors import Arrays
from tacticopt.serving.load_generator import LoadGenerator, Responses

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
        self, runtime: Runtime, plan: Plan, inputs: Arrays, is_batched: bool, opened: ExitStack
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
