"""Comparing an export with its module at other sizes than the traced one.

A trace keeps one side of a branch such as `if length % 4` or `if length == 1`, and PyTorch's ranges
do not show that. The gate cannot see it either, since its reference is the export.
"""

import copy
import math
import sys
from collections.abc import Mapping
from contextlib import redirect_stdout, suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import torch

from tacticopt.core.arrays import as_array
from tacticopt.core.errors import InputError
from tacticopt.core.shape_text import shapes_value
from tacticopt.core.tensors import Array, Arrays, Shape
from tacticopt.data.resizing import Point, cut_or_repeated
from tacticopt.frontends.calls import Call, Input
from tacticopt.frontends.tracing import Flat, name_of
from tacticopt.frontends.weights import named_weights

# A wrong branch is off by more than the first. A module that is off by more than the second even
# at the traced size is random or coarse, and proves nothing.
_WRONG, _FAITHFUL = 0.05, 0.005
_ONLY_FATAL = 4


def check_sizes(module: Any, call: Call, example: Mapping[str, Any], path: Path) -> None:
    probes = _probes(call)
    if not probes or (session := _open(path)) is None:
        return

    def error_at(point: Point) -> float:
        """NaN where either side does not run. The search reports such sizes of the export."""
        arrays = {i.name: _resized(example[i.name], i, point[i.name]) for i in call.inputs}
        expected, found = _run_module(module, call, arrays), _run_export(session, arrays)
        return _error(expected, found) if expected and found else math.nan

    wrong = next((point for point in probes if error_at(point) > _WRONG), None)
    traced = {each.name: each.shape for each in call.inputs}
    if wrong and error_at(traced) < _FAITHFUL:
        raise InputError(
            f"The export of {name_of(module)} is right at {shapes_value(traced)} and wrong at "
            f"{shapes_value(wrong)}, as when forward branches on a size.",
            "Make forward independent of the size, or leave that axis as in the example.",
        )


def _probes(call: Call) -> list[Point]:
    """Each range at its three smallest sizes, or the batch's at two, the others at their least."""
    axes = [(each.name, axis) for each in call.inputs for axis in each.open_axes]
    points: list[Point] = []
    for _, own in axes:
        for size in range(own.low, own.low + (3 if own.axis else 2)):
            shapes = {each.name: list(each.shape) for each in call.inputs}
            for name, other in axes:
                is_alike = (other.low, other.high) == (own.low, own.high)
                moves = is_alike and bool(other.axis) == bool(own.axis)
                shapes[name][other.axis] = min(size, own.high) if moves else other.low
            if (point := {name: tuple(shape) for name, shape in shapes.items()}) not in points:
                points.append(point)
    return points


def _resized(example: Any, spec: Input, shape: Shape) -> Array:
    """The example, cut or repeated to fit. One that is only a shape gets noise."""
    if getattr(example, "is_meta", False) or not math.prod(example.shape):
        return np.random.default_rng(0).random(shape).astype(spec.dtype)
    array = as_array(f"The example for {spec.name!r}", example)
    return cut_or_repeated(array, shape).astype(spec.dtype)


def _run_module(module: Any, call: Call, arrays: Arrays) -> Arrays | None:
    """None where the module itself does not take these sizes, or cannot be copied."""
    device = next((tensor.device for _, tensor in named_weights(module)), "cpu")
    with suppress(Exception), torch.no_grad(), redirect_stdout(sys.stderr):
        # A forward may change buffers and caches, so only the parameters are shared.
        flat = Flat(copy.deepcopy(module, {id(p): p for p in module.parameters()}), call).eval()
        results = flat(*(torch.tensor(array, device=device) for array in arrays.values()))
        names, _ = flat.findings()
        return {n: as_array(n, result) for n, result in zip(names, results, strict=True)}
    return None


def _open(path: Path) -> Any:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = _ONLY_FATAL
    with suppress(Exception):  # ONNX Runtime's errors share no base class
        return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    return None


def _run_export(session: Any, arrays: Arrays) -> Arrays | None:
    names = [each.name for each in session.get_outputs()]
    with suppress(Exception):
        return dict(zip(names, session.run(names, arrays), strict=True))
    return None


def _error(expected: Arrays, found: Arrays) -> float:
    """The worst relative L2 of the floats. Ids may flip at a tie."""
    errors = [0.0]
    for name in (name for name in found.keys() & expected if expected[name].dtype.kind == "f"):
        if expected[name].shape != found[name].shape:
            return math.inf
        is_finite = np.isfinite(expected[name])
        before, after = (side[name][is_finite].astype(np.float64) for side in (expected, found))
        errors.append(float(np.linalg.norm(after - before) / (np.linalg.norm(before) or 1)))
    return max(errors)
