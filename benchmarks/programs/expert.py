"""Search models with random weights for the stages that the zoo does not reach, and race winners.

Usage: python -m benchmarks expert FOLDER CASE ... [OPTIONS]

Models that FOLDER lacks are exported into it, which needs what `export_models` does. Each search
is a command of its own, and each race has a fresh process.
"""

import argparse
import multiprocessing
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from benchmarks.common.racing import race, search


@dataclass(frozen=True)
class Case:
    model: str
    trials: int
    options: tuple[str, ...] = ()
    has_pictures: bool = False


CASES = {
    "shapes": Case("resnet50-open", 4, tuple(f"--serve=batch={size}" for size in (1, 8, 32))),
    "resnet18": Case("resnet18", 9),
    "int8": Case("resnet50-b32", 9, ("--precision", "fp16,int8"), has_pictures=True),
}


def export_missing(names: list[str], folder: Path) -> None:
    files = {f"{CASES[name].model}.onnx" for name in names}
    files |= {"pictures.npy" for name in names if CASES[name].has_pictures}
    if missing := sorted(Path(file).stem for file in files if not (folder / file).exists()):
        export = [sys.executable, "-m", "benchmarks", "export_models"]
        subprocess.run([*export, folder, *missing], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tactic-sources", default="")
    parser.add_argument("--expert-builds", type=int, default=3, help="where builds vary")
    arguments = parser.parse_args()
    folder = arguments.folder
    export_missing(arguments.cases, folder)
    for name in arguments.cases:
        case = CASES[name]
        options = ["--trials", case.trials, *case.options, "--backend", arguments.backend]
        options += [f"--tactic-sources={arguments.tactic_sources}"]
        options += ["--inputs", folder / "pictures.npy"] if case.has_pictures else []
        entry, _ = search(name, folder / f"{case.model}.onnx", folder / "engines", options)
        print(
            "  gain from", ", ".join(f"{k} {v:.3f}x" for k, v in entry.record.outcome.gains.items())
        )
        # It ends before the next search, which would take it for a neighbour.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            fresh.submit(race, entry, arguments.expert_builds).result()
