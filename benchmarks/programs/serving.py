"""Several contexts against one, and a serving plan against one context without batching.

Usage: python -m benchmarks serving FOLDER {contexts,plan} [OPTIONS]

FOLDER is from `prepare_zoo`, and needs resnet50. An engine is searched, or found in the store: of
batch 1 for the contexts, and of batch 1 to 32 for the plan. Device arrays need PyTorch; on the CPU
back end the calls take NumPy arrays.
"""

import argparse
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np

import tacticopt
from benchmarks.common.commands import command
from tacticopt.backends.choice import BackendChoice
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.serving import Goal, format_rate
from tacticopt.core.text import parse_duration
from tacticopt.gpu.lock import device_lock
from tacticopt.serving.job import EntryPlanning, run_plan_job
from tacticopt.serving.load_generator import judge, poisson_arrivals
from tacticopt.serving.testbed import Choices
from tacticopt.store.entry import Entry, read_plan

THREADS = 4
ROUNDS = 5
FRESH_RUNS = 10


def searched(arguments: argparse.Namespace, batch: str) -> Entry:
    model = arguments.folder / arguments.name / "model.onnx"
    options = ["--store", arguments.folder / "engines", "--backend", arguments.backend]
    options += ["--trials", arguments.trials, f"--tactic-sources={arguments.tactic_sources}"]
    name, _, rest = arguments.request.partition(":")
    for corner, size in zip(("min", "opt", "max"), batch.split(":"), strict=True):
        options += [f"--{corner}-shapes", f"{name}:{size}x{rest}"]
    return Entry.read(Path(command("search", model, *options)["entry"]))


def calls_per_s(engine: tacticopt.Engine, arrays: dict, own_streams: bool, seconds: float) -> float:
    """Each thread waits for its result before its next call, as a request handler does."""
    start = threading.Barrier(THREADS)

    def work(_: int) -> float:
        inputs, stream, scope = arrays, None, nullcontext()
        if engine.record.target.backend != "cpu":
            import torch

            inputs = {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}
            torch.cuda.current_stream().synchronize()
            stream = torch.cuda.Stream() if own_streams else torch.cuda.default_stream()
            scope = torch.cuda.stream(stream)

        def call() -> None:
            engine(inputs)
            if stream is not None:
                stream.synchronize()

        with scope:
            for _ in range(5):
                call()
            start.wait()
            began, calls = time.perf_counter(), 0
            while (elapsed := time.perf_counter() - began) < seconds:
                call()
                calls += 1
        return calls / elapsed

    with ThreadPoolExecutor(THREADS) as threads:
        return sum(threads.map(work, range(THREADS)))


def compare_contexts(entry: Entry, seconds: float) -> None:
    arrays, ways = entry.timing_inputs(), {"NumPy arrays": False}
    if entry.record.target.backend != "cpu":
        ways = {"device arrays, a stream each": True, "device arrays, the default stream": False}
    with (
        tacticopt.load(entry.folder) as one,
        tacticopt.load(entry.folder, contexts=THREADS) as many,
    ):
        for title, own_streams in ways.items():
            rounds = [
                [calls_per_s(engine, arrays, own_streams, seconds) for engine in (one, many)]
                for _ in range(ROUNDS)
            ]
            ratios = [after / before for before, after in rounds]
            before, after = (format_rate(median(rates)) for rates in zip(*rounds, strict=True))
            print(
                f"{THREADS} contexts over 1, {title}: {median(ratios):.2f}x "
                f"({min(ratios):.2f} to {max(ratios):.2f}), {after} calls/s over {before}"
            )


def compare_plans(entry: Entry, arguments: argparse.Namespace) -> None:
    started = time.monotonic()
    command("plan", entry.folder, "--p99", arguments.p99, "--budget", arguments.budget)
    print(f"`plan` took {time.monotonic() - started:.1f} s, its start and its load included")
    plan = read_plan(entry.folder)
    limit_ms, runtime = plan.goal.p99_ms, BackendChoice(entry.record.target.backend).runtime()
    planning = EntryPlanning(entry, Goal(limit_ms), parse_duration(arguments.budget))
    with device_lock(runtime.device_id), ExitStack() as opened:
        # The same search for the highest rate, held to one context and no batching.
        plainest = Choices(batch_sizes=(1,), most_contexts=1)
        unplanned = planning.run(
            lambda job: run_plan_job(runtime, replace(job, choices=plainest), Progress())
        )
        print(f"Planned:   {plan}\nUnplanned: {unplanned}")
        print(f"Planned over unplanned: {plan.rate_per_s / unplanned.rate_per_s:.2f}x")
        testbed = planning.job.testbed(runtime, opened)
        testbed.warm(plan.contexts, range(1, plan.max_batch + 1))
        requests, p99s = plan.runs[-1].requests, []
        for _ in range(FRESH_RUNS):
            arrivals = poisson_arrivals(plan.rate_per_s, requests, np.random.default_rng())
            responses = testbed.serve(plan.config, arrivals)
            p99s.append(judge(plan.config, plan.rate_per_s, requests, responses, limit_ms).p99_ms)
    within = sum(p99 <= limit_ms for p99 in p99s)
    print(
        f"Fresh runs within {limit_ms:g} ms: {within} of {FRESH_RUNS}, "
        f"with a p99 of {min(p99s):.2f} to {max(p99s):.2f} ms"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("part", choices=("contexts", "plan"))
    parser.add_argument("--name", default="resnet50", help="the model's folder in FOLDER")
    parser.add_argument("--request", default="input:3x224x224", help="one request's input")
    parser.add_argument("--p99", default="10ms")
    parser.add_argument("--budget", default="45s")
    parser.add_argument("--seconds", type=float, default=1.0, help="of each round of calls")
    parser.add_argument("--trials", type=int, default=4)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tactic-sources", default="")
    arguments = parser.parse_args()
    if not (arguments.folder / arguments.name / "model.onnx").exists():
        parser.error(f"{arguments.folder} lacks {arguments.name}. Run `prepare_zoo` first.")
    entry = searched(arguments, "1:1:1" if arguments.part == "contexts" else "1:16:32")
    print(f"{arguments.name} on {entry.record.target}: {entry.record.outcome.median_ms:.3f} ms")
    if arguments.part == "contexts":
        compare_contexts(entry, arguments.seconds)
    else:
        compare_plans(entry, arguments)
