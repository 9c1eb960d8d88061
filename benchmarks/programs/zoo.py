"""Search each trained model of the zoo, and race its winner against the baselines and PyTorch.

Usage: python -m benchmarks zoo FOLDER [NAME ...] [OPTIONS]

FOLDER is from `prepare_zoo`. With no NAME, the models that are judged by L2 run.
Each search is a command of its own. The races follow in this
process, which has opened no engine before. With PyTorch installed, `torch.compile` races too.
"""

import argparse
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from statistics import geometric_mean

from benchmarks.common.entropy_rival import ENTROPY, entropy_rival
from benchmarks.common.racing import builds_until_near, race, search
from benchmarks.zoo import MODELS
from tacticopt.accuracy.gate import Gate
from tacticopt.core.records.record import DEFAULT, EXPERT, Record
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.timing import Estimate
from tacticopt.store.entry import Entry

TORCH = "torch.compile"


def search_options(folder: Path, name: str) -> list[object]:
    options = ["--shapes", MODELS[name].shapes, "--inputs", folder / name / "inputs"]
    return [*options, *MODELS[name].options]


def race_rivals(name: str, entry: Entry, arguments: argparse.Namespace) -> dict[str, Estimate]:
    print(f"\n{name}")
    others = {}
    if MODELS[name].torch_module and find_spec("torch") and not arguments.no_torch:
        from benchmarks.common.torch_rival import TorchRival

        (inputs, *_), (reference, *_) = entry.checked_sets()
        try:
            rival = TorchRival(arguments.folder, name, inputs)
            outputs = dict(zip(reference, rival.outputs, strict=True))
            gate = Gate(entry.record.model.outputs, entry.record.gates, DEFAULT_TOLERANCE)
            print(f"  {TORCH} has {gate.judge([reference], [outputs])}")
            others[TORCH] = rival.loaded
        except Exception as error:  # PyTorch's errors share no base class
            print(f"  {TORCH} failed: {error}")
    with tempfile.TemporaryDirectory() as scratch:
        if arguments.entropy:
            inputs = arguments.folder / name / "inputs"
            others[ENTROPY] = entropy_rival(entry, inputs, Path(scratch))
        return race(entry, arguments.expert_builds, others)


def expert_is_accurate(record: Record) -> bool:
    expert = record.outcome.baselines.get(EXPERT)
    accuracies = (t.accuracy for t in record.trials if expert and t.number == expert.trial)
    return any(each.passed for each in accuracies)


def print_means(
    records: dict[str, Record], ratios: dict[str, dict[str, Estimate]], shares: dict[str, float]
) -> None:
    counted = [name for name in records if MODELS[name].group == "zoo"]
    for rival in (DEFAULT, EXPERT, TORCH):
        names = [name for name in counted if rival in ratios[name]]
        if names := [n for n in names if rival != EXPERT or expert_is_accurate(records[n])]:
            mean = geometric_mean(ratios[name][rival].value for name in names)
            print(f"Over {rival}: {mean:.3f}x, the geometric mean of {', '.join(names)}")
    print(f"Time outside: {geometric_mean(shares.values()):.0%}, the geometric mean of all")
    print(f"Builds until within 3%: at most {max(map(builds_until_near, records.values()))}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("names", nargs="*", metavar="NAME", help=", ".join(MODELS))
    parser.add_argument("--trials", type=int, default=9)
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--precision")
    parser.add_argument("--tactic-sources", default="")
    parser.add_argument("--expert-builds", type=int, default=3, help="where builds vary")
    parser.add_argument("--no-torch", action="store_true")
    parser.add_argument("--entropy", action="store_true", help="race TensorRT's own INT8 too")
    arguments = parser.parse_args()
    if arguments.entropy and "int8" not in (arguments.precision or ""):
        parser.error("--entropy needs int8 in --precision, which sets calibration samples aside.")
    folder = arguments.folder
    names = arguments.names or [name for name, model in MODELS.items() if model.group == "zoo"]
    if unknown := [n for n in names if n not in MODELS or not (folder / n / "model.onnx").exists()]:
        parser.error(
            f"{folder} lacks {', '.join(unknown)}. Run `python -m benchmarks prepare_zoo` first."
        )
    entries, shares = {}, {}
    for name in names:
        options = search_options(folder, name)
        options += ["--trials", arguments.trials, "--backend", arguments.backend]
        options += [f"--tactic-sources={arguments.tactic_sources}"]
        options += ["--precision", arguments.precision] if arguments.precision else []
        try:
            found = search(name, folder / name / "model.onnx", folder / "engines", options)
        except subprocess.CalledProcessError as error:
            print(f"\n{name}: the search ended with status {error.returncode}")
        else:
            entries[name], shares[name] = found
    ratios = {name: race_rivals(name, entry, arguments) for name, entry in entries.items()}
    if entries:
        print()
        print_means({name: entry.record for name, entry in entries.items()}, ratios, shares)
    sys.exit(len(entries) < len(names))
