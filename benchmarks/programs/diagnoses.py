"""Stage the usual mysteries on a GPU, and check that the commands name each one.

Usage: python -m benchmarks diagnoses [--keep FOLDER] [OPTIONS OF tacticopt search ...]
Beside each finding stands what the usual way reports: the mean of the same run.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.common.commands import require_gpu
from benchmarks.common.staging import HEAVY_INPUT, busy_threads, flawed_model, neighbour, tiny_model


class Stage:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.misses = 0

    def run(self, *words: object, once_watching: Callable[[], None] | None = None) -> Any:
        command = [sys.executable, "-m", "tacticopt", *map(str, words)]
        command += ["--json", "--store", str(self.folder / "store")]
        pipe = subprocess.PIPE
        with subprocess.Popen(command, stdout=pipe, stderr=pipe, text=True) as process:
            if once_watching and process.stderr.readline():
                once_watching()
            output, errors = process.communicate()
        if not output or "error" in json.loads(output):
            sys.exit(f"{' '.join(command)}\n{errors}")
        return {**json.loads(output), "exit_status": process.returncode}

    def judge(self, title: str, is_right: bool, findings: list[Any], usual: str) -> None:
        self.misses += not is_right
        print(f"{'named ' if is_right else 'MISSED'}  {title}\n        usual way: {usual}")
        for finding in findings:
            print(f"        {finding['kind']}: {finding['evidence']}")

    def bench(
        self, title: str, needed: set[str], allowed: set[str], *words: object, **how: Any
    ) -> None:
        samples = self.folder / f"{title.split()[-1]}.csv"
        engine = self.run("bench", "tiny", "--samples", samples, *words, **how)["engines"][0]
        kinds = {finding["kind"] for finding in engine["findings"]}
        is_right = needed <= kinds <= needed | allowed
        self.judge(title, is_right, engine["findings"], f"mean {engine['mean_ms']:.4f} ms")


def timing_situations(stage: Stage) -> None:
    stage.bench("A run that is quiet", set(), set(), "--duration", "5s")
    with neighbour("bursty") as start:

        def midway() -> None:
            time.sleep(3)
            start()

        title, needed = "A neighbour that starts midway", {"step", "shared-gpu"}
        stage.bench(title, needed, set(), "--duration", "6s", once_watching=midway)
    stage.bench("Idle gaps", {"idle-gaps"}, set(), "--interval", "33ms")
    with busy_threads():
        # The host's own speed may step and flip under such a load, and saying so is right.
        allowed = {"step", "drift", "two-modes"}
        words = ("--no-cuda-graph", "--duration", "2s")
        stage.bench("Busy CPU threads", {"busy-host", "launch-bound"}, allowed, *words)


def model_situations(stage: Stage, bright: Path) -> None:
    engine = stage.run("profile", "flawed", "--extract", stage.folder / "slow")["engines"][0]
    heaviest = max(engine["layers"], key=lambda layer: layer["ms"])
    is_right = "heavy" in heaviest["nodes"] and bool(engine["findings"])
    stage.judge("One heavy layer", is_right, engine["findings"], f"{engine['latency_ms']:.3f} ms")

    result = stage.run("verify", "flawed", "--inputs", bright, "--locate")
    is_right = (
        result["exit_status"] == 1 and (result["departure"] or {}).get("node") == "overflowing"
    )
    usual = result["accuracy"]["outputs"][0]["detail"] or f"error {result['accuracy']['error']}"
    stage.judge("One overflowing layer", is_right, result["findings"], f"the output {usual}")
    stage.judge("No slowdown when quiet", "latency" not in result["regressions"], [], "-")

    saved = stage.folder / "quiet.json"
    stage.run("doctor", "--save", saved)
    with neighbour("steady") as start:
        start()
        result = stage.run("verify", "flawed")
        compared = stage.run("doctor", "--compare", saved)
    names = [{change["name"] for change in each["differences"]} for each in (result, compared)]
    is_right = result["regressions"] == ["latency"] and all("neighbours" in n for n in names)
    usual = f"{result['latency_ms']['value']:.3f} ms, once {result['recorded_ms']['value']:.3f} ms"
    stage.judge("Slower than when it was tuned", is_right, result["findings"], usual)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--keep", type=Path, help="a new folder for the models and samples")
    arguments, options = parser.parse_known_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        stage = Stage(arguments.keep or Path(scratch))
        folder = stage.folder
        folder.mkdir(parents=True, exist_ok=True)
        picture = np.random.default_rng(0).standard_normal(HEAVY_INPUT, dtype=np.float32)
        np.save(folder / "calm.npy", picture)
        np.save(folder / "bright.npy", 30 * picture)
        options += ["--trials", "2", "--precision", "fp16"]
        tiny = stage.run("search", tiny_model(folder / "tiny.onnx", 12), "--name", "tiny", *options)
        flawed = flawed_model(folder / "flawed.onnx")
        stage.run("search", flawed, "--name", "flawed", "--inputs", folder / "calm.npy", *options)
        print(f"{tiny['target']['device']}, {tiny['backend']} {tiny['target']['version']}")
        timing_situations(stage)
        model_situations(stage, folder / "bright.npy")
    sys.exit(1 if stage.misses else 0)
