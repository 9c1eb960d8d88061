"""Search the benchmark's models, and race each winner against both baselines.

Usage: python scripts/benchmark_expert.py FOLDER [CASE ...] [OPTIONS]

Models that FOLDER lacks are exported into it, which needs what export_models.py does. Each search
is a command of its own, and each race has a fresh process.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from statistics import geometric_mean

from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import Plan
from tacticopt.backends.stored import stored_plan
from tacticopt.backends.timers import loaded_timer
from tacticopt.core.knobs import PRECISION, Settings, format_settings
from tacticopt.core.profiles import PROFILES, WIDE
from tacticopt.core.recipe import NO_RECIPE, Recipe
from tacticopt.core.record import EXPERT
from tacticopt.core.source import Source
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.report.summary import format_latency, format_ratio
from tacticopt.store.entry import Entry
from tacticopt.store.slot import Slot

WINNER = "winner"
IN_FP16 = "best in FP16"


@dataclass(frozen=True)
class Case:
    model: str
    trials: int
    options: tuple[str, ...] = ()
    has_pictures: bool = False


CASES = {
    "resnet50": Case("resnet50", 9),
    "resnet50-b32": Case("resnet50-b32", 9),
    "mobilenetv3": Case("mobilenetv3", 9),
    "bert-base": Case("bert-base", 9),
    "vit-s": Case("vit-s", 9),
    "shapes": Case("resnet50-open", 4, tuple(f"--serve=batch={size}" for size in (1, 8, 32))),
    "resnet18": Case("resnet18", 9),
    "int8": Case("resnet50-b32", 9, ("--precision", "fp16,int8"), has_pictures=True),
}
# Classic TensorRT takes minutes for each, so ResNet-18 stands in for the five.
USUAL = {"tensorrt": ["resnet18", "int8"], "tensorrt-rtx": list(CASES)[:6]}


class Rivals:
    """The engines that an entry's winner is measured against."""

    def __init__(self, entry: Entry, scratch: Path) -> None:
        self._entry, self._scratch = entry, scratch
        record = self._record = entry.record
        choice = BackendChoice(record.target.backend)
        self.runtime = choice.runtime()
        self._builder = choice.builder(self.runtime)
        self.plans = {WINNER: stored_plan(entry.folder, record)}
        for name, baseline in record.outcome.baselines.items():
            folder = Slot(entry.folder.parent).candidates / f"trial-{baseline.trial:04}"
            self.plans[name] = self._plan(folder, baseline.settings)

    def complete(self, expert_builds: int) -> None:
        record, settings = self._record, self._record.outcome.settings
        if self._builder.offer(record.model, record.request).builds_vary:
            for number in range(2, expert_builds + 1):
                self._build(f"{EXPERT} {number}", record.outcome.baselines[EXPERT].settings)
        if settings.get(PROFILES, WIDE) != WIDE:
            # At its best: RTX compiles kernels for each shape before it is timed.
            wide = {**settings, PROFILES: WIDE, "specialization": "eager"}
            self._build("one wide profile", wide, record.winner.recipe)
        elif settings.get(PRECISION) == "bf16":
            own = [t for t in record.trials if t.settings[PRECISION] == "fp16"]
            if passed := [trial for trial in own if trial.status == "passed"]:
                best = min(passed, key=lambda trial: min(trial.screening_ms.values()))
                self._build(IN_FP16, {**settings, **best.settings}, best.recipe)

    def _build(self, name: str, settings: Settings, recipe: Recipe = NO_RECIPE) -> None:
        record, folder = self._record, self._scratch / name
        folder.mkdir()
        source = Source(Path(record.model_path), record.model, record.request, (), self._scratch)
        self._builder.build(source, settings, folder, recipe=recipe)
        self.plans[name] = self._plan(folder, settings)
        with closing(self.runtime.open(self.plans[name])) as session:
            for arrays, _ in self._entry.workload():
                session.prepare(arrays)
            session.save_cache()

    def _plan(self, folder: Path, settings: Settings) -> Plan:
        runtime = self.runtime
        cache = folder / runtime.cache_file if runtime.cache_file else None
        own = {"engine": folder / runtime.engine_file, "cache": cache, "settings": settings}
        return replace(self.plans[WINNER], **own)


def search(name: str, arguments: argparse.Namespace) -> tuple[Entry, float]:
    """The entry, and the share of the command's time outside builds and timed launches."""
    case, folder = CASES[name], arguments.folder
    words = ["search", folder / f"{case.model}.onnx", "--trials", case.trials, *case.options]
    words += ["--inputs", folder / "pictures.npy"] if case.has_pictures else []
    words += ["--backend", arguments.backend, f"--tactic-sources={arguments.tactic_sources}"]
    words += ["--store", folder / "engines", "--name", name, "--force", "--json"]
    started = time.perf_counter()
    answer = subprocess.check_output([sys.executable, "-m", "tacticopt", *map(str, words)])
    seconds = time.perf_counter() - started
    entry = Entry.read(Path(json.loads(answer)["entry"]))
    record, effort = entry.record, entry.record.effort
    share = 1 - (effort.building_s + effort.timing_s) / seconds
    recipe = record.winner.recipe.in_short()
    print(f"\n{name} on {record.target}: {len(record.trials)} trials in {seconds:.0f} s")
    print(f"  {effort.building_s:.0f} s building, {effort.timing_s:.0f} s timing, {share:.0%} else")
    print(f"  {', '.join([format_settings(record.outcome.settings), *recipe])}; {record.accuracy}")
    print("  gain from", ", ".join(f"{k} {v:.3f}x" for k, v in record.outcome.gains.items()))
    return entry, share


def race(entry: Entry, expert_builds: int) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as scratch:
        rivals, workload = Rivals(entry, Path(scratch)), entry.workload()
        rivals.complete(expert_builds)
        runtime = rivals.runtime
        loaders = {
            name: partial(loaded_timer, runtime, plan, workload, "median")
            for name, plan in rivals.plans.items()
        }
        plan = RacePlan(side_by_side=runtime.idles_quietly, measured_against=WINNER)
        lanes = run_race(loaders, plan, runtime.conditions).lanes
    figures = {name: lane.figures for name, lane in lanes.items()}
    for name, own in figures.items():
        print(f"  {name:<17}{format_latency(estimate(own))}")
    experts = sorted((n for n in figures if EXPERT in n), key=lambda n: estimate(figures[n]).value)
    pairs = {"default": ("default", WINNER), "one wide profile": ("one wide profile", WINNER)}
    if experts:
        # Of an even number, the faster of the two in the middle.
        middle = experts[(len(experts) - 1) // 2]
        pairs["expert"] = middle, WINNER
        if entry.record.outcome.settings[PRECISION] in ("fp16", "bf16"):
            pairs["expert, same precision"] = middle, IN_FP16 if IN_FP16 in figures else WINNER
    ratios = {}
    for title, (baseline, ours) in pairs.items():
        if baseline in figures:
            ratio = speedup(figures[baseline], figures[ours])
            ratios[title] = ratio.value
            print(f"  against {title}: {format_ratio(ratio)}, {verdict(ratio)}")
    return ratios


def export_missing(names: list[str], folder: Path) -> None:
    files = {f"{CASES[name].model}.onnx" for name in names}
    files |= {"pictures.npy" for name in names if CASES[name].has_pictures}
    if missing := sorted(Path(file).stem for file in files if not (folder / file).exists()):
        script = Path(__file__).with_name("export_models.py")
        subprocess.run([sys.executable, script, folder, *missing], check=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--tactic-sources", default="")
    parser.add_argument("--expert-builds", type=int, default=3, help="where builds vary")
    arguments = parser.parse_args()
    names = arguments.cases or USUAL.get(choose_backend(arguments.backend))
    if not names or not set(names) <= set(CASES):
        parser.error(f"name some of these cases: {', '.join(CASES)}")
    export_missing(names, arguments.folder)
    plain: dict[str, list[float]] = {}
    for name in names:
        entry, share = search(name, arguments)
        # It ends before the next search, which would take it for a neighbour.
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
            figures = fresh.submit(race, entry, arguments.expert_builds).result()
        for title, figure in () if CASES[name].options else (*figures.items(), ("share", share)):
            plain.setdefault(title, []).append(figure)
    if plain:
        print("\nGeometric means of the searches with no options")
    for title, values in plain.items():
        mean = geometric_mean(values)
        print(f"  time outside: {mean:.0%}" if title == "share" else f"  {title}: {mean:.3f}x")


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    main()
