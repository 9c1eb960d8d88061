"""Feeding saved input sets to a loaded engine as fast as it can take them."""

from collections.abc import Generator, Iterator
from itertools import islice

from tacticopt.backends.host import usable_cores
from tacticopt.backends.protocol import EngineFiles, PinningSession, Session
from tacticopt.backends.repeating import PLAINLY, UNDER_A_GRAPH, Disagreements
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.arrays.streaming import prefetched
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.tensors import Arrays

# The sets in pinned memory at a time. Pinning takes as long as many launches, so they are few.
_SLOTS = 6
# Smaller sets are read faster than a thread is handed them.
_SMALLEST_BYTES = 256 << 10
_LARGEST_BYTES = 256 << 20


class Feeder:
    """Reading a batch takes one core longer than running it takes a GPU.

    So threads read ahead, straight into pinned memory from which the session uploads.
    """

    def __init__(self, session: Session, plan: EngineFiles, sets: SavedSets) -> None:
        self.session = session
        self.plan = plan
        # Between the plain call and the graph's, by the place of the set among those that ran.
        self.disagreements = Disagreements()
        self._last_shapes: object = None
        self._slots: list[Arrays] = [{} for _ in range(_SLOTS)]
        self._outputs = self._run(sets)

    def begin(self, sets: SavedSets) -> None:
        """Make these the sets that `outputs` goes through. Reading goes on between its calls."""
        self._outputs.close()
        self._outputs = self._run(sets)

    def outputs(self, count: int | None) -> Iterator[Arrays]:
        return islice(self._outputs, count)

    def close(self) -> None:
        # First, so that no thread still reads into the session's memory.
        self._outputs.close()
        self._slots.clear()
        self.session.close()

    def _run(self, sets: SavedSets) -> Generator[Arrays, None, None]:
        for place, arrays in enumerate(self._read(sets)):
            shapes = tuple(array.shape for array in arrays.values())
            answer = self.session.run(arrays)
            if self.plan.settings.get(CUDA_GRAPH) and shapes != self._last_shapes:
                # The second call with the same shapes is the one that goes through the graph.
                plain, answer = answer, self.session.run(arrays)
                self.disagreements.compare(place, (PLAINLY, UNDER_A_GRAPH), plain, answer)
            self._last_shapes = shapes
            yield answer

    def _read(self, sets: SavedSets) -> Iterator[Arrays]:
        sizes = [sets.bytes_needed(index) for index in range(len(sets))]
        largest = {name: max(each[name] for each in sizes) for name in next(iter(sizes), ())}
        total = sum(largest.values())
        is_worthwhile = _SMALLEST_BYTES <= total <= _LARGEST_BYTES and len(sets) > 1
        if not (is_worthwhile and isinstance(self.session, PinningSession)):
            yield from sets
            return
        for slot in self._slots[: len(sets)]:
            for name, size in largest.items():
                if len(slot.get(name, ())) < size:
                    slot[name] = self.session.pinned((size,), "uint8")
        # A thread takes a whole set, since every handover delays the thread that launches.
        yield from prefetched(
            lambda index: sets.read(index, self._slots[index % _SLOTS]),
            range(len(sets)),
            min(_SLOTS - 1, usable_cores()),
        )
