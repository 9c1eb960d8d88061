"""One contract for both drivers, and for the stand-in that other tests rely on."""

from contextlib import closing
from importlib.util import find_spec
from threading import Thread

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.gpu.choice import open_driver
from tacticopt.gpu.driver import CallerStream
from tests.fakes.driver import HostDriver

REAL = [pytest.param(name, marks=pytest.mark.gpu) for name in ("bindings", "pycuda")]
SIZE = 1 << 20


def opened(name, ordinal=0):
    if name == "pycuda" and not find_spec("pycuda"):
        pytest.skip("needs PyCUDA")
    return HostDriver() if name == "host" else open_driver(name, ordinal)


@pytest.fixture(params=[*REAL, "host"])
def driver(request):
    driver = opened(request.param)
    with driver.activate():
        yield driver


@pytest.fixture
def stream(driver):
    with closing(driver.stream()) as stream:
        yield stream


@pytest.fixture
def memory(driver):
    with closing(driver.allocate(SIZE)) as memory:
        yield memory


@pytest.fixture
def read(driver, stream, memory):
    def download():
        with closing(driver.pin(SIZE)) as pinned:
            stream.download(pinned.array, memory.address)
            stream.synchronize()
            return pinned.array.copy()

    return download


def test_bytes_survive_the_round_trip(driver, stream, memory, read):
    data = np.random.default_rng(0).integers(0, 256, SIZE, dtype=np.uint8)
    with closing(driver.pin(SIZE)) as pinned:
        pinned.array[:] = data
        stream.upload(memory.address, pinned.array)
        assert np.array_equal(read(), data)


def test_part_of_a_buffer_can_be_copied(driver, stream, memory, read):
    stream.fill(memory.address, SIZE, 1)
    with closing(driver.pin(SIZE)) as pinned:
        pinned.array[:] = 2
        stream.upload(memory.address, pinned.array[:100])
        assert read().tolist() == [2] * 100 + [1] * (SIZE - 100)


def test_events_time_the_work_between_them(driver, stream, memory):
    def elapsed(fills):
        with closing(driver.event(stream)) as start, closing(driver.event(stream)) as end:
            start.record()
            for _ in range(fills):
                stream.fill(memory.address, SIZE, 0)
            end.record()
            end.synchronize()
            return end.ms_since(start)

    assert 0 < min(elapsed(1) for _ in range(5)) < elapsed(500)


def test_a_graph_runs_when_launched_and_not_when_captured(stream, memory, read):
    def enqueue():
        stream.fill(memory.address, SIZE, 7)
        return True

    stream.fill(memory.address, SIZE, 1)
    with closing(stream.capture(enqueue)) as graph:
        assert set(read().tolist()) == {1}
        graph.launch()
        assert set(read().tolist()) == {7}


def test_a_refused_capture_leaves_the_stream_usable(stream, memory, read):
    assert stream.capture(lambda: False) is None
    with pytest.raises(ZeroDivisionError):
        stream.capture(lambda: 1 / 0)
    stream.fill(memory.address, SIZE, 3)
    assert set(read().tolist()) == {3}


def test_work_that_the_host_reads_back_is_not_captured(driver, stream, memory):
    with closing(driver.pin(SIZE)) as pinned:
        assert stream.capture(lambda: not stream.download(pinned.array, memory.address)) is None
        stream.capture(lambda: not stream.upload(memory.address, pinned.array)).close()


@pytest.mark.gpu
@pytest.mark.parametrize("is_unified", [False, True])
def test_a_graph_keeps_what_the_host_held_at_its_capture(is_unified):
    from cuda.bindings import driver as cu

    driver, numbers, found = opened("bindings"), np.arange(8, dtype="B"), np.zeros(8, "B")
    copy = cu.cuMemcpyAsync if is_unified else cu.cuMemcpyHtoDAsync
    with driver.activate(), closing(driver.stream()) as stream, closing(driver.allocate(8)) as to:
        graph = stream.capture(
            lambda: not copy(to.address, numbers.ctypes.data, 8, stream.handle)[0]
        )
        numbers += 100
        with closing(graph):
            graph.launch()
            stream.download(found, to.address)
            stream.synchronize()
    assert found.tolist() == list(range(8))


def test_rows_are_copied_at_any_pitch_and_cleared(driver, stream, memory, read):
    stream.fill(memory.address, SIZE, 1)
    stream.fill(memory.address + 100, 20, 2)
    with closing(driver.relay()) as relay:
        relay.enter(CallerStream(stream.handle, getattr(stream, "native", None)))
        relay.clear(memory.address, 30)
        relay.copy_rows(memory.address + 1, memory.address + 100, (7, 3), 3, 4)
        assert read()[:31].tolist() == [0, 2, 2, 2, 0, 0, 0] * 4 + [0, 0, 1]


@pytest.mark.gpu
def test_a_copy_of_no_stated_direction_is_judged_by_its_destination():
    from cuda.bindings import driver as cu

    driver, pageable = opened("bindings"), np.zeros(8, np.uint8)
    with driver.activate(), closing(driver.stream()) as stream:

        def copy_to(address):
            return stream.capture(
                lambda: not cu.cuMemcpyAsync(address, memory.address, 8, stream.handle)[0]
            )

        with closing(driver.allocate(16)) as memory, closing(driver.pin(8)) as pinned:
            assert copy_to(pageable.ctypes.data) is None
            assert copy_to(pinned.array.ctypes.data) is None
            copy_to(memory.address + 8).close()


def test_another_thread_can_use_what_this_one_made(driver, stream, memory, read):
    def fill():
        with driver.activate():
            stream.fill(memory.address, SIZE, 9)

    thread = Thread(target=fill)
    thread.start()
    thread.join()
    assert set(read().tolist()) == {9}


@pytest.mark.parametrize("name", REAL)
def test_running_out_of_memory_is_our_error(name):
    from tacticopt import BackendError

    driver = opened(name)
    with driver.activate(), pytest.raises(BackendError, match=r"(?i)out.of.memory"):
        driver.allocate(4 * driver.device.memory_bytes)


@pytest.mark.parametrize("name", REAL)
def test_a_device_that_is_not_there_is_named(name):
    with pytest.raises(InputError, match="no GPU 99"):
        opened(name, 99)


@pytest.mark.gpu
def test_both_drivers_describe_the_same_device():
    assert opened("bindings").device == opened("pycuda").device
