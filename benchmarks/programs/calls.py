"""What a call with device arrays costs beside a bare CUDA graph, and whether calls leak.

Usage: python -m benchmarks calls ENTRY [--store DIR]
The entry must have fixed shapes and a CUDA graph. Each array library that is installed takes part.
"""

import argparse
import gc
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

import tacticopt
from benchmarks.common.bare_tensorrt import Bare, checked, use_first_gpu
from benchmarks.common.commands import require_gpu
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import match_machine
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.store.entry import Entry
from tacticopt.store.lookup import find_entries
from tacticopt.store.store import Store

CALLS = 10_000
BARE = "bare graph"


def array_libraries() -> dict[str, Callable[[np.ndarray], Any]]:
    found: dict[str, Callable[[np.ndarray], Any]] = {}
    if find_spec("torch"):
        import torch

        found["PyTorch"] = lambda array: torch.from_numpy(array).cuda()
    if find_spec("cupy"):
        import cupy

        found["CuPy"] = cupy.asarray
    if find_spec("pycuda"):
        import pycuda.autoprimaryctx
        import pycuda.gpuarray
        import pycuda.tools

        pool = pycuda.tools.DeviceMemoryPool()
        found["PyCUDA"] = partial(pycuda.gpuarray.to_gpu, allocator=pool.allocate)
    return found


def timer(call: Callable[[], object], stream: Any, host_ms: list[float]) -> Callable:
    """Wall time until the result is ready. `host_ms` collects the time until the call returns."""

    def take(launches: int) -> list[float]:
        samples = []
        for _ in range(launches):
            started = time.perf_counter()
            call()
            returned = time.perf_counter()
            cu.cuStreamSynchronize(stream)
            samples.append((time.perf_counter() - started) * 1000)
            host_ms.append((returned - started) * 1000)
        return samples

    return take


@contextmanager
def bare_lane(entry: Entry, library: Any, host_ms: list[float]) -> Iterator[Callable]:
    cache = entry.cache if library.is_rtx else None
    with closing(Bare(library.trt, library.logger, entry.engine, cache)) as bare:
        bare.run(entry.timing_inputs())
        yield timer(partial(cu.cuGraphLaunch, bare.capture(), bare.stream), bare.stream, host_ms)


@contextmanager
def our_lane(entry: Entry, put: Callable, host_ms: list[float]) -> Iterator[Callable]:
    inputs = {name: put(array) for name, array in entry.timing_inputs().items()}
    with tacticopt.load(entry.folder) as engine:
        yield timer(partial(engine, inputs), cu.CUstream(0), host_ms)


def used_bytes() -> tuple[int, int]:
    checked(cu.cuCtxSynchronize())
    gc.collect()
    _, free, total = cu.cuMemGetInfo()
    return total - free, int(Path("/proc/self/statm").read_text().split()[1]) * 4096


def watch_memory(name: str, entry: Entry, put: Callable) -> None:
    arrays = entry.timing_inputs()
    turns = [{name: put(array) for name, array in arrays.items()} for _ in range(3)]
    with tacticopt.load(entry.folder) as engine:
        readings = []
        # The first stretch fills the allocators' pools and the driver's queues.
        for calls in (CALLS // 5, CALLS):
            for index in range(calls):
                engine(turns[index % 3])
            readings.append(used_bytes())
    device, host = (after - before for before, after in zip(*readings, strict=True))
    print(f"{name}, {CALLS} calls: {device:+} bytes on the GPU, {host:+} on the host")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("entry")
    parser.add_argument("--store")
    arguments = parser.parse_args()
    require_gpu()
    use_first_gpu()
    libraries = array_libraries()
    entries = find_entries(Store(arguments.store), arguments.entry)
    entry, runtime = match_machine(entries, BackendChoice("auto"))
    print(f"{entry.record.model.file_name} on {runtime.target}")
    host_ms: dict[str, list[float]] = {name: [] for name in (BARE, *libraries)}
    lanes = {BARE: partial(bare_lane, entry, runtime.library, host_ms[BARE])}
    lanes |= {name: partial(our_lane, entry, put, host_ms[name]) for name, put in libraries.items()}
    race = run_race(lanes, RacePlan(measured_against=BARE))
    for name, lane in race.lanes.items():
        ready_us, returns_us = 1000 * median(lane.figures), 1000 * median(host_ms[name])
        if name == BARE:
            bare_us = ready_us, returns_us
        print(
            f"{name:11} ready after {ready_us:6.1f} us ({ready_us - bare_us[0]:+.1f}), "
            f"returns after {returns_us:5.1f} us ({returns_us - bare_us[1]:+.1f})"
        )
    for name, put in libraries.items():
        watch_memory(name, entry, put)
