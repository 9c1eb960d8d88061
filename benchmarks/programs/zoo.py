"""Search models of the zoo, and race each winner against the baselines and torch.compile.

FOLDER is from `prepare_zoo`. Options that are not listed here go to `tacticopt search`, and come
after the names. RESULTS/NAME gets the model's result, its record and its log.
"""

import argparse
import json
import math
import os
import signal
import subprocess
import sys
import time
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path

from benchmarks.common.contest import Contest
from benchmarks.common.results import RESULT_FILE, Result, table
from benchmarks.zoo import MODELS, Model, select
from benchmarks.zoo.model import GROUPS, NEWCOMERS, ZOO
from tacticopt.backends.choice import choose_backend
from tacticopt.backends.host import usable_cores
from tacticopt.core.serial import to_json

# Each starts when the other has ended, to show what the form timings in the store save.
FOLLOWS = {"hubert": "wav2vec2"}


def slowest_first(models: list[Model], folder: Path) -> list[Model]:
    """A guess: the newcomers need repairs, and a kernel is compiled for each convolution."""

    def rank(model: Model) -> tuple[bool, bool, int]:
        file = folder / model.name / "model.onnx"
        # A node's type as Protocol Buffers write it, so that no model is parsed.
        convolutions = file.read_bytes().count(b"\x22\x04Conv") if file.exists() else 0
        return model.name in FOLLOWS, model.group != NEWCOMERS, -convolutions

    return sorted(models, key=rank)


def run_apart(contest: Contest, seconds: float) -> str:
    """Run a contest in a process of its own. Returns what went wrong, if anything."""
    if not (contest.folder / "model.onnx").exists():
        return "Not prepared."
    if seconds <= 0:
        return "Not started before the deadline."
    log = contest.results / "log.txt"
    command = [sys.executable, "-um", Contest.__module__, json.dumps(to_json(contest))]
    start = partial(subprocess.Popen, command, stdin=subprocess.PIPE, start_new_session=True)
    with log.open("wb") as file, start(stdout=file, stderr=file) as process:
        try:
            status = process.wait(seconds if math.isfinite(seconds) else None)
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            return f"Stopped after {seconds:.0f} s."
    last_words = " ".join(log.read_text("utf-8", "replace").splitlines()[-2:])
    return f"Ended with status {status}: {last_words}" if status else ""


def parse() -> tuple[argparse.Namespace, list[Model], list[str]]:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("folder", metavar="FOLDER", type=Path)
    add("names", metavar="NAME_OR_GROUP", nargs="*", help=", ".join([*GROUPS, *MODELS]))
    add("--jobs", type=int, default=1, help="models at once")
    add("--timeout", type=float, default=math.inf, help="seconds for one model")
    add("--deadline", type=float, default=math.inf, help="seconds for all")
    add("--results", type=Path, help="default: FOLDER/results")
    add("--store", type=Path, help="default: FOLDER/engines")
    add("--backend", default="auto")
    add("--trials", default="9", help="default: 9")
    add("--expert-builds", type=int, default=3, help="where builds vary")
    add("--no-torch", action="store_true")
    add("--entropy", action="store_true", help="race TensorRT's own INT8 too")
    add("--table", action="store_true", help="only print the table; FOLDER is a RESULTS")
    arguments, options = parser.parse_known_args()
    if arguments.table:
        if not (files := sorted(arguments.folder.glob(f"*/{RESULT_FILE}"))):
            parser.error(f"{arguments.folder} has no results. Give the folder of --results.")
        print(table([Result.read(file.parent) for file in files]))
        parser.exit()
    if options and not options[0].startswith("-"):
        parser.error(f"Put {options[0]} right after FOLDER, before any option.")
    if arguments.entropy and not any("int8" in each for each in options):
        parser.error("--entropy needs int8 in --precision, which sets calibration samples aside.")
    try:
        models = select(arguments.names or [ZOO])
    except ValueError as error:
        parser.error(str(error))
    if not any((arguments.folder / each.name / "model.onnx").exists() for each in models):
        parser.error(
            f"{arguments.folder} has none of them. Run `python -m benchmarks prepare_zoo`."
        )
    return arguments, models, ["--trials", arguments.trials, *options]


def main() -> int:
    started = time.monotonic()
    arguments, models, options = parse()
    folder, jobs, backend = (
        arguments.folder,
        max(arguments.jobs, 1),
        choose_backend(arguments.backend),
    )
    if jobs > 1:
        os.environ["TACTICOPT_LOCK"] = "timing"
        for name in ("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"):
            os.environ.setdefault(name, str(max(usable_cores() // jobs, 1)))

    out = arguments.results or folder / "results"
    for model in models:
        # So a run that is cut short leaves no earlier figure, and hides no model.
        (out / model.name).mkdir(parents=True, exist_ok=True)
        Result(model.name, model.group, "Not finished.").write(out / model.name)

    def measure(model: Model, after: Future[Result] | None) -> Result:
        contest = Contest(
            folder=folder / model.name,
            results=out / model.name,
            store=arguments.store or folder / "engines",
            backend=backend,
            search_options=tuple(options),
            expert_builds=arguments.expert_builds,
            with_torch=not arguments.no_torch and backend != "cpu",
            with_entropy=arguments.entropy,
        )
        if after:
            after.result()
        left = arguments.deadline - (time.monotonic() - started)
        failure = run_apart(contest, min(arguments.timeout, left))
        result = replace(Result.read(contest.results), failure=failure)
        result.write(contest.results)
        print(f"{time.monotonic() - started:4.0f} s  {model.name}: {failure or 'done'}")
        return result

    running: dict[str, Future[Result]] = {}
    # Ctrl-C ends this process at once, and each contest with it.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    with ThreadPoolExecutor(jobs) as pool:
        for model in slowest_first(models, folder):
            running[model.name] = pool.submit(measure, model, running.get(FOLLOWS.get(model.name)))
    results = [running[model.name].result() for model in models]
    print(f"\n{table(results)}")
    return int(any(each.failure for each in results))
