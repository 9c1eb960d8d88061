"""Search one model as a user would, then check the promises made about the result.

Usage: python -m benchmarks search MODEL.onnx [OPTIONS OF tacticopt search ...]

Prints the closing screen, the time of a cached answer, the error of the engine as a new process
loads it with each CUDA driver and as plain TensorRT runs its export, and (classic TensorRT) a
rebuild with and without the timing cache. The model must have fixed shapes.
"""

import argparse
import json
import subprocess
import sys
import tempfile
import time
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import GPU_MODULES, BackendChoice
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.core.records.build_input import BuildInput
from tacticopt.store.entry import Entry

LOAD_AND_COMPARE = """
import sys
from pathlib import Path
import tacticopt
from tacticopt.core.arrays.saved_sets import load_sets
from tacticopt.accuracy.gate import Gate
from tacticopt.reference.outputs import compute_reference

model, store, cuda = sys.argv[1:]
with tacticopt.load(model, store, cuda=cuda) as engine:
    inputs = load_sets(engine.path.with_name("inputs.npz"))
    outputs = [engine(arrays) for arrays in inputs]
request = engine.record.request
gate = Gate(engine.outputs, engine.record.gates, request.tolerance)
accuracy = gate.judge(compute_reference(Path(model), inputs, made_up=True), outputs)
print(f"New process, --cuda {cuda}: {accuracy}")
sys.exit(not accuracy.passed)
"""
WITHOUT_TACTICOPT = """
import runpy, sys
sys.modules["tacticopt"] = None
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
"""


def run_export(entry: Entry, folder: Path) -> None:
    record, (inputs, reference) = entry.record, entry.checked_sets()
    engine, given, found = (folder / name for name in ("model.plan", "in.npz", "out.npz"))
    export = [sys.executable, "-m", "tacticopt", "export", entry.folder, "--output", engine]
    subprocess.run(export, check=True, stdout=subprocess.DEVNULL)
    np.savez(given, **inputs[0])
    bare = Path(__file__).parents[1] / "common/bare_tensorrt.py"
    words = [bare, GPU_MODULES[record.target.backend], engine, given, found]
    subprocess.run([sys.executable, "-c", WITHOUT_TACTICOPT, *words], check=True, cwd=folder)
    gate = Gate(record.model.outputs, record.gates, record.request.tolerance)
    print(f"Exported, under plain TensorRT: {gate.judge(reference[:1], [dict(np.load(found))])}")


def time_rebuilds(entry: Entry) -> None:
    record = entry.record
    choice = BackendChoice(record.target.backend)
    builder = choice.builder(choice.runtime())
    seconds = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        source = BuildInput(
            Path(record.model_path), record.model, record.request, record.plugins, folder
        )
        # Keeps the loading of TensorRT's builder out of both figures.
        prepare_and_inspect(builder, source)
        # The cached build goes first, so that whatever else warms up counts against it.
        for label, cache in (("stored", entry.cache.read_bytes()), ("empty", b"")):
            started = time.perf_counter()
            prepare_and_build(builder, source, record.outcome.settings, folder, cache)
            seconds[label] = time.perf_counter() - started
    print(
        f"Rebuild: {seconds['empty']:.1f} s on an empty timing cache, {seconds['stored']:.1f} s on "
        f"the stored one: {seconds['empty'] / seconds['stored']:.2f}x"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("model")
    arguments, options = parser.parse_known_args()
    model = arguments.model
    with tempfile.TemporaryDirectory() as scratch:
        store = options[options.index("--store") + 1] if "--store" in options else scratch
        command = [sys.executable, "-m", "tacticopt", "search", model, "--store", store, *options]
        started = time.perf_counter()
        subprocess.run(command, check=True)
        print(f"\nThe command took {time.perf_counter() - started:.1f} s")

        started = time.perf_counter()
        answer = json.loads(subprocess.check_output([*command, "--json"]))
        print(
            f"The same command again: {answer['status']} in {time.perf_counter() - started:.2f} s"
        )

        for cuda in ("bindings", "pycuda") if find_spec("pycuda") else ("bindings",):
            subprocess.run([sys.executable, "-c", LOAD_AND_COMPARE, model, store, cuda], check=True)
        entry = Entry.read(Path(answer["entry"]))
        if answer["backend"] == "tensorrt":
            time_rebuilds(entry)
        if answer["backend"] != "cpu":
            run_export(entry, Path(scratch))
