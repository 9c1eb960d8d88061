"""A CUDA driver over host memory, with a clock that only enqueued work advances."""

import ctypes
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np

from tacticopt.gpu.driver import Device


def memory_at(address, size):
    return np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(address))


def aligned(array, offset=0):
    """A copy that starts so many bytes after a 256-byte boundary."""
    room = np.empty(array.nbytes + 512, np.uint8)
    start = -room.ctypes.data % 256 + offset
    copy = room[start : start + array.nbytes].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class OnDevice:
    """Host memory behind the CUDA array interface."""

    def __init__(self, array):
        self.array = array
        self.address = array.ctypes.data
        self.__cuda_array_interface__ = {**array.__array_interface__, "strides": array.strides}


def to_host(array):
    interface = {**array.__cuda_array_interface__}
    return np.array(SimpleNamespace(__array_interface__=interface))


class HostDriver:
    name = "host"

    def __init__(self, capability=(9, 0)):
        self.device = Device("Test GPU", capability, 10, 1 << 30, 1 << 16, "0000:00:00.0", None)
        self.now_ms = 0.0
        self.open_resources = 0
        self.graph_launches = 0
        self.captures_in_order = []
        self.streams = {}
        # Addresses that stand for another device's, and those that were copied on this one.
        self.elsewhere = set()
        self.copies_from = []
        self._thread = threading.local()
        with self.activate():
            self.streams[0] = HostStream(self, handle=0)
            self.streams[0].close()

    @property
    def _depth(self):
        return getattr(self._thread, "depth", 0)

    @contextmanager
    def activate(self):
        self._thread.depth = self._depth + 1
        try:
            yield
        finally:
            self._thread.depth -= 1

    def resource(self, **fields):
        assert self._depth, "used outside activate()"
        self.open_resources += 1

        def close():
            assert self._depth, "closed outside activate()"
            self.open_resources -= 1

        return SimpleNamespace(close=close, **fields)

    def allocate(self, size):
        array = aligned(np.full(size, 0xAB, np.uint8))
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

    def relay(self):
        relay = self.resource(drain=lambda: None)
        relay.mark = lambda: relay.stream.catch_up()
        relay.enter = lambda stream: setattr(relay, "stream", self.streams[stream.handle])
        relay.launch = lambda graph: graph.launch()
        relay.reaches = lambda address: address not in self.elsewhere

        def copy(destination, source, size):
            self.copies_from.append(source)
            relay.stream.upload(destination, memory_at(source, size))

        def copy_rows(destination, source, pitches, width, rows):
            assert width <= min(pitches)
            for row in range(rows):
                copy(destination + row * pitches[0], source + row * pitches[1], width)

        relay.copy, relay.copy_rows = copy, copy_rows
        relay.clear = lambda address, size: relay.stream.fill(address, size, 0)
        return relay


class HostStream:
    def __init__(self, driver, handle):
        self.handle = handle
        self.close = driver.resource().close
        self._driver = driver
        self.recording = None
        self.enqueued = 0
        # An application's work that is done only once something waits for this stream.
        self.late = []

    def catch_up(self):
        while self.late:
            self.late.pop(0)()

    def enqueue(self, work, milliseconds=0.001):
        self.enqueued += 1
        self.catch_up()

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
        self._has_downloaded = True
        self.enqueue(lambda: np.copyto(host.view(np.uint8), memory_at(address, host.nbytes)))

    def fill(self, address, size, byte):
        self.enqueue(lambda: memory_at(address, size).fill(byte))

    def capture(self, enqueue, in_order=False):
        self._driver.captures_in_order.append(in_order)
        self.recording = recorded = []
        self._has_downloaded = False
        try:
            if not enqueue() or self._has_downloaded:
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
