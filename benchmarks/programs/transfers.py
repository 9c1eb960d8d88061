"""A whole call, NumPy in to NumPy out: an engine that takes uint8 over one that takes FP32.

Usage: python -m benchmarks transfers FOLDER [--model NAME] [OPTIONS OF tacticopt search]

FOLDER is from `prepare_zoo`. Both searches get the same options, and both engines the same
pictures. The FP32 engine's time leaves out the scaling that its caller does first.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import tacticopt
from benchmarks.common.racing import search
from benchmarks.zoo import MODELS
from tacticopt.backends.choice import BackendChoice
from tacticopt.measure.race import RacePlan, run_race
from tacticopt.measure.statistics import estimate, speedup, verdict
from tacticopt.report.summary import describe_overheads, format_latency, format_ratio
from tacticopt.store.entry import Entry

FP32, PINNED, UINT8 = "FP32", "FP32 in engine.empty", "uint8"
COPIED = "FP32, copied to pinned memory by the caller and then uploaded"


@contextmanager
def whole_calls(entry: Entry, way: str = FP32) -> Iterator[Callable[[int], list[float]]]:
    given = entry.timing_inputs()
    with tacticopt.load(entry.folder) as engine:
        pinned = {name: engine.empty(name, array.shape) for name, array in given.items()}

        def fill() -> None:
            for name, array in given.items():
                pinned[name][...] = array

        fill()

        def take(calls: int) -> list[float]:
            samples = []
            for _ in range(calls):
                started = time.perf_counter()
                if way == COPIED:
                    fill()
                engine(given if way == FP32 else pinned)
                samples.append((time.perf_counter() - started) * 1000)
            return samples

        yield take


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default="resnet50", choices=("resnet50", "resnet18"))
    parser.add_argument("--store", type=Path, help="default: FOLDER/transfer-engines")
    parser.add_argument("--no-uint8", action="store_true", help="only the FP32 engine")
    arguments, options = parser.parse_known_args()
    folder = arguments.folder / arguments.model
    store = arguments.store or arguments.folder / "transfer-engines"
    options = ["--shapes", MODELS[arguments.model].shapes, "--inputs", folder / "inputs", *options]
    types = {FP32: [], UINT8: ["--input-type", "uint8", "--preprocess", "imagenet"]}
    entries = {
        name: search(name.lower(), folder / "model.onnx", store, [*options, *own])[0]
        for name, own in types.items()
        if not (own and arguments.no_uint8)
    }
    runtime = BackendChoice(entries[FP32].record.target.backend).runtime()
    loaders = {name: partial(whole_calls, entry) for name, entry in entries.items()}
    loaders |= {way: partial(whole_calls, entries[FP32], way) for way in (PINNED, COPIED)}
    plan = RacePlan(side_by_side=runtime.idles_quietly, measured_against=FP32)
    lanes = run_race(loaders, plan, runtime.conditions).lanes
    print(f"\n{arguments.model} on {runtime.target}")
    for name, entry in entries.items():
        record = entry.record
        print(f"  {name}: a call takes {format_latency(estimate(lanes[name].figures))}")
        print(f"    the engine takes {format_latency(record.outcome.latency_ms)}")
        print(f"    {describe_overheads(record) or 'no transfers'}; {record.accuracy}")
    for name in (name for name in (PINNED, UINT8) if name in lanes):
        ratio = speedup(lanes[FP32].figures, lanes[name].figures)
        print(f"  {name} over {FP32}: {format_ratio(ratio)}, {verdict(ratio)}")
    ratio = speedup(lanes[COPIED].figures, lanes[FP32].figures)
    print(f"  {FP32} over {COPIED}: {format_ratio(ratio)}, {verdict(ratio)}")
