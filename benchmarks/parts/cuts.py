"""Models that TensorRT-RTX refuses whole, searched with the options that the refusal gives.

Usage: python -m benchmarks cuts FOLDER [--backend cpu] [OPTIONS OF tacticopt search]
FOLDER is from `prepare_cuts`. For each model it prints the joined result's error against ONNX
Runtime's run of the whole file, and the time of each part. It exits with 1 above the tolerance.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import onnx
import onnxruntime

import tacticopt
from benchmarks.common.commands import TACTICOPT, command, require_gpu
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import RANDOM_OPERATORS
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.tensors import Arrays
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tacticopt.store.entry import Entry

PREPROCESS = {"piper": None, "detector": "imagenet"}
GATES = {"piper": {}, "detector": {"detections": "detections"}}

Step = Callable[[Arrays], Arrays]


def on_the_host(path: Path) -> Step:
    """Each random node is seeded by its name, so that a part draws what the whole model does."""
    model = onnx.load(path)
    random = [node for node in model.graph.node if node.op_type.startswith(RANDOM_OPERATORS)]
    for seed, node in enumerate(sorted(random, key=lambda node: node.name), 1):
        node.attribute.append(onnx.helper.make_attribute("seed", float(seed)))
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    names = [each.name for each in session.get_outputs()]

    def run(arrays: Arrays) -> Arrays:
        feed = {each.name: arrays[each.name] for each in session.get_inputs()}
        return dict(zip(names, session.run(names, feed), strict=True))

    return run


def cure_of(words: list[object], backend: str, scratch: Path) -> list[str]:
    """The processor runs an NMS, so there RTX's parser is asked, which needs no GPU."""
    if backend == "cpu":
        words = ["convert", *words, "--backend", "tensorrt-rtx", "--output", scratch / "x.onnx"]
    else:
        words = ["search", *words, "--backend", backend, "--store", scratch / "store"]
    done = subprocess.run([*TACTICOPT, *map(str, words)], capture_output=True, text=True)
    refusal = done.stderr[done.stderr.find("Error") :].strip()
    print(refusal)
    if not (options := refusal.rpartition("\n")[2]).startswith("--"):
        sys.exit("The model was not refused with the options for a part.")
    return shlex.split(options)


def measure(folder: Path, backend: str, options: list[str], scratch: Path) -> bool:
    model, preprocess = folder / "model.onnx", PREPROCESS[folder.name]
    words: list[object] = [model, "--inputs", folder / "inputs"]
    words += ["--preprocess", preprocess] if preprocess else []
    where = ["--backend", backend, "--store", scratch / "store"]
    found = command("search", *words, *cure_of(words, backend, scratch), *where, *options)
    graphs = command("export", found["entry"], *where, "--format", "onnx", "-o", scratch / "x.onnx")
    record = Entry.read(Path(found["entry"])).record
    given, ranges = record.model.given, record.request.outer_shapes | record.request.shapes
    inputs = open_dataset(folder / "inputs", given.inputs, Reading(preprocess=preprocess))
    sets = [batch.inputs for batch in inputs.fitted(ranges)]
    sides = {side: on_the_host(Path(path)) for side, path in graphs["remainder"].items()}
    whole, times = on_the_host(model), dict[str, list[float]]()
    expected, joined = list[Arrays](), list[Arrays]()

    def timed(name: str, step: Step, arrays: Arrays) -> Arrays:
        started = time.perf_counter()
        made = step(arrays)
        times.setdefault(name, []).append(1000 * (time.perf_counter() - started))
        return made

    with tacticopt.load(found["entry"], backend=backend) as engine:

        def on_the_engine(arrays: Arrays) -> Arrays:
            return engine({spec.name: arrays[spec.name] for spec in engine.inputs})

        steps = {
            "before": sides.get("before"),
            "engine": on_the_engine,
            "after": sides.get("after"),
        }
        for arrays in sets:
            expected.append(timed("whole model on the host", whole, arrays))
            for name, step in steps.items():
                if name == "engine":
                    # The first call at a shape compiles kernels.
                    on_the_engine(arrays)
                arrays = arrays | timed(name, step, arrays) if step else arrays
            joined.append({name: arrays[name] for name in expected[-1]})
    accuracy = Gate(given.outputs, GATES[folder.name], DEFAULT_TOLERANCE).judge(expected, joined)
    print(f"{folder.name} on {record.target}: {record.outcome.settings}")
    print(f"  engine: {record.accuracy}")
    print(f"  joined: {accuracy}, on {len(sets)} sets")
    for name, taken in times.items():
        print(f"  {name}: median {median(taken):.2f} ms")
    return accuracy.passed


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--backend", default="tensorrt-rtx", choices=("tensorrt-rtx", "cpu"))
    parser.add_argument("--only", choices=PREPROCESS)
    arguments, given = parser.parse_known_args()
    options = ["--trials", "2", *given]
    if arguments.backend != "cpu":
        require_gpu()
    passed = []
    for name in [arguments.only] if arguments.only else PREPROCESS:
        with tempfile.TemporaryDirectory() as scratch:
            folder = arguments.folder / name
            passed.append(measure(folder, arguments.backend, options, Path(scratch)))
    return int(not all(passed))
