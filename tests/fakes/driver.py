"""A CUDA driver over host memory, with a clock that only enqueued work advances."""

import ctypes
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tacticopt.gpu.driver import Device


def memory_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


class HostDriver:
    name = "host"

    def __init__(self, capability=(9, 0)):
        self.device = Device("Test GPU", capability, 10, 1 << 30, 1 << 16, "0000:00:00.0", None)
        self.now_ms = 0.0
        self.open_resources = 0
        self.graph_launches = 0
        self.streams = {}
        self._depth = 0

    @contextmanager
    def activate(self):
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def resource(self, **fields):
        assert self._depth, "used outside activate()"
        self.open_resources += 1

        def close():
            assert self._depth, "closed outside activate()"
            self.open_resources -= 1

        return SimpleNamespace(close=close, **fields)

    def allocate(self, size):
        array = np.full(size, 0xAB, np.uint8)
        return self.resource(address=array.ctypes.data, keep_alive=array)

    def pin(self, size):
        return self.resource(array=np.full(size, 0xCD, np.uint8))

    def stream(self):
        stream = HostStream(self, handle=len(self.streams) + 1)
        self.streams[stream.handle] = stream
        return stream

    def event(self, stream):
        event = self.resource(synchronize=lambda: None)
        event.record = lambda: setattr(event, "at_ms", self.now_ms)
        event.ms_since = lambda earlier: event.at_ms - earlier.at_ms
        return event


class HostStream:
    def __init__(self, driver, handle):
        self.handle = handle
        self.close = driver.resource().close
        self._driver = driver
        self.recording = None

    def enqueue(self, work, milliseconds=0.001):
        def timed():
            work()
            self._driver.now_ms += milliseconds

        if self.recording is None:
            timed()
        else:
            self.recording.append(timed)

    def upload(self, address, host):
        self.enqueue(lambda: np.copyto(memory_at(address, host.nbytes), host.view(np.uint8)))

    def download(self, host, address):
        self.enqueue(lambda: np.copyto(host.view(np.uint8), memory_at(address, host.nbytes)))

    def fill(self, address, size, byte):
        self.enqueue(lambda: memory_at(address, size).fill(byte))

    def capture(self, enqueue):
        self.recording = recorded = []
        try:
            if not enqueue():
                return None
        finally:
            self.recording = None

        def launch():
            self._driver.graph_launches += 1
            for work in recorded:
                work()

        return self._driver.resource(launch=launch)

    def synchronize(self):
        assert self.recording is None
