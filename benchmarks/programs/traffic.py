"""Calls of changing shape through `load`, against the expert's engine without buckets.

FOLDER is from `prepare_zoo`. Options that are not listed here go to `tacticopt search`, which is
not repeated if the store has its entry.

A text model and ResNet get batches of 1 to 32 real samples, with texts padded to the longest. The
search sees half of the samples, and the timed calls are made of the other half. DistilBERT always
gets 32 texts of 128 positions, so that only packing can gain. DistilGPT2 decodes with a growing
cache of device arrays, beside an engine that was tuned for the middle step's shapes alone. That
search leaves out options like `--set=bucket_profiles=on`.
"""

import argparse
import json
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from statistics import median

import numpy as np

import tacticopt
from benchmarks.common.racing import Rivals, device_turn
from tacticopt.accuracy.metrics.l2 import relative_l2
from tacticopt.core.records.record import EXPERT
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.records.traffic import WINNER
from tacticopt.deploy.engine import Engine
from tacticopt.store.entry import Entry

_TEXT = ("batch=1:8:32", "sequence=8:64:128")
DECODER, FIXED = "distilgpt2", "distilbert"
RANGES = {
    "cross-encoder": _TEXT,
    FIXED: ("batch=32", "sequence=128"),
    "resnet50": ("batch=1:8:32",),
    DECODER: ("batch=8", "past=1:127:255"),
}
ONE_STEP = ("batch=8", "past=127")
SEARCHED_CALLS, TIMED_CALLS, ROUNDS, STEPS = 24, 150, 3, 200


def samples_of(folder: Path, is_searched: bool) -> Path:
    """DistilBERT is timed on its first samples, which fill under half of their positions."""
    return folder / "inputs" / f"{int(is_searched == (folder.name == FIXED))}.npz"


def calls_of(samples: Path, count: int) -> list[Arrays]:
    random, whole, calls = np.random.default_rng(0), dict(np.load(samples)), []
    if samples.parents[1].name == FIXED:
        draws = random.integers(len(whole["input_ids"]), size=(count, 32))
        return [{name: array[rows] for name, array in whole.items()} for rows in draws]
    for size in random.integers(1, 33, count):
        rows = random.choice(len(next(iter(whole.values()))), size, replace=False)
        mask = whole.get("attention_mask")
        longest = None if mask is None else mask[rows].sum(axis=1).max()
        calls.append({name: array[rows, :longest].copy() for name, array in whole.items()})
    return calls


def searched(folder: Path, store: Path, ranges: Sequence[str], options: Sequence[str]) -> Entry:
    inputs = folder / "inputs"
    if folder.name != DECODER:
        (inputs := folder / "calls").mkdir(exist_ok=True)
        for index, arrays in enumerate(calls_of(samples_of(folder, True), SEARCHED_CALLS)):
            np.savez(inputs / f"{index}.npz", **arrays)
    words = ["search", folder / "model.onnx", "--inputs", inputs, "--store", store, "--json"]
    words += [f"--dim={each}" for each in ranges]
    command = [sys.executable, "-m", "tacticopt", *map(str, words), *options]
    return Entry.read(Path(json.loads(subprocess.check_output(command))["entry"]))


def times_ms(run: Callable[[Arrays], object], calls: Sequence[Arrays]) -> list[float]:
    samples = []
    for arrays in calls:
        started = time.perf_counter()
        run(arrays)
        samples.append((time.perf_counter() - started) * 1000)
    return samples


def show(label: str, samples: Sequence[float]) -> None:
    print(f"  {label}: mean {np.mean(samples):.3f} ms, p99 {np.percentile(samples, 99):.3f} ms")


def against_the_peer(engine: Engine, rivals: Rivals, calls: Sequence[Arrays]) -> None:
    if "attention_mask" in calls[0]:
        masks = np.concatenate([arrays["attention_mask"].ravel() for arrays in calls])
        print(f"  the calls are {masks.mean():.0%} full")
    show(f"the first {len(calls)} calls", times_ms(engine, calls))
    plan = rivals.plans.get(EXPERT) or next(reversed(rivals.plans.values()))
    with closing(rivals.runtime.open(plan)) as peer:
        pairs = [(peer.run(arrays), engine(arrays)) for arrays in calls]
        ours, theirs = [], []
        for _ in range(ROUNDS):
            theirs += times_ms(peer.run, calls)
            ours += times_ms(engine, calls)
    show("later calls", ours)
    show("the peer, warmed up", theirs)
    # Over all calls, since one call's only score may lie near zero.
    sides = ([pair[at][n].ravel() for pair in pairs for n in pair[0]] for at in (0, 1))
    error = relative_l2(*map(np.concatenate, sides))
    print(f"  {np.mean(theirs) / np.mean(ours):.2f}x the peer; their answers are {error:.2g} apart")


def decoding(engine: Engine, one_step: Engine, samples: Path) -> None:
    import torch

    given = {name: torch.as_tensor(array).cuda() for name, array in np.load(samples).items()}
    past = [name for name in given if name.startswith("past")]
    # Tokens and masks are made beforehand, so that only the engine's calls are timed.
    steps = [
        {
            "input_ids": given["input_ids"],
            "attention_mask": given["attention_mask"].new_ones(len(given["input_ids"]), size + 1),
            "position_ids": torch.full_like(given["position_ids"], size),
        }
        for size in range(1, STEPS + 1)
    ]

    def growing() -> None:
        cache = {name: given[name][:, :, -1:].contiguous() for name in past}
        for step in steps:
            outputs = engine(step | cache)
            cache = {name: outputs[name.replace("past_key_values", "present")] for name in past}

    def fixed() -> None:
        for _ in steps:
            one_step(given)

    def step_ms(decode: Callable[[], None]) -> float:
        started = time.perf_counter()
        decode()
        torch.cuda.synchronize()
        return (time.perf_counter() - started) * 1000 / STEPS

    torch.cuda.synchronize()
    print(f"  the first {STEPS} steps: {step_ms(growing):.3f} ms each")
    rounds = [(step_ms(growing), step_ms(fixed)) for _ in range(ROUNDS)]
    ours, repeated = map(median, zip(*rounds, strict=True))
    print(f"  later: {ours:.3f} ms, {ours / repeated:.2f}x the {repeated:.3f} ms of a fixed step")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=RANGES)
    parser.add_argument("--store", type=Path, help="default: FOLDER/traffic-engines")
    parser.add_argument("--calls", type=int, default=TIMED_CALLS, help="how many are timed")
    arguments, options = parser.parse_known_args()
    folder = arguments.folder / arguments.name
    if not folder.is_dir():
        parser.error(f"There is no {folder}. Run `python -m benchmarks prepare_zoo`.")
    store = arguments.store or arguments.folder / "traffic-engines"
    entry = searched(folder, store, RANGES[arguments.name], options)
    # One shape has no buckets.
    others = [each for each in options if not each.startswith("--set=bucket")]
    fixed = searched(folder, store, ONE_STEP, others) if arguments.name == DECODER else None
    outcome, rivals = entry.record.outcome, Rivals(entry, folder)
    print(f"\n{arguments.name} on {entry.record.target}")
    print(f"  buckets: {outcome.buckets.sizes if outcome.buckets else 'none'}")
    print(f"  packing: {'on' if outcome.packing else 'off'}")
    reported = outcome.calls[WINNER]
    print(f"  the search reported: mean {reported.mean_ms:.3f} ms, p99 {reported.p99_ms:.3f} ms")
    with device_turn(rivals.runtime.device_id):
        started = time.perf_counter()
        with tacticopt.load(entry.folder) as engine:
            print(f"  load took {time.perf_counter() - started:.2f} s, with CUDA's start")
            unseen = samples_of(folder, False)
            if fixed:
                with tacticopt.load(fixed.folder) as one_step:
                    decoding(engine, one_step, unseen)
            else:
                against_the_peer(engine, rivals, calls_of(unseen, arguments.calls))
