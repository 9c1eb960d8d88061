"""Explicit quantization: insert symmetric Q/DQ pairs, which TensorRT fuses into 8-bit kernels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    helper,
    numpy_helper,
)

from tacticopt.core.recipe import PLAIN_QDQ, Calibration, QdqForm, Site
from tacticopt.core.tensors import Array
from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import FreshNames, constants, drop_unread, replace_nodes
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.model.nodes import attributes
from tacticopt.model.opsets import at_least
from tacticopt.model.weights import WeightPool, read_array
from tacticopt.quantization.cross_layer_equalization import Factors, equalizing_factors
from tacticopt.quantization.rounding import DTYPES, balanced, output_axis, scale_for

# The first opsets with per-channel scales, and with FP8 types and FP16 scales.
_PER_CHANNEL = 13
_NARROW_FLOATS = 19


def quantize_model(
    source: Path,
    destination: Path,
    kind: str,
    calibration: Calibration,
    left_out: Iterable[str] = (),
    form: QdqForm = PLAIN_QDQ,
) -> None:
    """Write a Q/DQ copy of `source`, which is the calibrated model or its FP16 conversion."""
    quantizer = Quantizer(source, kind, calibration, form)
    graph = quantizer.model.graph
    chosen = {site.node for site in calibration.without(descendants_of(left_out, graph))}
    groups = [quantizer.quantized(node) if node.name in chosen else [node] for node in graph.node]
    quantizer.save([node for group in groups for node in group], destination)


class Quantizer:
    """A model with its channels equalized, which gives the quantized form of each node."""

    def __init__(self, source: Path, kind: str, calibration: Calibration, form: QdqForm) -> None:
        self._folder, self._kind, self._form = source.parent, kind, form
        self._sites: dict[str, list[Site]] = defaultdict(list)
        for site in calibration.sites:
            self._sites[site.node].append(site)
        model = read_with_node_names(source)
        self._fp32 = float_tensors(model)
        is_narrow = kind == "fp8" or not self._fp32.issuperset(n for n, _ in self._inputs(model))
        if is_narrow:
            # The first version of the format with FP8.
            model.ir_version = max(model.ir_version, 9)
        self.model = at_least(model, _NARROW_FLOATS if is_narrow else _PER_CHANNEL)
        if self.model is not model:
            # Raising the opset may rename tensors.
            self._fp32 = float_tensors(self.model)
        graph = self.model.graph
        self.fresh = FreshNames(graph)
        self._stored = constants(graph)
        self._nodes: list[NodeProto] = []
        self._shared: dict[tuple[object, ...], str] = {}
        peaks = {n: np.array(site.peaks) for n, site in self._inputs(self.model) if site.peaks}
        self._factors = equalizing_factors(
            graph, peaks if kind == "int8" else {}, calibration.equalization
        )
        for node in graph.node:
            if node.name in self._factors:
                self._equalize(node, self._factors[node.name])

    def quantized(self, original: NodeProto) -> list[NodeProto]:
        """The nodes that take the place of one. Nodes must be asked for in the graph's order."""
        node, sites, self._nodes = deepcopy(original), self._sites[original.name], []
        is_half = node.input[sites[0].position] not in self._fp32
        # TensorRT-RTX converts a product's integer sum to the scales' type before it scales the
        # sum, which soon passes FP16's 65,504. So these products are FP32 ones between Casts.
        widens = is_half and self._kind == "int8" and sites[0].kind in ("product", "attention")
        dtype = np.float16 if is_half and not widens else np.float32
        for site in sites:
            node.input[site.position] = self._activation(node.input[site.position], site, dtype)
        if sites[0].kind not in ("residual", "attention"):
            self._quantize_weight(node, sites[0], dtype)
        if not widens:
            return [*self._nodes, node]
        if any(node.input[2:]):
            node.input[2] = self._add("Cast", [node.input[2]], "wide", to=TensorProto.FLOAT)
        result, node.output[0] = node.output[0], self.fresh(node.output[0], "wide")
        back = helper.make_node(
            "Cast", node.output, [result], f"{result}/cast", to=TensorProto.FLOAT16
        )
        return [*self._nodes, node, back]

    def save(self, nodes: Iterable[NodeProto], destination: Path) -> None:
        replace_nodes(self.model.graph, nodes)
        drop_unread(self.model.graph)
        WeightPool(destination.parent).save(self.model, self._folder, destination)

    def constant(self, stem: str, suffix: str, array: Array) -> str:
        name, tensors = self.fresh(stem, suffix), self.model.graph.initializer
        tensors.append(numpy_helper.from_array(np.asarray(array), name))
        self._stored[name] = tensors[-1]
        return name

    def _inputs(self, model: ModelProto) -> Iterator[tuple[str, Site]]:
        for node in model.graph.node:
            yield from ((node.input[site.position], site) for site in self._sites[node.name])

    def _equalize(self, node: NodeProto, factors: Factors) -> None:
        weight = self._read(node.input[1])
        scaled = factors.scaled_weight(node, weight.astype(np.float32))
        node.input[1] = self.constant(node.name, "weight", scaled.astype(weight.dtype))
        if factors.written is not None and any(node.input[2:]):
            bias = self._read(node.input[2]) * factors.written
            node.input[2] = self.constant(node.name, "bias", bias.astype(weight.dtype))

    def _activation(self, tensor: str, site: Site, dtype: type) -> str:
        key = tensor, site.peak, site.smoothing, dtype
        if key not in self._shared or not self._form.shares_pairs:
            if dtype is np.float32 and tensor not in self._fp32:
                tensor = self._add("Cast", [tensor], "wide", to=TensorProto.FLOAT)
            if site.smoothing:
                factors = self.constant(tensor, "smoothing", (1 / _smoothing(site)).astype(dtype))
                tensor = self._add("Mul", [tensor, factors], "smooth")
            self._shared[key] = self._pair(tensor, scale_for(site.peak, self._kind).astype(dtype))
        return self._shared[key]

    def _quantize_weight(self, node: NodeProto, site: Site, dtype: type) -> None:
        # Rows are output channels from here on.
        rows: Array = np.moveaxis(
            self._read(node.input[1]).astype(np.float32), output_axis(node), 0
        )
        means: Array = np.array(site.means, np.float32)
        if site.smoothing:
            rows, means = rows * _smoothing(site), means / _smoothing(site)
        elif site.means and (gains := self._factors.get(node.name, Factors()).read) is not None:
            means = means * gains
        is_product = site.kind == "product"
        per_channel = self._kind == "int8"
        others = tuple(range(1, rows.ndim))
        peaks = np.abs(rows).max(axis=others, keepdims=True) if per_channel else np.abs(rows).max()
        scale: Array = scale_for(peaks, self._kind).astype(dtype)
        if site.means and self._kind == "int8":
            rows = _rounded_for(node, rows / scale, means) * scale
        transposes = is_product and self._form.transposes_weights and output_axis(node) == 1
        axis = 0 if transposes else output_axis(node)
        weight = self.constant(node.name, "weight", np.moveaxis(rows, 0, axis).astype(dtype))
        along = {"axis": axis} if per_channel else {}
        node.input[1] = self._pair(weight, scale.ravel() if per_channel else scale, **along)
        if transposes and node.op_type == "Gemm":
            kept = [each for each in node.attribute if each.name != "transB"]
            node.ClearField("attribute")
            node.attribute.extend([*kept, helper.make_attribute("transB", 1)])
        elif transposes:
            node.input[1] = self._add("Transpose", [node.input[1]], "in_out", perm=[1, 0])

    def _read(self, name: str) -> Array:
        return read_array(self._stored[name], self._folder)

    def _pair(self, tensor: str, scale: Array, **axis: int) -> str:
        zero = np.zeros(scale.shape, DTYPES[self._kind])
        operands = [self.constant(tensor, "scale", scale), self.constant(tensor, "zero", zero)]
        steps = self._add("QuantizeLinear", [tensor, *operands], "q", **axis)
        return self._add("DequantizeLinear", [steps, *operands], "dq", **axis)

    def _add(self, operator: str, inputs: Sequence[str], suffix: str, **given: Any) -> str:
        result = self.fresh(inputs[0], suffix)
        self._nodes.append(helper.make_node(operator, inputs, [result], result, **given))
        return result


def _smoothing(site: Site) -> Array:
    return np.array(site.smoothing, np.float32)


def _rounded_for(node: NodeProto, steps: Array, means: Array) -> Array:
    """Apply bias-aware rounding to a node's weight, whose rows are its output channels.

    Round-to-nearest shifts each output's mean, and the shifts add up over the layers.
    """
    outputs, width = steps.shape[:2]
    groups = attributes(node).get("group", 1)
    # Release 0.1.0 calibrated before the space-to-depth stem, which repeats each channel.
    seen = np.resize(means.astype(np.float32), (groups, width))
    seen = seen.repeat(outputs // groups, axis=0).repeat(steps[0, 0].size, axis=1)
    return balanced(steps.reshape(outputs, -1), seen).reshape(steps.shape)
