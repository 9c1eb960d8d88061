"""Each tensor's shape, node by node. Dynamic sizes have names, and equal names mean equal sizes.

A tensor that holds sizes, as a Shape's result does, is followed as an array in which each dynamic
size stands as a code. So any operator that only moves values can be run on it.
"""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import lru_cache
from itertools import zip_longest

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper, numpy_helper

from tacticopt.core.records.tensors import Array
from tacticopt.model.ir_model import subgraphs_of
from tacticopt.rewrites.canonical.evaluation import Kernel, anonymous
from tacticopt.rewrites.match.patterns import Size, attribute, operand, sizes_of, small_constant

# No model has constants near this one, and it fits int32.
_FIRST_CODE = 0x5A5A0000
_INTEGERS = (ir.DataType.INT32, ir.DataType.INT64)
# For each operator, how many of its first inputs may hold codes.
_MOVES = dict.fromkeys(("Cast", "Gather", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"), 1)
_ARITHMETIC = ("Add", "Div", "Max", "Min", "Mod", "Mul", "Sub")
# Shape inference has no use for the values of a longer input.
_MOST_VALUES = 128

_Known = tuple[ir.DataType, tuple[Size, ...] | None, bytes | None]
_Inferred = tuple[ir.DataType | None, Sequence[Size | None] | None]


class Shapes:
    def __init__(self, inputs: Sequence[ir.Value], opset: int) -> None:
        self._opset = opset
        # By name, and for the result of arithmetic by its operator and operands.
        self._codes: dict[object, int] = {}
        self._names: list[str] = []
        self._held: dict[ir.Value, Array] = {}
        for size in (size for value in inputs for size in sizes_of(value) or ()):
            if isinstance(size, str):
                self._code(size)

    def state(self, value: ir.Value, sizes: Iterable[Size | None]) -> None:
        value.shape = ir.Shape([self._new_name() if size is None else size for size in sizes])

    def forget(self, value: ir.Value) -> None:
        """Keep only the rank, since an exporter's notes may hold the sizes that it traced with."""
        if value.shape is not None:
            self.state(value, [None] * len(value.shape))

    def infer(self, node: ir.Node) -> None:
        inferred = _from_subgraphs(node) if subgraphs_of(node) else self._by_onnx(node)
        for value, (dtype, sizes) in zip_longest(node.outputs, inferred, fillvalue=(None, None)):
            assert isinstance(value, ir.Value)
            if dtype:
                value.dtype = dtype
            if (sizes := (self._by_sizes(node) if dtype else None) or sizes) is None:
                self.forget(value)
            else:
                self.state(value, sizes)

    def follow(self, node: ir.Node) -> list[Array] | None:
        """Follow sizes through the node. Returns its results if no dynamic size is among them."""
        results = self._results(node) if not node.domain else None
        if results is None or not any(self._is_code(each).any() for each in results):
            return results
        self._held.update(zip(node.outputs, results, strict=False))
        return None

    def held(self, value: ir.Value | None) -> list[Size] | None:
        """The sizes that a tensor of integers holds."""
        if value is None or (array := self._array(value)) is None or array.dtype.kind != "i":
            return None
        return [
            self._names[n - _FIRST_CODE] if self._is_code(n) else n for n in array.ravel().tolist()
        ]

    def _results(self, node: ir.Node) -> list[Array] | None:
        operator = node.op_type
        if operator in ("Shape", "Size") and (sizes := sizes_of(node.inputs[0])) is not None:
            sizes = sizes[attribute(node, "start") : attribute(node, "end")]
            codes = np.array([s if isinstance(s, int) else self._code(s) for s in sizes], np.int64)
            if operator == "Shape":
                return [codes]
            return None if self._is_code(codes).any() else [np.array(codes.prod())]
        if self._held.keys().isdisjoint(node.inputs):
            return None
        given = [value for value in node.inputs if value]
        arrays = [array for array in map(self._array, given) if array is not None]
        if len(arrays) < len(given):
            return None
        if operator in _ARITHMETIC and len(arrays) == 2:
            return self._arithmetic(node, *np.broadcast_arrays(*arrays))
        moves = operator in _MOVES and self._held.keys().isdisjoint(given[1:])
        keeps_codes = (moves or operator in ("Concat", "Where")) and (
            node.outputs[0].dtype in _INTEGERS
        )
        # PyTorch's Expand asks which of the sizes are -1.
        asks_sign = operator == "Equal" and any((each < 0).all() for each in arrays)
        return Kernel(node, self._opset).run(arrays) if keeps_codes or asks_sign else None

    def _arithmetic(self, node: ir.Node, first: Array, second: Array) -> list[Array] | None:
        is_dynamic = self._is_code(first) | self._is_code(second)
        operands = [np.where(is_dynamic, 1, each).astype(first.dtype) for each in (first, second)]
        if not operands[1].all() and node.op_type in ("Div", "Mod"):
            return None
        if results := Kernel(node, self._opset).run(operands):
            for at in np.flatnonzero(is_dynamic):
                key = node.op_type, first.flat[at], second.flat[at]
                if key not in self._codes:
                    self._codes[key] = self._code(self._new_name())
                results[0].flat[at] = self._codes[key]
        return results

    def _by_onnx(self, node: ir.Node) -> Sequence[_Inferred]:
        known: list[_Known] = []
        for value in filter(None, node.inputs):
            if node.domain or not isinstance(value.type, ir.TensorType):
                return ()
            tensor = value.const_value
            is_short = tensor is not None and len(tensor.shape) < 2 and tensor.size <= _MOST_VALUES
            array = small_constant(value) if is_short else None
            known.append(
                (value.type.dtype, sizes_of(value), None if array is None else array.tobytes())
            )
        if node.domain:
            return ()
        return _infer(anonymous(node).SerializeToString(), tuple(known), self._opset)

    def _by_sizes(self, node: ir.Node) -> Sequence[Size | None] | None:
        """What ONNX cannot tell, since it does not follow dynamic sizes."""
        if node.op_type not in ("ConstantOfShape", "Expand", "Range", "Reshape", "Resize", "Slice"):
            return None
        source, held = sizes_of(operand(node, 0)), [self.held(value) for value in node.inputs]
        match node.op_type, held:
            case "ConstantOfShape", [target]:
                return target
            case "Range", [[0], [str(limit)], [1]] if limit in self._codes:
                return [limit]
            case "Reshape", [_, list(target)]:
                return _reshaped(source, target, attribute(node, "allowzero"))
            case "Resize", [_, _, _, list(target)] if "axes" not in node.attributes:
                stretches = attribute(node, "keep_aspect_ratio_policy", "stretch") == "stretch"
                return target if stretches and target else None
            case "Expand", [_, list(target)] if source is not None:
                pairs = zip_longest(source[::-1], target[::-1], fillvalue=1)
                return [_broadcast(*pair) for pair in pairs][::-1]
            case "Slice", [_, [0], [end], [int(axis)], *steps] if source and steps in ([], [[1]]):
                is_whole = end == source[axis] or (isinstance(end, int) and end >= _FIRST_CODE)
                return source if is_whole else None
        return None

    def _array(self, value: ir.Value) -> Array | None:
        return self._held[value] if value in self._held else small_constant(value)

    def _is_code(self, numbers: Array) -> Array:
        return (numbers >= _FIRST_CODE) & (numbers < _FIRST_CODE + len(self._names))

    def _code(self, name: object) -> int:
        if name not in self._codes:
            self._codes[name] = _FIRST_CODE + len(self._names)
            self._names.append(str(name))
        return self._codes[name]

    def _new_name(self) -> str:
        name = f"size/{len(self._names)}"
        while name in self._codes:
            name += "'"
        self._code(name)
        return name


# A model repeats its blocks, and with them nearly every question.
@lru_cache(maxsize=4096)
def _infer(serialized: bytes, known: tuple[_Known, ...], opset: int) -> list[_Inferred]:
    node = onnx.NodeProto.FromString(serialized)
    types, data = {}, {}
    # A malformed node is for the back end to refuse, by name.
    with suppress(Exception):
        for name, (dtype, sizes, raw) in zip(filter(None, node.input), known, strict=True):
            types[name] = helper.make_tensor_type_proto(dtype, sizes)
            if raw is not None:
                data[name] = numpy_helper.from_array(
                    np.frombuffer(raw, dtype.numpy()).reshape([-1] * len(sizes or ()))
                )
        schema = onnx.defs.get_schema(node.op_type, opset)
        imports = [helper.make_opsetid("", opset)]
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, None, imports)
        return [_described(found.get(name, onnx.TypeProto()).tensor_type) for name in node.output]
    return []


def _described(tensor: onnx.TypeProto.Tensor) -> _Inferred:
    sizes = [
        dim.dim_value if dim.HasField("dim_value") else dim.dim_param or None
        for dim in tensor.shape.dim
    ]
    return ir.DataType(tensor.elem_type) or None, sizes if tensor.HasField("shape") else None


def _from_subgraphs(node: ir.Node) -> list[_Inferred]:
    """A loop's results have the types of its body's, and an If's the sizes that both ways give."""
    ways = [graph.outputs[-len(node.outputs) :] for graph in subgraphs_of(node)]
    found: list[_Inferred] = []
    for values in zip(*ways, strict=False) if not node.domain else ():
        first, second = sizes_of(values[0]), sizes_of(values[-1])
        sizes = None
        if node.op_type == "If" and first and second and len(first) == len(second):
            sizes = [
                one if one == other else None for one, other in zip(first, second, strict=True)
            ]
        is_tensor = isinstance(values[0].type, ir.TensorType) and node.op_type != "SequenceMap"
        found.append((values[0].dtype if is_tensor else None, sizes))
    return found


def _broadcast(one: Size, other: Size) -> Size | None:
    if len(sizes := {one, other} - {1}) < 2:
        return sizes.pop() if sizes else 1
    return next((size for size in sizes if isinstance(size, int)), None)


def _reshaped(
    source: Sequence[Size] | None, target: list[Size], allows_zero: bool
) -> list[Size | None]:
    def copied(axis: int) -> Size | None:
        return source[axis] if source and axis < len(source) else None

    sizes = [
        copied(at) if size == 0 and not allows_zero else size for at, size in enumerate(target)
    ]
    rest = (
        None
        if source is None or None in sizes
        else _quotient(source, [s for s in sizes if s and s != -1])
    )
    return [rest if size == -1 else size for size in sizes]


def _quotient(above: Sequence[Size], below: Sequence[Size]) -> Size | None:
    """The product of some sizes over that of others, if that is one size."""
    names = Counter(size for size in above if isinstance(size, str))
    names.subtract(size for size in below if isinstance(size, str))
    top, bottom = (math.prod(s for s in each if isinstance(s, int)) for each in (above, below))
    match [(name, count) for name, count in names.items() if count]:
        case [] if top % bottom == 0:
            return top // bottom
        case [(name, 1)] if top == bottom:
            return name
    return None
