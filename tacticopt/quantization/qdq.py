"""Explicit quantization: insert symmetric Q/DQ pairs, which TensorRT fuses into 8-bit kernels."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
    version_converter,
)

from tacticopt.core.errors import BackendError
from tacticopt.core.recipe import Calibration, Site
from tacticopt.core.tensors import Array
from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import FreshNames, constants, drop_unread, replace_nodes
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.model.nodes import attributes, opset_of
from tacticopt.model.weights import WeightPool, read_array
from tacticopt.quantization.cross_layer_equalization import Factors, equalizing_factors
from tacticopt.quantization.rounding import DTYPES, balanced, output_axis, scale_for, weight_scale

# The first opsets with per-channel scales, and with FP8 types and FP16 scales.
_PER_CHANNEL = 13
_NARROW_FLOATS = 19


def quantize_model(
    source: Path,
    destination: Path,
    kind: str,
    calibration: Calibration,
    left_out: Iterable[str] = (),
) -> None:
    """Write a Q/DQ copy of `source`, which is the calibrated model or its FP16 conversion."""
    model = read_with_node_names(source)
    sites = calibration.without(descendants_of(left_out, model.graph))
    is_wide, by_node = float_tensors(model), {site.node: site for site in sites}
    inputs = [n.input[by_node[n.name].position] for n in model.graph.node if n.name in by_node]
    is_narrow = kind == "fp8" or not is_wide.issuperset(inputs)
    if (raised := _at_least(model, _NARROW_FLOATS if is_narrow else _PER_CHANNEL)) is not model:
        # Raising the opset may rename tensors.
        model, is_wide = raised, float_tensors(raised)
    writer = _Writer(model.graph, source.parent, kind)
    factors = equalizing_factors(
        model.graph, _peaks(model.graph, by_node) if kind == "int8" else {}
    )
    for node in model.graph.node:
        if node.name in factors:
            writer.equalize(node, factors[node.name])
        after = []
        if site := by_node.get(node.name):
            in_fp32 = node.input[site.position] in is_wide
            if not in_fp32 and (kind, site.kind) == ("int8", "product"):
                in_fp32, after = True, [writer.widen(node)]
            writer.quantize(node, site, factors.get(node.name, Factors()), in_fp32)
        writer.nodes += [node, *after]
    replace_nodes(model.graph, writer.nodes)
    drop_unread(model.graph)
    WeightPool(destination.parent).save(model, source.parent, destination)


class _Writer:
    def __init__(self, graph: GraphProto, folder: Path, kind: str) -> None:
        self.nodes: list[NodeProto] = []
        self._graph = graph
        self._folder = folder
        self._kind = kind
        self._stored = constants(graph)
        self._fresh = FreshNames(graph)

    def equalize(self, node: NodeProto, factors: Factors) -> None:
        weight = self._read(node.input[1])
        scaled = factors.scaled_weight(node, weight.astype(np.float32))
        node.input[1] = self._constant(node.name, "weight", scaled.astype(weight.dtype))
        if factors.written is not None and any(node.input[2:]):
            bias = self._read(node.input[2]) * factors.written
            node.input[2] = self._constant(node.name, "bias", bias.astype(weight.dtype))

    def widen(self, node: NodeProto) -> NodeProto:
        """Make an FP16 product an FP32 one, and return the Cast that must follow it.

        TensorRT-RTX converts the integer sum to the scales' type before it scales it, and a sum
        of 8-bit products soon passes FP16's 65,504.
        """
        for position, name in enumerate(node.input):
            if position == 1:
                node.input[1] = self._constant(node.name, "weight", self._read(name).astype("f"))
            elif name:
                node.input[position] = wide = self._fresh(name, "wide")
                self.nodes.append(_cast(name, wide, TensorProto.FLOAT))
        result, node.output[0] = node.output[0], self._fresh(node.output[0], "wide")
        return _cast(node.output[0], result, TensorProto.FLOAT16)

    def quantize(self, node: NodeProto, site: Site, factors: Factors, is_wide: bool) -> None:
        dtype = np.float32 if is_wide else np.float16
        scale = scale_for(site.peak, self._kind)
        node.input[site.position] = self._pair(node.input[site.position], scale.astype(dtype))
        if site.kind == "residual":
            return
        weight = self._read(node.input[1]).astype(np.float32)
        scale = weight_scale(node, weight, self._kind).astype(dtype)
        if site.means and self._kind == "int8":
            means = np.array(site.means) * (1.0 if factors.read is None else factors.read)
            rounded = _rounded_for(node, weight / scale, means) * scale
            node.input[1] = self._constant(node.name, "weight", rounded.astype(dtype))
        axis = {"axis": output_axis(node)} if scale.ndim else {}
        node.input[1] = self._pair(node.input[1], scale.ravel() if axis else scale, **axis)

    def _read(self, name: str) -> Array:
        return read_array(self._stored[name], self._folder)

    def _pair(self, tensor: str, scale: Array, **axis: int) -> str:
        """Add a Q/DQ pair. Each consumer gets its own pair, the form that TensorRT 8 fuses."""
        zero = np.zeros(scale.shape, DTYPES[self._kind])
        operands = [self._constant(tensor, "scale", scale), self._constant(tensor, "zero", zero)]
        for operator, suffix in (("QuantizeLinear", "q"), ("DequantizeLinear", "dq")):
            source, tensor = tensor, self._fresh(tensor, suffix)
            self.nodes.append(
                helper.make_node(operator, [source, *operands], [tensor], tensor, **axis)  # type: ignore[arg-type]
            )
        return tensor

    def _constant(self, stem: str, suffix: str, array: Array) -> str:
        name = self._fresh(stem, suffix)
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
        self._stored[name] = self._graph.initializer[-1]
        return name


def _cast(source: str, result: str, to: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], f"{result}/cast", to=to)


def _peaks(graph: GraphProto, sites: dict[str, Site]) -> dict[str, Array]:
    measured = (node for node in graph.node if node.name in sites and sites[node.name].peaks)
    return {n.input[sites[n.name].position]: np.array(sites[n.name].peaks) for n in measured}


def _rounded_for(node: NodeProto, steps: Array, means: Array) -> Array:
    """Apply bias-aware rounding to a node's weight.

    Round-to-nearest shifts each output's mean, and the shifts add up over the layers.
    """
    rows = np.moveaxis(steps, output_axis(node), 0)
    outputs, width = rows.shape[:2]
    groups = attributes(node).get("group", 1)
    # Release 0.1.0 calibrated before the space-to-depth stem, which repeats each channel.
    seen = np.resize(means.astype(np.float32), (groups, width))
    seen = seen.repeat(outputs // groups, axis=0).repeat(rows[0, 0].size, axis=1)
    whole = balanced(rows.reshape(outputs, -1), seen)
    return np.moveaxis(whole.reshape(rows.shape), 0, output_axis(node))


def _at_least(model: ModelProto, opset: int) -> ModelProto:
    # From version 4 on, weights need not be listed among the inputs; from 9 on, FP8 exists.
    model.ir_version = max(model.ir_version, 9 if opset >= _NARROW_FLOATS else 4)
    if opset_of(model) >= opset:
        return model
    try:
        return version_converter.convert_version(model, opset)
    except (RuntimeError, version_converter.ConvertError) as error:
        raise BackendError(
            f"The model cannot be raised to opset {opset}, which quantizing needs: {error}",
            f"Export it with opset {opset} or later.",
        ) from error
