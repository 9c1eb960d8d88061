"""A loaded engine as an application calls it, with contexts that are lent to one call at a time."""

import atexit
import os
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from queue import SimpleQueue
from typing import Any, NoReturn, cast

import numpy as np

from tacticopt.backends.protocol import (
    DeviceInputs,
    DeviceSession,
    PinningSession,
    Session,
    make_ready,
)
from tacticopt.core.arrays.checks import check_names, check_shapes, conform
from tacticopt.core.errors import BackendError, InputError, suggest
from tacticopt.core.forks import FORK_CURE, unless_forked
from tacticopt.core.records.interface import channels_last
from tacticopt.core.records.options import naming_keywords
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Array, DeviceView, TensorSpec, accepted_range
from tacticopt.deploy.libraries import ArrayLibrary, caller_stream, device_library
from tacticopt.gpu.driver import CallerStream
from tacticopt.store.entry import Entry

# The narrower types that TensorRT uses where it lacks these. An array that already has the narrower
# type needs no copy.
_NARROWED = {"int64": "int32", "float64": "float32"}
# The handles of CUDA's default stream, which all threads share.
_DEFAULT_STREAMS = (0, 1)
_engines: "weakref.WeakSet[Engine]" = weakref.WeakSet()

_REMEMBERED_CALLERS = _REMEMBERED_SHAPES = 1024


class Engine:
    """A callable from a dict of input arrays to a dict of outputs.

    As many calls run at once as it has contexts, and further calls wait their turn.
    """

    def __init__(
        self,
        entry: Entry,
        session: Session,
        contexts: int = 1,
        reopen: Callable[[], Session] | None = None,
    ) -> None:
        """`reopen` gives a forked child a session of its own, where the back end allows that."""
        self.record: Record = entry.record
        self.path: Path = entry.engine
        self._inputs, self._shapes = entry.record.interface.inputs, entry.record.interface.shapes
        self.contexts = contexts
        self._reopen = reopen
        self._is_on_device = isinstance(session, DeviceSession)
        self._closing = threading.Lock()
        # The names, shapes and types of device arrays that have passed the checks.
        self._checked: set[object] = set()
        self._adopt(session)
        _engines.add(self)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self._inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.record.interface.outputs

    @naming_keywords
    def __call__(self, inputs: Mapping[str, Any], stream: Any = None) -> dict[str, Any]:
        """One inference. The results are new arrays, which later calls leave alone.

        Given NumPy arrays, it returns NumPy arrays once they are ready. Given any device array, it
        enqueues the work on `stream`, by default that library's current one, and returns arrays of
        that library at once. With several contexts, a call on the default stream waits for the
        engine, which runs on the context's stream so that other threads' calls overlap with it.
        """
        if self._is_inherited:
            self._leave_parent()
        if type(inputs) is not dict and not isinstance(inputs, Mapping):
            example = ", ".join(f"{spec.name!r}: array" for spec in self.inputs)
            raise InputError("An engine takes a dict of arrays.", f"Call engine({{{example}}}).")
        for first in inputs.values():
            if library := device_library(first):
                break
        else:
            arrays = conform(inputs, self.inputs)
            check_shapes(arrays, self.inputs, self._shapes)
            index = self._pool.take(threading.get_ident())
            try:
                self._check_open()
                return self._pool.sessions[index].run(arrays)
            except BackendError:
                check_steps(self.record, arrays)
                raise
            finally:
                self._pool.give_back(index)
        if not self._is_on_device:
            raise InputError(
                "This engine was tuned for the processor, so it cannot read a GPU's arrays.",
                "Give it NumPy arrays.",
            )
        current = library.current_stream(first)
        chosen = CallerStream(current) if stream is None else caller_stream(stream)
        if chosen.handle == current:
            return self._run_on_device(inputs, chosen, library, first)
        with library.using(chosen, first):
            return self._run_on_device(inputs, chosen, library, first)

    def empty(self, name: str, shape: Sequence[int] | None = None) -> Array:
        """An array for the input `name`, which a call uploads without copying it first.

        It has the largest shape that the input takes, unless `shape` is given. Making one is slow,
        so fill it again for each call. Its leading rows, like `array[:5]`, need no copy either.
        """
        specs = {spec.name: spec for spec in self.inputs}
        if name not in specs:
            raise InputError(f"The model has no input {name!r}.", suggest(str(name), specs))
        spec, session = specs[name], self._pool.sessions[0]
        accepted = accepted_range(spec, self._shapes)
        sizes = accepted.max if shape is None else tuple(np.ravel(shape).tolist())
        if not (all(isinstance(size, int) for size in sizes) and accepted.contains(sizes)):
            raise InputError(
                f"Input {name!r} cannot have the shape {sizes}.", f"It takes {accepted}."
            )
        if self._is_inherited:
            self._leave_parent()
        self._check_open()
        if isinstance(session, PinningSession):
            return session.pinned(sizes, spec.dtype)
        return np.empty(sizes, spec.dtype)

    def close(self) -> None:
        """Free the engine's memory once running calls end. So does dropping the last reference."""
        with self._closing, ExitStack() as taken:
            # The calls that ran in the parent never end in a forked child.
            for _ in range(0 if self._is_inherited else self.contexts):
                taken.callback(self._pool.give_back, self._pool.take(None))
            self._release()
            atexit.unregister(self._release)

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.record.model.file_name} on {self.record.target}>"

    def __reduce__(self) -> NoReturn:
        raise InputError(
            "An engine cannot be copied, or sent to another process.",
            "Call tacticopt.load in each process, such as in a pool's initializer.",
        )

    def _adopt(self, session: Session) -> None:
        self._pool = ContextPool(session, self.contexts)
        self._release = weakref.finalize(self, self._pool.close)
        # atexit runs the latest handler first, so this precedes an earlier library's CUDA teardown.
        atexit.register(self._release)
        # Whether the pool is that of a process from which this one was forked.
        self._is_inherited = False

    def _leave_parent(self) -> None:
        with self._closing:
            self._check_open()
            if self._reopen is None:
                raise InputError(
                    "This engine was loaded before this process was forked, and CUDA does not "
                    "survive a fork.",
                    FORK_CURE,
                )
            if self._is_inherited:
                release = self._release
                self._adopt(self._reopen())
                release()

    def _run_on_device(
        self, inputs: Mapping[str, Any], stream: CallerStream, library: ArrayLibrary, first: Any
    ) -> dict[str, Any]:
        views: DeviceInputs = {}
        # Contiguous copies must live until the engine's work on them is enqueued.
        packed = []
        for name, array in inputs.items():
            if own := library if array is first else device_library(array):
                packed.append(own.packed(array))
                views[name] = own.view(packed[-1])
                if own.has_array_streams or own is not library:
                    stream = _after(stream, own.producer(array))
        signature = tuple([(name, view.shape, view.dtype) for name, view in views.items()])
        if signature not in self._checked or len(inputs) != len(views):
            views = self._conformed(inputs, views)
            if len(self._checked) >= _REMEMBERED_SHAPES:
                self._checked.clear()
            if len(inputs) == len(packed):
                self._checked.add(signature)
        is_shared = self.contexts > 1 and stream.handle in _DEFAULT_STREAMS
        index = self._pool.take(threading.get_ident() if is_shared else stream.handle)
        try:
            self._check_open()
            session = cast(DeviceSession, self._pool.sessions[index])
            allocate = partial(library.empty, first, session.driver, stream.handle)
            return session.run_on_device(views, stream, allocate, on_own_stream=is_shared)
        except BackendError:
            check_steps(self.record, views)
            raise
        finally:
            self._pool.give_back(index)

    def _conformed(self, inputs: Mapping[str, Any], views: DeviceInputs) -> DeviceInputs:
        """Validate the device arrays, and convert any host arrays to the model's input types."""
        check_names(inputs, self.inputs)
        for spec in self.inputs:
            view = views.get(spec.name)
            allowed = (spec.dtype, _NARROWED.get(spec.dtype))
            if isinstance(view, DeviceView) and view.dtype not in allowed:
                raise InputError(
                    f"Input {spec.name!r} is {view.dtype}, but the model takes {spec.dtype}.",
                    "Convert it first; a device array is never converted for you.",
                )
        on_host = [spec for spec in self.inputs if spec.name not in views]
        conformed = {**views, **conform({s.name: inputs[s.name] for s in on_host}, on_host)}
        check_shapes(conformed, self.inputs, self._shapes)
        return conformed

    def _check_open(self) -> None:
        if not self._release.alive:
            raise InputError("This engine is closed.", "Load it again.")


def _after(stream: CallerStream, producer: int | None) -> CallerStream:
    """The stream, with one more to wait for, unless that is the same."""
    are_default = producer in _DEFAULT_STREAMS and stream.handle in _DEFAULT_STREAMS
    if producer is None or are_default or producer in (stream.handle, *stream.producers):
        return stream
    return stream._replace(producers=(*stream.producers, producer))


def _after_fork() -> None:
    for engine in _engines:
        # A thread that the child lacks may hold the lock.
        engine._is_inherited, engine._closing = True, threading.Lock()


if sys.platform != "win32":
    os.register_at_fork(after_in_child=_after_fork)


class ContextPool:
    def __init__(self, first: Session, count: int) -> None:
        with ExitStack() as opened:
            opened.callback(first.close)
            self.sessions = [first]
            for _ in range(count - 1):
                self.sessions.append(first.new_context())
                opened.callback(self.sessions[-1].close)
            for session in self.sessions:
                make_ready(session)
            self.close = unless_forked(opened.pop_all().close)
        self._lock = threading.Lock()
        self._free = set(range(count))
        self._waiting: deque[SimpleQueue[int]] = deque()
        self._homes: dict[Hashable, int] = {}

    def take(self, caller: Hashable) -> int:
        """The index of a free context, once there is one. Callers are served in order.

        A caller gets the same context whenever that is free. It holds the CUDA graphs for the
        caller's shapes and addresses, and no other caller's asynchronous work is queued before it.
        """
        with self._lock:
            if free := self._free:
                if (home := self._homes.get(caller)) is None:
                    if len(self._homes) >= _REMEMBERED_CALLERS:
                        self._homes.clear()
                    home = self._homes[caller] = len(self._homes) % len(self.sessions)
                index = home if home in free else min(free)
                free.remove(index)
                return index
            turn: SimpleQueue[int] = SimpleQueue()
            self._waiting.append(turn)
        try:
            return turn.get()
        except BaseException:
            # Interrupted, perhaps just as a context was handed over.
            with self._lock:
                if turn in self._waiting:
                    self._waiting.remove(turn)
            if not turn.empty():
                self.give_back(turn.get())
            raise

    def give_back(self, index: int) -> None:
        with self._lock:
            if self._waiting:
                self._waiting.popleft().put(index)
            else:
                self._free.add(index)


def check_steps(record: Record, arrays: Mapping[str, Array | DeviceView]) -> None:
    """Call this only after a failure, since some of the sizes in between may run."""
    request = record.request
    shape_tensors = {spec.name for spec in record.model.inputs if spec.holds_shape}
    for dimension in record.dimensions or ():
        for name in dimension.inputs.keys() - shape_tensors:
            axis, shape, step = dimension.inputs[name], arrays[name].shape, dimension.step
            low = request.shapes[name].min[axis]
            if name in request.input_types and request.input_types[name].is_transposed:
                axis = channels_last(tuple(range(len(shape)))).index(axis)
            if short := (low - shape[axis]) % step:
                raise InputError(
                    f"Input {name!r} has {shape[axis]} on axis {axis}, but the model takes sizes "
                    f"from {low} in steps of {step} there.",
                    f"Pad or resize it to {shape[axis] + short}.",
                )
