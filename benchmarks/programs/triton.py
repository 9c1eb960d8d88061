"""A real Triton's p99 beside the plan's, on the CPU, at the planned rate and configuration.

Usage: python scripts/install_triton.py && python -m benchmarks triton [OPTIONS]

The model is a chain of large products with small inputs, so that the time is the model's and not
the network's. Triton's Python back end runs it. Latency counts from each scheduled arrival.
The plan is made on half of the cores, which leaves the others to the server and its client.
"""

import argparse
import os
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common.commands import command
from benchmarks.common.staging import Chain
from tacticopt.serving.load_generator import poisson_arrivals
from tacticopt.store.entry import Entry, read_plan
from tests.export import triton_server as triton

WIDTH = 2048
ROWS = 4


def slow_model(path: Path, layers: int) -> Path:
    chain = Chain(("batch", ROWS, 64))
    widths = [64, *[WIDTH] * (layers + 1), 16]
    for index in range(len(widths) - 1):
        before, after = widths[index : index + 2]
        chain.multiply(f"layer{index}", before, after, spread=(2 / before) ** 0.5)
    return chain.save(path)


@contextmanager
def half_of_the_cores() -> Iterator[None]:
    every = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, every[len(every) // 2 :])
    try:
        yield
    finally:
        os.sched_setaffinity(0, every)


def open_loop(client: object, request: list, arrivals: list[float]) -> np.ndarray:
    """Each request's milliseconds. A request that fails is infinitely late."""
    finished, answered = np.full(len(arrivals), np.inf), threading.Semaphore(0)

    def note(index: int, result: object, error: object) -> None:
        if error is None:
            finished[index] = time.perf_counter() - origin
        answered.release()

    origin = time.perf_counter()
    for index, arrival in enumerate(arrivals):
        time.sleep(max(0.0, origin + arrival - time.perf_counter()))
        client.async_infer("slow", request, partial(note, index))
    for _ in arrivals:
        answered.acquire()
    return 1000 * (finished - arrivals)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--p99", help="by default five times the latency of one request")
    parser.add_argument("--rate", help="plan for this rate, and not for the highest")
    parser.add_argument("--layers", type=int, default=20)
    parser.add_argument("--batch", type=int, default=4, help="the engine's largest")
    parser.add_argument("--budget", default="30s")
    parser.add_argument("--requests", type=int, default=1000, help="of each run on Triton")
    parser.add_argument("--runs", type=int, default=2)
    arguments = parser.parse_args()
    if not triton.FOLDER.exists():
        parser.error("Run scripts/install_triton.py first.")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        options = ["--backend", "cpu", "--store", folder / "engines", "--trials", 1]
        options += ["--dim", f"batch=1:1:{arguments.batch}", "--set", "threads=1"]
        model = slow_model(folder / "slow.onnx", arguments.layers)
        with half_of_the_cores():
            entry = Entry.read(Path(command("search", model, *options)["entry"]))
            limit = arguments.p99 or f"{5 * entry.record.outcome.median_ms:.0f}ms"
            goal = ["--p99", limit, *(["--rate", arguments.rate] if arguments.rate else [])]
            command("plan", entry.folder, *goal, "--budget", arguments.budget)
        plan, repository = read_plan(entry.folder), folder / "repository"
        command("export", entry.folder, "--format", "triton", "-o", repository, "--name", "slow")
        triton.use_python_back_end(repository / "slow")
        run, alone = plan.runs[-1], plan.service_times[0]
        print(f"On {entry.record.target}: {plan.config}, at {plan.rate_per_s:.1f} requests/s")
        load = plan.rate_per_s / max(each.rate_per_s for each in plan.service_times)
        print(f"The limit is {limit}, and the rate is {load:.0%} of the measured capacity")
        print(f"One request alone: {alone.ms:.1f} ms in the plan")
        print(_row("The plan", run.p50_ms, run.p99_ms, run.mean_batch, run.requests))
        with triton.serving(repository) as client:
            request = triton.request_of(entry.timing_inputs())
            lone_ms = np.median([open_loop(client, request, [0.0]) for _ in range(30)])
            print(f"One request alone: {lone_ms:.1f} ms on Triton")
            for number in range(1, arguments.runs + 1):
                count, before = arguments.requests, _batches(repository)
                arrivals = poisson_arrivals(plan.rate_per_s, count, np.random.default_rng(number))
                p50, p99 = np.quantile(open_loop(client, request, arrivals), (0.5, 0.99))
                mean_batch = count / (_batches(repository) - before)
                print(_row(f"Triton, run {number}", p50, p99, mean_batch, count))


def _batches(repository: Path) -> int:
    return len(triton.batches_of(repository / "slow"))


def _row(title: str, p50_ms: float, p99_ms: float, mean_batch: float, requests: int) -> str:
    figures = f"p50 {p50_ms:6.1f} ms, p99 {p99_ms:6.1f} ms, mean batch {mean_batch:.1f}"
    return f"{title:14} {figures}, {requests} requests"
