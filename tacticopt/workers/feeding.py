"""Feeding saved input sets to a loaded engine as fast as it can take them."""

from collections.abc import Generator, Iterator

from tacticopt.backends.host import usable_cores
from tacticopt.backends.protocol import PinningSession, Plan, Session
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.prefetch import prefetched
from tacticopt.core.saved_sets import SavedSets
from tacticopt.core.tensors import Arrays

_MOST_THREADS = 6
_MOST_PINNED_BYTES = 512 << 20
# Smaller sets are read faster than a thread is handed them.
_SMALLEST_BYTES = 256 << 10


class Feeder:
    """Reading a batch takes one core longer than running it takes a GPU.

    So threads read ahead, straight into pinned memory from which the session uploads.
    """

    def __init__(self, session: Session, plan: Plan) -> None:
        self.session = session
        self.plan = plan
        self._last_shapes: object = None
        self._slots: list[Arrays] = []

    def outputs(self, sets: SavedSets) -> Generator[Arrays, None, None]:
        for arrays in self._read(sets):
            shapes = tuple(array.shape for array in arrays.values())
            if self.plan.settings.get(CUDA_GRAPH) and shapes != self._last_shapes:
                # The second call with the same shapes is the one that goes through the graph.
                self.session.run(arrays)
            self._last_shapes = shapes
            yield self.session.run(arrays)

    def _read(self, sets: SavedSets) -> Iterator[Arrays]:
        sizes = [sets.bytes_needed(index) for index in range(len(sets))]
        largest = {name: max(each[name] for each in sizes) for name in next(iter(sizes), ())}
        total = sum(largest.values())
        threads = min(_MOST_THREADS, usable_cores() - 1, _MOST_PINNED_BYTES // max(1, total) - 1)
        threads = min(threads, len(sets) - 1)
        if not isinstance(self.session, PinningSession) or total < _SMALLEST_BYTES or threads < 1:
            return iter(sets)
        self._slots += [{} for _ in range(threads + 1 - len(self._slots))]
        slots = self._slots[: threads + 1]
        for slot in slots:
            for name, size in largest.items():
                if len(slot.get(name, ())) < size:
                    slot[name] = self.session.pinned_bytes(size, replacing=slot.get(name))
        return prefetched(
            lambda index: sets.read(index, slots[index % len(slots)]), range(len(sets)), threads
        )
