"""Explicit quantization: insert symmetric Q/DQ pairs, which TensorRT fuses into 8-bit kernels."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from onnx import ModelProto

from tacticopt.core.records.recipe import PLAIN_QDQ, Calibration, QdqForm, Site
from tacticopt.core.records.tensors import Array
from tacticopt.model.compatibility import at_least
from tacticopt.model.element_types import float_tensors
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import (
    add_before,
    add_initializer,
    as_written,
    drop_unread_constants,
    fresh_name,
    save_ir,
    stored_tensors,
)
from tacticopt.model.node_names import descendants_of, read_with_node_names
from tacticopt.quantization.cross_layer_equalization import Factors, equalizing_factors
from tacticopt.quantization.scales import DTYPES, balanced, output_axis, scale_for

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
    chosen = {site.node for site in calibration.without(quantizer.descendants_of(left_out))}
    for node in [node for node in quantizer.model.graph if node.name in chosen]:
        quantizer.quantize(node)
    quantizer.save(destination)


class Quantizer:
    """A model with its channels equalized, whose nodes can be quantized one by one."""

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
        self._proto = raised = at_least(model, _NARROW_FLOATS if is_narrow else _PER_CHANNEL)
        if raised is not model:
            # Raising the opset may rename tensors.
            self._fp32 = float_tensors(raised)
        peaks = {n: np.array(site.peaks) for n, site in self._inputs(raised) if site.peaks}
        self.model = as_written(raised, self._folder)
        self._factors = equalizing_factors(
            self.model, peaks if kind == "int8" else {}, calibration.equalization
        )
        self._stored = stored_tensors(self.model)
        self._shared: dict[tuple[object, ...], ir.Value] = {}
        for node in self.model.graph:
            if factors := self._factors.get(node.name or ""):
                self._equalize(node, factors)

    def descendants_of(self, names: Iterable[str]) -> set[str]:
        return descendants_of(names, self._proto.graph)

    def quantize(self, node: ir.Node) -> None:
        """Put pairs in front of the node. Nodes must come in the graph's order."""
        sites = self._sites[node.name or ""]
        is_half = _input(node, sites[0].position).name not in self._fp32
        # TensorRT-RTX converts a product's integer sum to the scales' type before it scales the
        # sum, which soon passes FP16's 65,504. So these products are FP32 ones between Casts.
        widens = is_half and self._kind == "int8" and sites[0].kind in ("product", "attention")
        dtype = np.float16 if is_half and not widens else np.float32
        for site in sites:
            node.replace_input_with(site.position, self._activation(node, site, dtype))
        if sites[0].kind not in ("residual", "attention"):
            self._quantize_weight(node, sites[0], dtype)
        if widens:
            self._widen(node)

    def save(self, destination: Path) -> None:
        drop_unread_constants(self.model)
        save_ir(self.model, self._folder, destination)

    def fresh(self, stem: str | None, suffix: str) -> str:
        return fresh_name(self.model.graph, stem, suffix)

    def constant(self, stem: str | None, suffix: str, array: Array) -> ir.Value:
        return add_initializer(self.model.graph, self.fresh(stem, suffix), array)

    def _inputs(self, model: ModelProto) -> Iterator[tuple[str, Site]]:
        for node in model.graph.node:
            yield from ((node.input[site.position], site) for site in self._sites[node.name])

    def _equalize(self, node: ir.Node, factors: Factors) -> None:
        weight = self._read(node, 1)
        scaled = factors.scaled_weight(node, weight.astype(np.float32))
        node.replace_input_with(1, self.constant(node.name, "weight", scaled.astype(weight.dtype)))
        if factors.written is not None and any(node.inputs[2:]):
            bias = self._read(node, 2) * factors.written
            node.replace_input_with(2, self.constant(node.name, "bias", bias.astype(weight.dtype)))

    def _widen(self, node: ir.Node) -> None:
        if any(node.inputs[2:]):
            bias = self._add(node, "Cast", [_input(node, 2)], "wide", to=int(ir.DataType.FLOAT))
            node.replace_input_with(2, bias)
        wide = node.outputs[0]
        result = ir.Value(name=wide.name, type=wide.type, shape=wide.shape)
        wide.replace_all_uses_with(result, replace_graph_outputs=True)
        wide.name, wide.type, wide.shape = self.fresh(wide.name, "wide"), None, None
        to = {"to": int(ir.DataType.FLOAT16)}
        node.append(ir.node("Cast", [wide], to, outputs=[result], name=f"{result.name}/cast"))

    def _activation(self, node: ir.Node, site: Site, dtype: type) -> ir.Value:
        tensor = _input(node, site.position)
        key = tensor, site.peak, site.smoothing, dtype
        if key not in self._shared or not self._form.shares_pairs:
            if dtype is np.float32 and tensor.name not in self._fp32:
                tensor = self._add(node, "Cast", [tensor], "wide", to=int(ir.DataType.FLOAT))
            if site.smoothing:
                inverses: Array = (1 / _smoothing(site)).astype(dtype)
                factors = self.constant(tensor.name, "smoothing", inverses)
                tensor = self._add(node, "Mul", [tensor, factors], "smooth")
            scale: Array = scale_for(site.peak, self._kind).astype(dtype)
            self._shared[key] = self._pair(node, tensor, scale)
        return self._shared[key]

    def _quantize_weight(self, node: ir.Node, site: Site, dtype: type) -> None:
        # Rows are output channels from here on.
        rows: Array = np.moveaxis(self._read(node, 1).astype(np.float32), output_axis(node), 0)
        means: Array = np.array(site.means, np.float32)
        if site.smoothing:
            rows, means = rows * _smoothing(site), means / _smoothing(site)
        elif site.means and (gains := self._factors.get(site.node, Factors()).read) is not None:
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
        weight = self._pair(node, weight, scale.ravel() if per_channel else scale, **along)
        if transposes and node.op_type == "Gemm":
            node.attributes["transB"] = ir.AttrInt64("transB", 1)
        elif transposes:
            weight = self._add(node, "Transpose", [weight], "in_out", perm=[1, 0])
        node.replace_input_with(1, weight)

    def _read(self, node: ir.Node, position: int) -> Array:
        value = _input(node, position)
        tensor = self._stored[value] if value.const_value is None else value.const_value
        return tensor.numpy()

    def _pair(self, reader: ir.Node, tensor: ir.Value, scale: Array, **axis: int) -> ir.Value:
        arrays = {"scale": scale, "zero": np.zeros(scale.shape, DTYPES[self._kind])}
        operands = [self.constant(tensor.name, role, each) for role, each in arrays.items()]
        steps = self._add(reader, "QuantizeLinear", [tensor, *operands], "q", **axis)
        return self._add(reader, "DequantizeLinear", [steps, *operands], "dq", **axis)

    def _add(
        self, reader: ir.Node, operator: str, inputs: Sequence[ir.Value], suffix: str, **given: Any
    ) -> ir.Value:
        return add_before(reader, operator, inputs, self.fresh(inputs[0].name, suffix), **given)


def _input(node: ir.Node, position: int) -> ir.Value:
    value = node.inputs[position]
    assert value is not None
    return value


def _smoothing(site: Site) -> Array:
    return np.array(site.smoothing, np.float32)


def _rounded_for(node: ir.Node, steps: Array, means: Array) -> Array:
    """Apply bias-aware rounding to a node's weight, whose rows are its output channels.

    Round-to-nearest shifts each output's mean, and the shifts add up over the layers.
    """
    outputs, width = steps.shape[:2]
    groups = attributes(node).get("group", 1)
    # A stored calibration may be from before the space-to-depth stem, which repeats each channel.
    seen = np.resize(means.astype(np.float32), (groups, width))
    seen = seen.repeat(outputs // groups, axis=0).repeat(steps[0, 0].size, axis=1)
    return balanced(steps.reshape(outputs, -1), seen).reshape(steps.shape)
