"""Peak memory of each process in a search on 5,000 pictures, and on 50,000. Needs Linux.

Usage: python -m benchmarks pictures [--batch N] [OPTIONS OF tacticopt search]

The model is a pooling and a matrix product, so the figures are those of the data's way alone.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper
from PIL import Image

from benchmarks.common.commands import TACTICOPT, watched

_SIDE = 224
_CLASSES = 1000


def write_model(path: Path, batch: int) -> None:
    weight = np.random.default_rng(0).standard_normal((3, _CLASSES), np.float32)
    nodes = [
        helper.make_node("ReduceMean", ["x"], ["colour"], axes=[2, 3], keepdims=0),
        helper.make_node("MatMul", ["colour", "weight"], ["logits"]),
    ]
    inputs = [helper.make_tensor_value_info("x", TensorProto.FLOAT, [batch, 3, _SIDE, _SIDE])]
    outputs = [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [batch, _CLASSES])]
    graph = helper.make_graph(
        nodes, "colours", inputs, outputs, [numpy_helper.from_array(weight, "weight")]
    )
    onnx.save(
        helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8), path
    )


def write_pictures(folder: Path, count: int) -> None:
    random = np.random.default_rng(0)
    for number in range(count):
        (place := folder / f"class-{number % _CLASSES:03}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(0, 256, (8, 8, 3), np.uint8)).save(place / f"{number}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--batch", type=int, default=32)
    arguments, options = parser.parse_known_args()
    for count in (5_000, 50_000):
        with tempfile.TemporaryDirectory() as name:
            model, pictures, store = (Path(name, each) for each in ("model.onnx", "val", "store"))
            write_model(model, arguments.batch)
            write_pictures(pictures, count)
            command = [*TACTICOPT, "search", model, "--inputs", pictures, "--store", store]
            command += ["--preprocess", "imagenet", "--gate", "top1", "--trials", 1, *options]
            seconds, peaks = watched(command)
            sizes = ", ".join(f"{kind} {size / 1e6:.0f} MB" for kind, size in peaks.items())
            print(
                f"{count} pictures: {seconds:.0f} s; {sizes}; cached in {watched(command)[0]:.1f} s"
            )
