"""Raising a model's opset, as quantizing needs."""

from pathlib import Path

from onnx import ModelProto, version_converter

from tacticopt.core.errors import BackendError
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import WeightPool

# The first opset in which Clip's bounds and Pad's value are inputs.
_BOUNDS_AS_INPUTS = 11


def at_least(model: ModelProto, opset: int) -> ModelProto:
    # From version 4 on, weights need not be listed among the inputs.
    model.ir_version = max(model.ir_version, 4)
    if opset_of(model) >= opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BackendError(
            f"The model cannot be raised to opset {opset}, which quantizing needs: {error}",
            f"Export it with opset {opset} or later.",
        ) from error


def with_bounds_as_inputs(source: Path, destination: Path) -> bool:
    """ONNX's converter makes these inputs FP32, so it must run before the nodes are lowered."""
    model = read_with_node_names(source)
    if opset_of(model) >= _BOUNDS_AS_INPUTS:
        return False
    raised = at_least(model, _BOUNDS_AS_INPUTS)
    WeightPool(destination.parent).save(raised, source.parent, destination)
    return True
