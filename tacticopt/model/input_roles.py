"""What an input stands for, as far as the graph's use of it tells. Made-up inputs follow this."""

import math
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import onnx_ir as ir
from onnx import ValueInfoProto

from tacticopt.core.records.tensors import InputRole, TensorSpec
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import (
    Passes,
    Tensor,
    downstream,
    name_of,
    readers,
    reads_values,
    stored_tensors,
)
from tacticopt.model.roles import MOVERS, Inferred, keeping_value, small_array

_SHIFTS = frozenset({"Add", "Sub"})
_ARITHMETIC = frozenset({"Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mul", "Round"})
_ORDERINGS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sub"})
LOOKUPS = ("Gather", "Scatter")
# Which input of each holds the lengths of its sequences.
_SEQUENCE_LENGTHS = {"GRU": 4, "LSTM": 4, "RNN": 4, "ReverseSequence": 1}
# What a graph divides raw values by: from 8-bit pixels about their middle, to 16-bit samples.
_FULL_SCALES = (127, 32768)
_SAMPLE_RATES = (8000, 192_000)
_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
_LINEAR = _LAYERS | {"Div", "Mul"}
# A quiet input stays quiet through these, and a peak stays a peak.
_PROPORTIONAL = MOVERS.union(
    ("AveragePool", "GlobalAveragePool", "LeakyRelu", "MaxPool", "Neg", "PRelu"),
    ("ReduceMean", "Relu", "Resize"),
)
_MONOTONE = _PROPORTIONAL | _LINEAR | _SHIFTS | {"BatchNormalization"}
_MOST_LAYERS_TO_A_PEAK = 3
# A smaller term is an epsilon, and no bias.
_LEAST_BIAS = 1e-2
# Any float may be a factor, so only these are taken for masks.
_MASK_NAME = re.compile(r"(?i)mask|padding")


class _Use(NamedTuple):
    node: ir.Node
    position: int
    # The product of the constant factors on the way there, or None if a variable was among them.
    scale: float | None


class InputRoles:
    def __init__(self, model: ir.Model, inferred: Inferred) -> None:
        """`inferred` is called only for a length."""
        self._inferred = inferred
        self._graph = model.graph
        self._constants = stored_tensors(model)
        self._inputs = {name_of(value): value for value in model.graph.inputs}

    def of(self, spec: TensorSpec) -> InputRole | None:
        # A malformed node is for the back end to refuse, by tensor.
        with suppress(IndexError):
            uses = list(self._uses(self._inputs[spec.name]))
            is_index = any(node.op_type.startswith(LOOKUPS) and at == 1 for node, at, _ in uses)
            if spec.is_one_per_sample and (role := self._of_number(spec, uses)):
                # What is looked up as well may be the last frame's place, and not their number.
                if is_index and role.kind == "length" and role.value:
                    return replace(role, value=0.9 * role.value)
                return role
            is_place = is_index and "int" in spec.dtype
            return InputRole("index") if is_place else self._of_tensor(spec, uses)
        return None

    def _of_number(self, spec: TensorSpec, uses: list[_Use]) -> InputRole | None:
        for node, position, scale in uses:
            if _SEQUENCE_LENGTHS.get(node.op_type) == position:
                axis = attributes(node).get("layout", attributes(node).get("time_axis", 0))
                return self._length(spec, node.inputs[0], axis, scale)
            if node.op_type in _ORDERINGS:
                other, step = self._unscaled(node.inputs[1 - position])
                # A stored vector that is subtracted is more likely a mean.
                if (places := self._places(other)) and (node.op_type, type(places)) != ("Sub", int):
                    return self._length_by_places(spec, places, scale and scale / step)
            if node.op_type == "Equal" and scale == 1:
                rate = self._scalar(node.inputs[1 - position]) or 0
                if _SAMPLE_RATES[0] <= rate <= _SAMPLE_RATES[1]:
                    return InputRole("rate", rate)
        return None

    def _of_tensor(self, spec: TensorSpec, uses: list[_Use]) -> InputRole | None:
        tensor = self._inputs[spec.name]
        is_mask = spec.dtype == "bool" or _MASK_NAME.search(spec.name)
        if is_mask and (keeps := keeping_value(tensor, self._fill)) is not None:
            return InputRole("mask", keeps)
        if full_scale := self._full_scale(tensor):
            return InputRole("raw", full_scale)
        direct = self._direct_reads(tensor)
        if ("GridSample", 1) in direct:
            return InputRole("grid")
        if waves := [use for use in uses if use.node.op_type in ("Cos", "Sin")]:
            return InputRole("angle", waves[0].scale)
        if ("Div", 1) in direct:
            return InputRole("divisor")
        if direct & {("Log", 0), ("Sqrt", 0)}:
            return InputRole("positive")
        is_pair = spec.dims[-1:] == (2,) and len(spec.dims) <= 2
        bounds = {("Clip", 2), ("Min", 0), ("Min", 1)}
        if is_pair and any(
            ((use.node.op_type, use.position) in bounds or self._scales_boxes(spec, use))
            for use in uses
        ):
            return InputRole("size")
        if "float" in spec.dtype and self._is_searched_for_peaks(tensor):
            return InputRole("peaked")
        return InputRole("biased") if "float" in spec.dtype and self._is_biased(tensor) else None

    def _scales_boxes(self, spec: TensorSpec, use: _Use) -> bool:
        """A float may be any factor, unless it multiplies shares of the picture."""
        if use.node.op_type != "Mul" or "int" in spec.dtype:
            return use.node.op_type == "Mul"
        return use.node.inputs[1 - use.position] in self._shares

    @cached_property
    def _shares(self) -> set[Tensor]:
        """The results of Sigmoids, however they are combined and picked from."""
        steps = MOVERS | _SHIFTS | _ARITHMETIC | {"GatherElements", "GatherND"}
        made = (node.outputs[0] for node in self._graph.all_nodes() if node.op_type == "Sigmoid")
        return downstream(made, lambda node, _: node.op_type in steps)

    def _uses(self, start: Tensor) -> Iterator[_Use]:
        """Every read of the input, and of what arithmetic makes of it, the nearest first."""
        scales: dict[Tensor, float | None] = {start: 1.0}
        frontier = [start]
        for tensor in frontier:
            for node, position in readers([tensor]):
                yield _Use(node, position, scale := scales[tensor])
                if node.op_type in _ARITHMETIC or self._shifts_or_moves(node, position):
                    fresh = [output for output in node.outputs if output not in scales]
                    factor = self._factor(node, position)
                    scales |= dict.fromkeys(fresh, scale and factor and scale * factor)
                    frontier += fresh

    def _shifts_or_moves(self, node: ir.Node, position: int) -> bool:
        if node.op_type in _SHIFTS:
            return self._unmoved(node.inputs[1 - position]) in self._constants
        return node.op_type in MOVERS and position == 0

    def _final_reads(self, tensor: Tensor, passes: Passes) -> list[tuple[ir.Node, int]]:
        """Where the input's values end up, beyond the reads that pass."""
        reads = readers(downstream([tensor], passes))
        return [read for read in reads if reads_values(*read) and not passes(*read)]

    def _direct_reads(self, tensor: Tensor) -> set[tuple[str, int]]:
        def keeps_sign(node: ir.Node, at: int) -> bool:
            is_floor = node.op_type == "Add" and 0 < (self._scalar(node.inputs[1 - at]) or 0) <= 1
            return at == 0 and (is_floor or node.op_type in MOVERS | {"Clip"})

        return {(node.op_type, at) for node, at in self._final_reads(tensor, keeps_sign)}

    def _is_searched_for_peaks(self, tensor: Tensor) -> bool:
        def passes(node: ir.Node, _: int) -> bool:
            is_square = len(set(node.inputs)) < len(node.inputs)
            return node.op_type in _MONOTONE and not is_square

        kinds = [node.op_type for node, _ in readers(downstream([tensor], passes))]
        is_near = sum(each in _LAYERS for each in kinds) <= _MOST_LAYERS_TO_A_PEAK
        return is_near and not {"ArgMax", "ArgMin", "TopK"}.isdisjoint(kinds)

    def _is_biased(self, tensor: Tensor) -> bool:
        def adds_bias(node: ir.Node, at: int) -> bool:
            if node.op_type in _SHIFTS | _LINEAR:
                terms = node.inputs[2:] if node.op_type in _LINEAR else [node.inputs[1 - at]]
                stored = [self._constants.get(self._unmoved(term)) for term in terms]
                # A large one has been emptied.
                arrays = [small_array(tensor) for tensor in stored if tensor is not None]
                return any(each is None or abs(each).max() >= _LEAST_BIAS for each in arrays)
            if node.op_type == "Concat":
                # A cache, which stands beside what the graph computes.
                sources = set(map(self._unmoved, node.inputs)) - self._constants.keys()
                return any(map(_maker, sources))
            return node.op_type == "BatchNormalization"

        def passes(node: ir.Node, at: int) -> bool:
            if node.op_type in _LINEAR:
                is_weighted = not self._constants.keys().isdisjoint(map(self._unmoved, node.inputs))
                return is_weighted and not adds_bias(node, at)
            return node.op_type in _PROPORTIONAL and at == 0

        reads = self._final_reads(tensor, passes)
        return bool(reads) and all(adds_bias(*read) for read in reads)

    def _factor(self, node: ir.Node, position: int) -> float | None:
        if node.op_type not in ("Div", "Mul"):
            return 1.0
        other = self._scalar(node.inputs[1 - position])
        if node.op_type == "Mul" or not other:
            return other
        return None if position else 1 / other

    def _full_scale(self, tensor: Tensor) -> float | None:
        """What the graph divides the input by before any other use, as 255 for pixels."""
        factors = {self._factor(*read) for read in self._final_reads(tensor, self._shifts_or_moves)}
        divisor = round(1 / factor) if len(factors) == 1 and (factor := factors.pop()) else 0
        return divisor if _FULL_SCALES[0] <= divisor <= _FULL_SCALES[1] else None

    def _unscaled(self, tensor: Tensor) -> tuple[Tensor, float]:
        """The tensor that this one is made of by moves and constants, and their factor."""
        step = 1.0
        while maker := _maker(tensor := self._unmoved(tensor)):
            is_affine = maker.op_type in ("Div", "Mul") or self._shifts_or_moves(maker, 0)
            if not (is_affine and (factor := self._factor(maker, 0))):
                break
            tensor, step = maker.inputs[0], step * factor
        return tensor, step

    def _places(self, tensor: Tensor) -> ir.Node | int | None:
        """If a tensor counts 0, 1, 2 and so on: the node that does, or how far a constant does."""
        if maker := _maker(tensor, "CumSum", "NonZero"):
            return maker if _maker(self._unmoved(maker.inputs[0]), "ConstantOfShape") else None
        if (stored := self._constants.get(tensor)) is None:
            return _maker(tensor, "Range")
        count = max(stored.shape.numpy(), default=1)
        array = small_array(stored)
        if array is None:
            # A large constant has been emptied, so its shape must do.
            return count if count == stored.size > 1 else None
        is_counting = array.ravel().tolist() in (list(range(count)), list(range(1, count + 1)))
        return count if is_counting and count > 1 else None

    def _length_by_places(
        self, spec: TensorSpec, places: ir.Node | int, scale: float | None
    ) -> InputRole:
        if isinstance(places, int):
            return self._fixed_length(spec, places, scale)
        if places.op_type != "Range":
            return self._unsized_length(spec, places.inputs[0], scale)
        if count := self._scalar(limit := self._unmoved(places.inputs[1], through_lookups=False)):
            return self._fixed_length(spec, count, scale)
        lookup = _maker(limit, "Gather")
        if lookup and (axis := self._scalar(lookup.inputs[1])) is not None:
            shape = _maker(lookup.inputs[0], "Shape")
            if shape and not shape.attributes:
                return self._length(spec, shape.inputs[0], int(axis), scale)
        return self._unsized_length(spec, limit, scale)

    def _length(
        self, spec: TensorSpec, tensor: Tensor, axis: int, scale: float | None
    ) -> InputRole:
        """The role of a length along an axis of this tensor."""
        declared = self._inferred().get(name_of(tensor), ValueInfoProto())
        dims = declared.type.tensor_type.shape.dim
        if -len(dims) <= axis < len(dims):
            if dims[axis].dim_value > 0:
                return self._fixed_length(spec, dims[axis].dim_value, scale)
            for name, value in self._inputs.items():
                for at, dim in enumerate(value.shape or ()):
                    is_alike = isinstance(dim, ir.SymbolicDim) and dim.value == dims[axis].dim_param
                    if scale and (is_alike or (value is tensor and at == axis % len(dims))):
                        return InputRole("length", 1 / scale, name, at)
        return self._unsized_length(spec, tensor, scale)

    def _fixed_length(self, spec: TensorSpec, count: float, scale: float | None) -> InputRole:
        if scale and scale > 0:
            return InputRole("length", count / scale)
        return self._unsized_length(spec, None, scale)

    def _unsized_length(self, spec: TensorSpec, tensor: Tensor, scale: float | None) -> InputRole:
        """A length of the nearest input behind this tensor, along an axis that is not known."""
        if scale is None and "float" in spec.dtype:
            # A share of the frames, which the graph multiplies by their number.
            return InputRole("length", 1.0)
        behind = [tensor]
        seen = set(behind)
        for each in behind:
            if (name := name_of(each)) in self._inputs and name != spec.name:
                return InputRole("length", source=name)
            maker = _maker(each)
            fresh = [read for read in (maker.inputs if maker else ()) if read not in seen]
            seen.update(fresh)
            behind += fresh
        return InputRole("length")

    def _unmoved(self, tensor: Tensor, through_lookups: bool = True) -> Tensor:
        movers = MOVERS if through_lookups else MOVERS - {"Gather", "Slice"}
        while maker := _maker(tensor, *movers):
            tensor = maker.inputs[0]
        return tensor

    @cached_property
    def _data(self) -> set[Tensor]:
        return downstream(self._graph.inputs)

    def _fill(self, tensor: Tensor) -> float | None:
        if tensor in self._data:
            return None
        stored = self._constants.get(tensor := self._unmoved(tensor))
        if maker := _maker(tensor, "ConstantOfShape"):
            if not maker.attributes:
                return 0
            stored = attributes(maker).get("value")
        array = small_array(stored, may_be_infinite=True)
        return math.nan if array is None or array.min() != array.max() else float(array.max())

    def _scalar(self, tensor: Tensor) -> float | None:
        """The one value that a constant holds throughout."""
        array = small_array(self._constants.get(self._unmoved(tensor, through_lookups=False)))
        return None if array is None or array.min() != array.max() else float(array.max())


def _maker(tensor: Tensor, *operators: str) -> ir.Node | None:
    node = tensor.producer() if tensor else None
    return node if node and (not operators or node.op_type in operators) else None
