"""Models and disturbances for the timing benchmark. None of it touches the card's settings."""

import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

HEAVY_INPUT = (8, 3, 128, 128)


class Chain:
    """A model in which each node reads the one before it."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        self._shape = shape
        self._random = np.random.default_rng(0)
        self._nodes: list[onnx.NodeProto] = []
        self._weights: list[TensorProto] = []
        self._last = "x"

    def add(self, operator: str, name: str, *weights: np.ndarray, **attributes: object) -> None:
        self._weights += [numpy_helper.from_array(w.astype("f"), f"{name}.w") for w in weights]
        inputs = [self._last, *(f"{name}.w" for _ in weights)]
        self._last = f"{name}.out"
        self._nodes.append(helper.make_node(operator, inputs, [self._last], name, **attributes))

    def convolve(self, name: str, before: int, after: int, size: int) -> None:
        kernel = self._random.normal(0, np.sqrt(2 / before) / size, (after, before, size, size))
        self.add("Conv", name, kernel, pads=[size // 2] * 4)
        self.add("Relu", f"{name}.relu")

    def multiply(self, name: str, before: int, after: int, spread: float) -> None:
        self.add("MatMul", name, self._random.normal(0, spread, (before, after)))
        self.add("Relu", f"{name}.relu")

    def save(self, path: Path) -> Path:
        graph = helper.make_graph(
            self._nodes,
            path.stem,
            [helper.make_tensor_value_info("x", TensorProto.FLOAT, self._shape)],
            [helper.make_tensor_value_info(self._last, TensorProto.FLOAT, None)],
            self._weights,
        )
        model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
        onnx.save(onnx.shape_inference.infer_shapes(model), path)
        return path


def tiny_model(path: Path, layers: int) -> Path:
    """Equal layers, so that one more or fewer is a known, small difference."""
    chain = Chain((1, 16, 8, 8))
    for index in range(layers):
        chain.convolve(f"conv{index}", 16, 16, 1)
    return chain.save(path)


def flawed_model(path: Path) -> Path:
    """`heavy` has nearly all the arithmetic, and `overflowing` leaves FP16 on bright inputs."""
    chain = Chain(HEAVY_INPUT)
    chain.convolve("stem", 3, 256, 1)
    chain.convolve("heavy", 256, 256, 9)
    chain.add("GlobalAveragePool", "pool")
    chain.add("Flatten", "flatten")
    chain.multiply("overflowing", 256, 64, spread=400.0)
    chain.multiply("head", 64, 16, spread=1e-3)
    return chain.save(path)


@contextmanager
def neighbour(kind: str) -> Iterator[Callable[[], None]]:
    """Yields a function that sets the neighbour to work, and returns once it is."""
    command = [sys.executable, "-m", "benchmarks.common.neighbour", kind]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:

        def start() -> None:
            process.stdin.write(b"go\n")
            process.stdin.flush()
            if not process.stdout.readline():
                sys.exit("The neighbour did not start.")

        yield start


@contextmanager
def busy_threads() -> Iterator[None]:
    """Two for every core, as encoders with default settings would start."""
    with ExitStack() as running:
        for _ in range(2 * os.cpu_count()):
            process = subprocess.Popen([sys.executable, "-S", "-c", "while True: pass"])
            running.callback(process.wait)
            running.callback(process.kill)
        yield
