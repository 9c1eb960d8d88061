"""Calling an engine on device arrays as an application does, with no array library."""

from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing
from functools import partial

import numpy as np

from tacticopt.backends.protocol import DeviceInputs, DeviceSession
from tacticopt.core.records.tensors import Arrays, DeviceView, Shape
from tacticopt.gpu.driver import CallerStream


class DeviceCaller:
    """Close it after its session, whose contexts may use the stream of their last call again.

    `uploaded` and `answers` are used inside `with session.driver.activate():`.
    """

    def __init__(self, session: DeviceSession) -> None:
        self._session = session
        with session.driver.activate():
            self._stream = stream = session.driver.stream()
        # PyCUDA needs its own object for a stream.
        self._caller = CallerStream(stream.handle, getattr(stream, "native", None))
        self._owned = ExitStack()
        self._owned.callback(stream.close)

    def uploaded(self, inputs: Arrays, on_host: Collection[str]) -> DeviceInputs:
        """The inputs in device memory that lasts until `close`, but for those named."""
        views: DeviceInputs = dict(inputs)
        for name, array in inputs.items():
            if array.size and name not in on_host:
                views[name], address = self._allocate(self._owned, array.shape, array.dtype.name)
                packed = array.ravel()
                self._stream.upload(address, packed)
                self._stream.synchronize()
        return views

    def answers(self, calls: Sequence[DeviceInputs]) -> list[Arrays]:
        """Queue all the calls back to back, and only then fetch what they gave."""
        with ExitStack() as outputs:
            allocate = partial(self._allocate, outputs)
            queued = [self._session.run_on_device(each, self._caller, allocate) for each in calls]
            answers = [{n: np.empty(v.shape, v.dtype) for n, v in each.items()} for each in queued]
            for views, arrays in zip(queued, answers, strict=True):
                for name in (name for name, array in arrays.items() if array.size):
                    self._stream.download(arrays[name].reshape(-1), views[name].address)
            self._stream.synchronize()
        return answers

    def close(self) -> None:
        with self._session.driver.activate():
            self._owned.close()

    def _allocate(self, owner: ExitStack, shape: Shape, dtype: str) -> tuple[DeviceView, int]:
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        memory = owner.enter_context(closing(self._session.driver.allocate(max(size, 1))))
        return DeviceView(memory.address, shape, dtype), memory.address
