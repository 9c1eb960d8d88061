"""What an input stands for, as far as the graph's use of it tells. Made-up inputs follow this."""

import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from onnx import GraphProto, NodeProto, ValueInfoProto

from tacticopt.core.records.tensors import InputRole, TensorSpec
from tacticopt.model.graph import Flow, all_graphs, all_nodes, carries_values, constants
from tacticopt.model.roles import MOVERS, keeping_value, small_array

_SHIFTS = frozenset({"Add", "Sub"})
_ARITHMETIC = frozenset({"Ceil", "Clip", "Concat", "Div", "Floor", "Max", "Min", "Mul", "Round"})
_ORDERINGS = frozenset({"Greater", "GreaterOrEqual", "Less", "LessOrEqual", "Sub"})
_LOOKUPS = ("Gather", "Scatter")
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

_Passes = Callable[[NodeProto, int], bool]


class _Use(NamedTuple):
    node: NodeProto
    position: int
    # The product of the constant factors on the way there, or None if a variable was among them.
    scale: float | None


class InputRoles:
    def __init__(
        self, graph: GraphProto, inferred: Callable[[], Mapping[str, ValueInfoProto]]
    ) -> None:
        """`inferred` runs shape inference, and is called only for a length."""
        self._inferred = inferred
        self._flow = Flow(graph)
        self._constants = {n: t for inner in all_graphs(graph) for n, t in constants(inner).items()}
        self._makers = {name: node for node in all_nodes(graph) for name in node.output}
        self._inputs = {v.name: v for v in graph.input if v.name not in self._constants}

    def of(self, spec: TensorSpec) -> InputRole | None:
        # A malformed node is for the back end to refuse, by name.
        with suppress(IndexError):
            uses = list(self._uses(spec.name))
            is_index = any(node.op_type.startswith(_LOOKUPS) and at == 1 for node, at, _ in uses)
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
                axis = next((a.i for a in node.attribute if a.name in ("layout", "time_axis")), 0)
                return self._length(spec, node.input[0], axis, scale)
            if node.op_type in _ORDERINGS:
                other, step = self._unscaled(node.input[1 - position])
                # A stored vector that is subtracted is more likely a mean.
                if (places := self._places(other)) and (node.op_type, type(places)) != ("Sub", int):
                    return self._length_by_places(spec, places, scale and scale / step)
            if node.op_type == "Equal" and scale == 1:
                rate = self._scalar(node.input[1 - position]) or 0
                if _SAMPLE_RATES[0] <= rate <= _SAMPLE_RATES[1]:
                    return InputRole("rate", rate)
        return None

    def _of_tensor(self, spec: TensorSpec, uses: list[_Use]) -> InputRole | None:
        is_mask = spec.dtype == "bool" or _MASK_NAME.search(spec.name)
        if is_mask and (keeps := keeping_value(spec.name, self._flow, self._fill)) is not None:
            return InputRole("mask", keeps)
        if full_scale := self._full_scale(spec.name):
            return InputRole("raw", full_scale)
        direct = self._direct_reads(spec.name)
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
        if "float" in spec.dtype and self._is_searched_for_peaks(spec.name):
            return InputRole("peaked")
        return InputRole("biased") if "float" in spec.dtype and self._is_biased(spec.name) else None

    def _scales_boxes(self, spec: TensorSpec, use: _Use) -> bool:
        """A float may be any factor, unless it multiplies shares of the picture."""
        if use.node.op_type != "Mul" or "int" in spec.dtype:
            return use.node.op_type == "Mul"
        return use.node.input[1 - use.position] in self._shares

    @cached_property
    def _shares(self) -> set[str]:
        """The results of Sigmoids, however they are combined and picked from."""
        steps = MOVERS | _SHIFTS | _ARITHMETIC | {"GatherElements", "GatherND"}
        made = (name for name, node in self._makers.items() if node.op_type == "Sigmoid")
        return self._flow.reach(made, lambda node, _: node.op_type in steps)

    def _uses(self, name: str) -> Iterator[_Use]:
        """Every read of the input, and of what arithmetic makes of it, the nearest first."""
        scales: dict[str, float | None] = {name: 1.0}
        frontier = [name]
        for tensor in frontier:
            for node, position in self._flow.readers([tensor]):
                yield _Use(node, position, scale := scales[tensor])
                if node.op_type in _ARITHMETIC or self._shifts_or_moves(node, position):
                    fresh = [output for output in node.output if output not in scales]
                    factor = self._factor(node, position)
                    scales |= dict.fromkeys(fresh, scale and factor and scale * factor)
                    frontier += fresh

    def _shifts_or_moves(self, node: NodeProto, position: int) -> bool:
        if node.op_type in _SHIFTS:
            return self._unmoved(node.input[1 - position]) in self._constants
        return node.op_type in MOVERS and position == 0

    def _final_reads(self, name: str, passes: _Passes) -> list[tuple[NodeProto, int]]:
        """Where the input's values end up, beyond the reads that pass."""
        reads = self._flow.readers(self._flow.reach([name], passes))
        return [read for read in reads if carries_values(*read) and not passes(*read)]

    def _direct_reads(self, name: str) -> set[tuple[str, int]]:
        def keeps_sign(node: NodeProto, at: int) -> bool:
            is_floor = node.op_type == "Add" and 0 < (self._scalar(node.input[1 - at]) or 0) <= 1
            return at == 0 and (is_floor or node.op_type in MOVERS | {"Clip"})

        return {(node.op_type, at) for node, at in self._final_reads(name, keeps_sign)}

    def _is_searched_for_peaks(self, name: str) -> bool:
        def passes(node: NodeProto, _: int) -> bool:
            is_square = len(set(node.input)) < len(node.input)
            return node.op_type in _MONOTONE and not is_square

        readers = [node.op_type for node, _ in self._flow.readers(self._flow.reach([name], passes))]
        is_near = sum(each in _LAYERS for each in readers) <= _MOST_LAYERS_TO_A_PEAK
        return is_near and not {"ArgMax", "ArgMin", "TopK"}.isdisjoint(readers)

    def _is_biased(self, name: str) -> bool:
        def adds_bias(node: NodeProto, at: int) -> bool:
            if node.op_type in _SHIFTS | _LINEAR:
                terms = node.input[2:] if node.op_type in _LINEAR else [node.input[1 - at]]
                stored = [self._constants.get(self._unmoved(term)) for term in terms]
                # A large one has been emptied.
                arrays = [small_array(tensor) for tensor in stored if tensor is not None]
                return any(each is None or abs(each).max() >= _LEAST_BIAS for each in arrays)
            if node.op_type == "Concat":
                # A cache, which stands beside what the graph computes.
                sources = set(map(self._unmoved, node.input)) - self._constants.keys()
                return not sources.isdisjoint(self._makers)
            return node.op_type == "BatchNormalization"

        def passes(node: NodeProto, at: int) -> bool:
            if node.op_type in _LINEAR:
                is_weighted = not self._constants.keys().isdisjoint(map(self._unmoved, node.input))
                return is_weighted and not adds_bias(node, at)
            return node.op_type in _PROPORTIONAL and at == 0

        reads = self._final_reads(name, passes)
        return bool(reads) and all(adds_bias(*read) for read in reads)

    def _factor(self, node: NodeProto, position: int) -> float | None:
        if node.op_type not in ("Div", "Mul"):
            return 1.0
        other = self._scalar(node.input[1 - position])
        if node.op_type == "Mul" or not other:
            return other
        return None if position else 1 / other

    def _full_scale(self, name: str) -> float | None:
        """What the graph divides the input by before any other use, as 255 for pixels."""
        factors = {self._factor(*read) for read in self._final_reads(name, self._shifts_or_moves)}
        divisor = round(1 / factor) if len(factors) == 1 and (factor := factors.pop()) else 0
        return divisor if _FULL_SCALES[0] <= divisor <= _FULL_SCALES[1] else None

    def _unscaled(self, name: str) -> tuple[str, float]:
        """The tensor that this one is made of by moves and constants, and their factor."""
        step = 1.0
        while maker := self._makers.get(name := self._unmoved(name)):
            is_affine = maker.op_type in ("Div", "Mul") or self._shifts_or_moves(maker, 0)
            if not (is_affine and (factor := self._factor(maker, 0))):
                break
            name, step = maker.input[0], step * factor
        return name, step

    def _places(self, name: str) -> NodeProto | int | None:
        """If a tensor counts 0, 1, 2 and so on: the node that does, or how far a constant does."""
        maker = self._makers.get(name, NodeProto())
        if maker.op_type in ("CumSum", "NonZero"):
            ones = self._makers.get(self._unmoved(maker.input[0]), NodeProto())
            return maker if ones.op_type == "ConstantOfShape" else None
        if maker.op_type == "Range":
            return maker
        if (tensor := self._constants.get(name)) is None:
            return None
        count = max(tensor.dims, default=1)
        array = small_array(tensor)
        if array is None:
            # A large constant has been emptied, so its shape must do.
            return count if count == math.prod(tensor.dims) > 1 else None
        is_counting = array.ravel().tolist() in (list(range(count)), list(range(1, count + 1)))
        return count if is_counting and count > 1 else None

    def _length_by_places(
        self, spec: TensorSpec, places: NodeProto | int, scale: float | None
    ) -> InputRole:
        if isinstance(places, int):
            return self._fixed_length(spec, places, scale)
        if places.op_type != "Range":
            return self._unsized_length(spec, places.input[0], scale)
        if count := self._scalar(limit := self._unmoved(places.input[1], through_lookups=False)):
            return self._fixed_length(spec, count, scale)
        lookup = self._makers.get(limit)
        if (
            lookup
            and lookup.op_type == "Gather"
            and (axis := self._scalar(lookup.input[1])) is not None
        ):
            shape = self._makers.get(lookup.input[0])
            if shape and shape.op_type == "Shape" and not shape.attribute:
                return self._length(spec, shape.input[0], int(axis), scale)
        return self._unsized_length(spec, limit, scale)

    def _length(self, spec: TensorSpec, tensor: str, axis: int, scale: float | None) -> InputRole:
        """The role of a length along an axis of this tensor."""
        declared = self._inputs.get(tensor) or self._inferred().get(tensor, ValueInfoProto())
        dims = declared.type.tensor_type.shape.dim
        if -len(dims) <= axis < len(dims):
            if dims[axis].dim_value > 0:
                return self._fixed_length(spec, dims[axis].dim_value, scale)
            for name, value in self._inputs.items():
                for at, dim in enumerate(value.type.tensor_type.shape.dim):
                    is_alike = dim.dim_param and dim.dim_param == dims[axis].dim_param
                    if scale and (is_alike or (name, at) == (tensor, axis % len(dims))):
                        return InputRole("length", 1 / scale, name, at)
        return self._unsized_length(spec, tensor, scale)

    def _fixed_length(self, spec: TensorSpec, count: float, scale: float | None) -> InputRole:
        if scale and scale > 0:
            return InputRole("length", count / scale)
        return self._unsized_length(spec, "", scale)

    def _unsized_length(self, spec: TensorSpec, tensor: str, scale: float | None) -> InputRole:
        """A length of the nearest input behind this tensor, along an axis that is not known."""
        if scale is None and "float" in spec.dtype:
            # A share of the frames, which the graph multiplies by their number.
            return InputRole("length", 1.0)
        behind = [tensor]
        seen = set(behind)
        for name in behind:
            if name in self._inputs and name != spec.name:
                return InputRole("length", source=name)
            fresh = [n for n in self._makers.get(name, NodeProto()).input if n not in seen]
            seen.update(fresh)
            behind += fresh
        return InputRole("length")

    def _unmoved(self, name: str, through_lookups: bool = True) -> str:
        movers = MOVERS if through_lookups else MOVERS - {"Gather", "Slice"}
        while (maker := self._makers.get(name)) and maker.op_type in movers:
            name = maker.input[0]
        return name

    @cached_property
    def _data(self) -> set[str]:
        return self._flow.reach(self._inputs, carries_values)

    def _fill(self, name: str) -> float | None:
        if name in self._data:
            return None
        tensor = self._constants.get(name := self._unmoved(name))
        if (maker := self._makers.get(name)) and maker.op_type == "ConstantOfShape":
            if not maker.attribute:
                return 0
            tensor = maker.attribute[0].t
        array = small_array(tensor, may_be_infinite=True)
        return math.nan if array is None or array.min() != array.max() else float(array.max())

    def _scalar(self, name: str) -> float | None:
        """The one value that a constant holds throughout."""
        array = small_array(self._constants.get(self._unmoved(name, through_lookups=False)))
        return None if array is None or array.min() != array.max() else float(array.max())
