"""A nightly rebuild after a change of weights alone, beside the builds of the first search.

Usage: python -m benchmarks rebuild NAME --store DIR [--tactic-sources LIST]
NAME is an entry that was searched with no other options but `--refit`. The store is copied,
and left as it is.
"""

import argparse
import json
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from tacticopt.store.entry import Entry
from tacticopt.store.lookup import find_entries
from tacticopt.store.store import Store


def retrain(source: Path, destination: Path) -> None:
    model, random = onnx.load(source), np.random.default_rng(0)
    for tensor in model.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT and len(tensor.dims) > 1:
            weights = numpy_helper.to_array(tensor)
            moved = weights * random.normal(1, 0.05, weights.shape).astype("f")
            tensor.CopyFrom(numpy_helper.from_array(moved, tensor.name))
    onnx.save(model, destination)


def rebuild(manifest: Path, *options: str) -> Any:
    command = [sys.executable, "-m", "tacticopt", "rebuild", str(manifest), "--json", *options]
    (result,) = json.loads(subprocess.run(command, stdout=subprocess.PIPE).stdout)["models"]
    print(
        f"{result['reason']}: {result['status']} in {result['seconds']:.1f} s. {result['detail']}"
    )
    if result["exit_status"]:
        sys.exit(result["exit_status"])
    return result


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name")
    parser.add_argument("--store", required=True)
    parser.add_argument("--tactic-sources", default="")
    arguments = parser.parse_args()
    (champion,) = find_entries(Store(arguments.store), arguments.name)
    record = champion.record
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(arguments.store, folder / "store")
        retrain(Path(record.model_path), folder / f"{arguments.name}.onnx")
        (manifest := folder / "tacticopt.toml").write_text(
            f'store = "store"\n[[models]]\npath = "{arguments.name}.onnx"\n'
            f'backend = "{record.target.backend}"\nallow_made_up_inputs = true\n'
            f'tactic_sources = "{arguments.tactic_sources}"\n'
            f"refit = {json.dumps(record.request.features.refit)}\n"
        )
        if rebuild(manifest, "--dry-run")["reason"] != "new weights":
            sys.exit("The entry was searched with other options.")
        replay, *_ = Entry.read(Path(rebuild(manifest)["entry"])).record.trials
        if replay.status != "passed":
            sys.exit(f"The {replay.origin} did not pass: {replay.failure or replay.accuracy}")
        rebuild(manifest)
    for title, fresh in (
        ("the first search's first build", record.trials[0]),
        ("its winner's", record.winner),
    ):
        print(
            f"The {replay.origin} took {replay.build_s:.2f} s, and {title} {fresh.build_s:.1f} s: "
            f"{fresh.build_s / replay.build_s:.2f}x"
        )
