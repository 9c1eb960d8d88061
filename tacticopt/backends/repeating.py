"""Calling an engine again and again on the same inputs, and noticing two different answers.

It is called in each way that `load` launches it, device arrays included. A race between an
engine's kernels can leave most calls right, so one call proves nothing.
"""

import math
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import cycle, islice

import numpy as np

from tacticopt.backends.device_caller import DeviceCaller
from tacticopt.backends.protocol import DeviceSession, EngineFiles, Runtime, Session
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.tensors import Array, Arrays, Shape

# For a stored engine, the time after which a slow one has had its calls.
CHECKING_S = 10.0
CALLS = 320

# Each way gets these however slow the engine is, so that a graph is replayed on other inputs.
_FEWEST_CALLS = 4
# Calls on device arrays do not wait for each other, and so many are queued at a time.
_QUEUED = 4
# A smaller input is likely to hold settings, whose order matters.
_SMALLEST_SIGNAL = 64

PLAINLY = "on a plain launch"
UNDER_A_GRAPH = "under a CUDA graph"


@dataclass(frozen=True, eq=False)
class _Call:
    inputs: Arrays
    # The input set. A decoy has none, and its answer is not compared.
    index: int | None


_Schedule = Callable[[], Iterator[_Call]]


def varied_sets(sizes: Sequence[int]) -> list[int]:
    """Of sets with these sizes, the few to repeat: the first two, the smallest and the largest."""
    places = range(len(sizes))
    ends = (pick(places, key=sizes.__getitem__) for pick in (min, max))
    return sorted({*places[:2], *ends})


class Repeater:
    def __init__(self, runtime: Runtime, plan: EngineFiles, sets: Mapping[int, Arrays]) -> None:
        """`sets` holds a few input sets, by their indexes."""
        self._runtime = runtime
        self._plan = plan
        self._round = _one_round(sets)
        self._firsts: dict[int, tuple[str, Arrays]] = {}
        self._noting = threading.Lock()
        self.calls = 0
        self.disagreements = Disagreements()

    def run(self, seconds: float, clock: Callable[[], float] = time.monotonic) -> None:
        """Make a few hundred calls, or for a slow engine, as many as fit into `seconds`."""

        def schedule(share: float) -> Iterator[_Call]:
            deadline = clock() + share * seconds
            for done, call in enumerate(islice(cycle(self._round), math.ceil(share * CALLS))):
                if done >= _FEWEST_CALLS and clock() > deadline:
                    return
                yield call

        plans = {PLAINLY: self._plan}
        if self._plan.settings.get(CUDA_GRAPH):
            # Even with graphs on, a call with new shapes or addresses is a plain one.
            plain = replace(self._plan, settings={**self._plan.settings, CUDA_GRAPH: False})
            plans = {PLAINLY: plain, UNDER_A_GRAPH: self._plan}
        for launch, plan in plans.items():
            with ExitStack() as afterwards, closing(self._runtime.open(plan)) as session:
                ways: list[Callable[[Session, str, _Schedule], None]] = [self._on_host_arrays]
                if isinstance(session, DeviceSession):
                    caller = afterwards.enter_context(closing(DeviceCaller(session)))
                    ways.append(partial(self._on_device_arrays, caller))
                ways += [self._in_two_contexts] if plan is self._plan else []
                for way in ways:
                    way(session, launch, partial(schedule, 1 / len(plans) / len(ways)))

    def _on_host_arrays(self, session: Session, launch: str, schedule: _Schedule) -> None:
        for call in schedule():
            self._note(call, launch, session.run(call.inputs))

    def _on_device_arrays(
        self, caller: DeviceCaller, session: Session, launch: str, schedule: _Schedule
    ) -> None:
        on_host = {spec.name for spec in session.interface()[0] if spec.holds_shape}
        assert isinstance(session, DeviceSession)
        with session.driver.activate():
            uploaded = {call: caller.uploaded(call.inputs, on_host) for call in set(self._round)}
            remaining = schedule()
            while calls := list(islice(remaining, _QUEUED)):
                answers = caller.answers([uploaded[call] for call in calls])
                for call, answer in zip(calls, answers, strict=True):
                    self._note(call, f"{launch} with device arrays", answer)

    def _in_two_contexts(self, session: Session, launch: str, schedule: _Schedule) -> None:
        try:
            second = session.new_context()
        except BackendError:
            # There is no room for it, and so none for `load(contexts=2)` either.
            return
        launch += " beside another context"
        with closing(second), ThreadPoolExecutor(1) as threads:
            # Out of step, so that the contexts would have different values to share.
            later = partial(_from_the_second, schedule)
            beside = threads.submit(self._on_host_arrays, second, launch, later)
            self._on_host_arrays(session, launch, schedule)
            beside.result()

    def _note(self, call: _Call, launch: str, answer: Arrays) -> None:
        with self._noting:
            self.calls += 1
            if call.index is None:
                return
            if first := self._firsts.get(call.index):
                self.disagreements.compare(call.index, (first[0], launch), first[1], answer)
            else:
                self._firsts[call.index] = launch, answer


def _from_the_second(schedule: _Schedule) -> Iterator[_Call]:
    return islice(schedule(), 1, None)


def _one_round(sets: Mapping[int, Arrays]) -> list[_Call]:
    """Each shape for long enough to get its CUDA graph, and then a new shape on every call.

    Inputs alternate too. If they did not, a kernel that reads too early would find the right
    values, left there by the call before.
    """
    by_shapes: dict[tuple[Shape, ...], list[_Call]] = defaultdict(list)
    for index, arrays in sets.items():
        by_shapes[tuple(array.shape for array in arrays.values())].append(_Call(arrays, index))
    for alike in by_shapes.values():
        if len(alike) == 1:
            alike.append(_Call({n: _shifted(a) for n, a in alike[0].inputs.items()}, None))
    groups = list(by_shapes.values())
    changing = [alike[0] for alike in groups] if len(groups) > 1 else []
    return [*(call for alike in groups for call in 2 * alike), *changing]


def _shifted(array: Array) -> Array:
    """Other inputs that are as valid: the same values, moved along their longest axis."""
    # Whole numbers in order may be offsets, which are valid only so.
    flat = array.ravel()
    is_sorted = array.dtype.kind in "iu" and np.all(flat[:-1] <= flat[1:])
    if array.size < _SMALLEST_SIGNAL or is_sorted:
        return array
    return np.roll(array, max(array.shape) // 3, int(np.argmax(array.shape)))


@dataclass(frozen=True)
class Disagreement:
    # The input set, and in words how each of the two calls was launched.
    index: int
    launches: tuple[str, str]


class Disagreements:
    """Keeps the two answers that lie farthest apart. Whether that is too far is for the gate."""

    def __init__(self) -> None:
        self.widest: Disagreement | None = None
        self.answers: list[Arrays] = []
        self._distance = 0.0

    def compare(self, index: int, launches: tuple[str, str], first: Arrays, other: Arrays) -> None:
        apart = max(distance(first[name], other[name]) for name in first)
        if apart > self._distance:
            self.widest, self.answers = Disagreement(index, launches), [first, other]
            self._distance = apart


def distance(first: Array, other: Array) -> float:
    """A rough relative error, which knows nothing of what an output means."""
    if np.array_equal(first, other):
        return 0.0
    finite = np.isfinite(first)
    if not np.array_equal(finite, np.isfinite(other)):
        return math.inf
    first, other = (side[finite].astype(np.float64) for side in (first, other))
    return float(np.linalg.norm(other - first) / (np.linalg.norm(first) or 1.0))
