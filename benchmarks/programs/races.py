"""How often a race is right, beside the usual way, on a quiet GPU and beside a bursty neighbour.

Usage: python -m benchmarks races [--races 100] [--tactic-sources LIST] [--keep FOLDER]
The usual way is the mean of one timed run of each engine, and the lowest wins.
"""

import argparse
import tempfile
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean

from benchmarks.common.commands import require_gpu
from benchmarks.common.staging import neighbour, tiny_model
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.request import Request
from tacticopt.diagnose.bench import BenchPlan, race_subjects
from tacticopt.diagnose.subjects import DiagnoseOptions, Subject, opened
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.model.reading import read_model
from tacticopt.request.resolve import parse_tactic_sources
from tacticopt.store.store import Store

LAYERS = (30, 29)
USUAL_WARM_UP, USUAL_LAUNCHES = 20, 200


def build_pair(folder: Path, tactic_sources: str) -> list[str]:
    """Two engines that differ by one layer. They share a timing cache, and so their tactics."""
    choice = BackendChoice(choose_backend("auto"))
    runtime = choice.runtime()
    builder = choice.builder(runtime)
    request = Request(tactic_sources=parse_tactic_sources(tactic_sources))
    engines = []
    for layers in LAYERS:
        path = tiny_model(folder / f"{layers}.onnx", layers)
        cache = folder / "timing.cache"
        source = BuildInput(path, read_model(path), request, (), folder)
        timings = cache.read_bytes() if cache.exists() else b""
        engine = path.with_suffix(".engine")
        if not engine.exists():
            prepare_and_build(builder, source, {"precision": "fp16"}, folder, timings)
            (folder / runtime.engine_file).replace(engine)
        engines.append(str(engine))
    print(runtime.target)
    return engines


def usual_ms(subject: Subject) -> float:
    with subject.loaded() as (session, _):
        session.time(USUAL_WARM_UP)
        return fmean(session.time_queued(USUAL_LAUNCHES))


def compare(title: str, pair: Sequence[Subject], races: int) -> None:
    ours: Counter[str] = Counter()
    usual: Counter[str] = Counter()
    ratios, latencies, seconds = [], [], []
    for seed in range(races):
        race = race_subjects(pair, BenchPlan(seed=seed))
        a, b = (lane.figures for lane in race.lanes.values())
        ours[verdict(speedup(a, b))] += 1
        ratios.append(speedup(a, b).value)
        latencies.append(estimate(a).value)
        seconds.append(race.timing_s)
        gap = usual_ms(pair[0]) / usual_ms(pair[1])
        winner = "B" if gap > 1 else "A"
        usual[f"{winner} wins"] += 1
        usual[f"{winner} wins by over 1%"] += max(gap, 1 / gap) > 1.01
    print(f"{title}: A {estimate(latencies).value:.4f} ms, B {estimate(ratios).value:.4f}x as fast")
    print(f"  race:      {dict(sorted(ours.items()))}; the longest {max(seconds):.2f} s of timing")
    print(f"  usual way: {dict(sorted(usual.items()))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--races", type=int, default=100)
    parser.add_argument("--tactic-sources", default="")
    parser.add_argument("--keep", type=Path, help="a folder to keep the engines in for next time")
    arguments = parser.parse_args()
    require_gpu()
    with tempfile.TemporaryDirectory() as scratch:
        folder = arguments.keep or Path(scratch)
        folder.mkdir(parents=True, exist_ok=True)
        engines = build_pair(folder, arguments.tactic_sources)
        with opened(engines, DiagnoseOptions(Store(scratch), cuda_graph=True)) as (longer, shorter):
            pairs = {"itself": (longer, longer), "one layer fewer": (longer, shorter)}
            for name, pair in pairs.items():
                compare(f"Quiet, against {name}", pair, arguments.races)
            with neighbour("bursty") as start:
                start()
                for name, pair in pairs.items():
                    compare(f"Beside a neighbour, against {name}", pair, arguments.races)
