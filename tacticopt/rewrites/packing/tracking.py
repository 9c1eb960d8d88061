"""Following the tokens from a model's inputs, through every node that could run on packed rows.

Such a node treats each token by itself, or is part of an attention. No exporter's pattern is
looked for, so a model's positions, masks and pooling may be spelled in any way.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, repeat
from pathlib import Path

import onnx_ir as ir

from tacticopt.core.records.tensors import Shape, TokenMask
from tacticopt.model.ir_model import (
    Tensor,
    downstream,
    name_of,
    opset_in,
    reads,
    reads_values,
    to_ir,
)
from tacticopt.model.node_names import read_with_node_names
from tacticopt.rewrites.canonical.sweep import canonicalize
from tacticopt.rewrites.canonical.synonyms import SYNONYMS
from tacticopt.rewrites.match.patterns import (
    ELEMENTWISE,
    RESHAPES,
    attribute,
    is_op,
    operand,
    small_constant,
)
from tacticopt.rewrites.packing.layouts import (
    ROWS,
    TOKENS,
    Layout,
    are_features,
    broadcast_in,
    has_rows,
    of_features,
    reshaped,
    token_count,
    with_rank,
)

PRODUCTS = ("Gemm", "MatMul")
_ELEMENTWISE = (
    *ELEMENTWISE,
    *"Abs And Cos Equal Greater IsNaN Less Log Mish Not Or PRelu Selu Sin Sum Swish Where".split(),  # noqa: SIM905
)
# What stands for a dynamic size of the mask's two axes, and for any other.
_SOME_ROWS, _SOME_TOKENS, _SOME_OTHER = 7, 11, 13
_LAST_AXIS_BY_DEFAULT = 13

# Each input's sizes, with None for those that vary.
Sizes = Mapping[str, Sequence[int | None]]


@dataclass(frozen=True)
class Step:
    """How one node runs on packed rows."""

    results: Sequence[Layout]
    # By position, the operands that have rows or tokens.
    operands: Mapping[int, Layout] = field(default_factory=dict)
    # For an attention's Softmax, the axis of the keys.
    keys: int | None = None


class Tracker:
    def __init__(
        self, model: ir.Model, mask: TokenMask, fixed: Sizes, some_tokens: int = _SOME_TOKENS
    ) -> None:
        graph, (rows, tokens) = model.graph, fixed[mask.name]
        self.counts = {ROWS: rows or _SOME_ROWS, TOKENS: tokens or some_tokens}
        self.mask = next(value for value in graph.inputs if value.name == mask.name)
        self.inputs = [value for value in graph.inputs if value.name in mask.inputs]
        given = {}
        for name, sizes in fixed.items():
            length = _SOME_OTHER if name in mask.other_lengths else self.counts[TOKENS]
            usual = chain([self.counts[ROWS]], repeat(length))
            given[name] = tuple(size or each for size, each in zip(sizes, usual, strict=False))
        self.layouts: dict[Tensor, Layout] = {
            value: ((ROWS,), (TOKENS,), *of_features(given[name_of(value)][2:]))
            for value in self.inputs
            if None not in fixed[name_of(value)][2:]
        }
        self._twins = _with_shapes(model, given)
        self._variable = downstream(graph.inputs, lambda node, position: True)
        self._opset = opset_in(graph)
        # What has come through a product, and so is too dear to compute on the padding as well.
        self.deep: set[Tensor] = set()
        # An attention's weights, which are zero from one text to another.
        self._weights: set[Tensor] = set()
        self.steps: dict[ir.Node, Step] = {}
        for node in graph:
            self._follow(node)
        self.ever_followed = self.layouts
        self._stop_at_pooling()

    def shape_of(self, value: Tensor) -> Shape | None:
        """With `counts` for the dynamic sizes."""
        twin = self._twins.get(value)
        shape = twin.shape if twin is not None else None
        return shape.numpy() if shape is not None and shape.is_static() else None

    def type_of(self, value: Tensor) -> ir.DataType:
        """Of a tensor whose shape is known."""
        dtype = self._twins[value].dtype
        assert dtype
        return dtype

    @property
    def attentions(self) -> list[ir.Node]:
        """The Softmax of each."""
        return [node for node, step in self.steps.items() if step.keys is not None]

    def understands_as_much_as(self, other: "Tracker") -> bool:
        """Whether it knows the shapes that the other knows, and follows the same attentions."""
        known = (value for value in self._twins if other.shape_of(value) is not None)
        return self.attentions == other.attentions and None not in map(self.shape_of, known)

    def _stop_at_pooling(self) -> None:
        """Leave out the nodes that apply the mask after the last attention, and all later ones.

        Packed rows have no padding for them to hide, and unpacking brings it back.
        """
        early = _upstream(self.attentions)
        masks = downstream([self.mask], self.stays_shallow)
        pooled = downstream(
            node.outputs[0]
            for node, step in self.steps.items()
            if node not in early
            and node.outputs[0] in self.deep
            and token_count(step.results[0]) == 1
            and not masks.isdisjoint(node.inputs[at] for at in step.operands)
        )
        self.steps = {n: step for n, step in self.steps.items() if n.outputs[0] not in pooled}
        self.layouts = {v: layout for v, layout in self.layouts.items() if v not in pooled}
        self.deep -= pooled

    def stays_shallow(self, node: ir.Node, position: int) -> bool:
        return reads_values(node) and self.deep.isdisjoint((*node.inputs, *node.outputs))

    def _follow(self, node: ir.Node) -> None:
        shapes = [shape for each in node.outputs if (shape := self.shape_of(each)) is not None]
        if node.domain or len(shapes) < len(node.outputs):
            return
        if not (node.inputs and (step := self._step(node, shapes))):
            return
        self.steps[node] = step
        self.layouts.update(zip(node.outputs, step.results, strict=True))
        operands = [node.inputs[position] for position in step.operands]
        if node.op_type in PRODUCTS or not self.deep.isdisjoint(operands):
            self.deep.update(node.outputs)
        keeps_zeros = node.op_type in (*RESHAPES, "Cast", "Identity", "Mul", "Transpose", "Where")
        keeps_zeros |= node.op_type.endswith("uantizeLinear")
        if step.keys is not None or (keeps_zeros and not self._weights.isdisjoint(operands)):
            self._weights.update(node.outputs)

    def _step(self, node: ir.Node, shapes: Sequence[Shape]) -> Step | None:
        operator, first = node.op_type, self.layouts.get(node.inputs[0])
        if operator in _ELEMENTWISE:
            return self._elementwise(node, shapes[0])
        if first is None and operator == "MatMul":
            first = self._taken_up(node.inputs[0])
        if first is None:
            is_lookup = operator == "Gather" and node.inputs[1] in self.layouts
            return self._lookup(node) if is_lookup else None
        results: Sequence[Layout | None]
        match operator:
            case "MatMul" | "Gemm":
                return self._product(node, first, shapes[0])
            case "Softmax" if step := self._attention(node, first):
                return step
            case "Concat":
                return self._join(node, first, shapes[0])
            case "Transpose":
                order = attribute(node, "perm", range(len(first))[::-1])
                results = [tuple(first[axis] for axis in order)]
            case _ if operator in RESHAPES:
                results = [reshaped(first, shapes[0], self.counts)]
            case _:
                results = [self._along_features(node, first, shape) for shape in shapes]
        known = [layout for layout in results if layout]
        return Step(known, {0: first}) if len(known) == len(shapes) else None

    def _taken_up(self, value: Tensor) -> Layout | None:
        """After layers that could not be followed, such as a convolution along the tokens."""
        shape = self.shape_of(value) or ()
        is_batch = len(shape) == 3 and shape[:2] == (self.counts[ROWS], self.counts[TOKENS])
        is_own = value in self._variable and is_batch and len(set(shape)) == 3
        return ((ROWS,), (TOKENS,), *of_features(shape[2:])) if is_own else None

    def _elementwise(self, node: ir.Node, shape: Shape) -> Step | None:
        shapes = {at: self.shape_of(value) for at, value in enumerate(node.inputs) if value}
        whole = [node.inputs[at] for at in shapes if shapes[at] == shape]
        leaders = [value for value in whole if value in self.layouts]
        if not leaders or None in shapes.values():
            return None
        frame = self.layouts[max(leaders, key=self.deep.__contains__)]
        operands = {at: broadcast_in(frame, sizes or ()) for at, sizes in shapes.items()}
        return Step([frame], {at: each for at, each in operands.items() if not are_features(each)})

    def _lookup(self, node: ir.Node) -> Step | None:
        """An embedding."""
        table, indexes = self.shape_of(node.inputs[0]), self.layouts[node.inputs[1]]
        if not table or node.inputs[0] in self._variable or attribute(node, "axis", 0):
            return None
        return Step([(*indexes, *of_features(table[1:]))], {1: indexes})

    def _product(self, node: ir.Node, left: Layout, shape: Shape) -> Step | None:
        right = self.layouts.get(node.inputs[1])
        if right is None:
            weight = self.shape_of(node.inputs[1]) or ()
            is_stored = self._variable.isdisjoint(node.inputs[1:]) and len(weight) >= 2
            left = with_rank(left, len(shape))
            is_shared = is_stored and are_features(broadcast_in(left[:-2], weight[:-2]))
            if not (is_shared and are_features(left[-1:])) or attribute(node, "transA"):
                return None
            if node.inputs[2:] and (self.shape_of(node.inputs[2]) or (1,))[:-1] not in ((), (1,)):
                return None
            return Step([_with_features(left, shape)], {0: left})
        if node.op_type == "Gemm" or len(left) != len(right) or left[-1] != right[-2]:
            return None
        pairs = list(zip(left[:-2], right[:-2], strict=True))
        are_paired = all(one == other or are_features([one, other]) for one, other in pairs)
        is_average = left[-1] == (TOKENS,) and node.inputs[0] in self._weights
        result = _with_features((*left[:-1], right[-1]), shape)
        is_apart = is_average or are_features(left[-1:])
        fits = has_rows(result) and 0 < token_count(result) <= 2
        return Step([result], {0: left, 1: right}) if are_paired and is_apart and fits else None

    def _attention(self, node: ir.Node, scores: Layout) -> Step | None:
        (axis, *others) = self._axes(node, len(scores)) or [0]
        is_over_keys = not others and scores[axis] == (TOKENS,) and token_count(scores) == 2
        return Step([scores], {0: scores}, keys=axis) if is_over_keys else None

    def _join(self, node: ir.Node, first: Layout, shape: Shape) -> Step | None:
        result, operands = _with_features(first, shape), {}
        for position, value in enumerate(node.inputs):
            layout = self.layouts.get(value)
            if layout is None or _with_features(layout, shape) != result:
                return None
            operands[position] = layout
        return Step([result], operands) if are_features([first[attribute(node, "axis")]]) else None

    def _along_features(self, node: ir.Node, source: Layout, shape: Shape) -> Layout | None:
        """The result of a node that works along some axes, if no row or token lies on those."""
        if node.op_type == "Expand" and node.inputs[0] in self.deep:
            source = with_rank(source, len(shape))
        elif (axes := self._axes(node, len(source))) is None or not are_features(
            source[axis] for axis in axes
        ):
            return None
        elif len(shape) < len(source):
            source = tuple(each for axis, each in enumerate(source) if axis not in axes)
        return _with_features(source, shape) if len(source) == len(shape) else None

    def _axes(self, node: ir.Node, rank: int) -> list[int] | None:
        def held(position: int) -> list[int] | None:
            array = small_constant(self._twins.get(next(iter(node.inputs[position:]), None)))
            return None if array is None else array.ravel().tolist()

        axes: Sequence[int] | None
        match node.op_type:
            case "Softmax" | "LogSoftmax" if self._opset < _LAST_AXIS_BY_DEFAULT:
                axes = range(attribute(node, "axis", 1) % rank, rank)
            case "Softmax" | "LogSoftmax" | "LpNormalization":
                axes = [attribute(node, "axis", -1)]
            case "LayerNormalization" | "RMSNormalization":
                axes = range(attribute(node, "axis", -1) % rank, rank)
                has_tokens = any(len(self.shape_of(v) or ()) > len(axes) for v in node.inputs[1:])
                axes = None if has_tokens else axes
            case "QuantizeLinear" | "DequantizeLinear":
                is_per_tensor = self.shape_of(node.inputs[1]) in ((), (1,))
                axes = [] if is_per_tensor else [attribute(node, "axis", 1)]
            case "ArgMax" | "Split":
                axes = [attribute(node, "axis", 0)]
            case "Gather" if held(1) is not None:
                axes = [attribute(node, "axis", 0)]
            case "Slice":
                axes = held(3)
            case operator if operator.startswith("Reduce"):
                axes = attribute(node, "axes") or held(1) or None
            case _:
                axes = None
        return None if axes is None else [axis % rank for axis in axes]


def _with_features(layout: Layout, shape: Shape) -> Layout:
    """With the features of this shape, where the rows and tokens stay as they are."""
    pairs = zip(layout, of_features(shape), strict=True)
    return tuple(new if are_features([old]) else old for old, new in pairs)


def _with_shapes(model: ir.Model, given: Mapping[str, Shape]) -> dict[Tensor, ir.Value]:
    """For each tensor, its twin in a copy whose inputs have these shapes.

    The canonical form works out every shape, and the twin of a constant holds its values.
    """
    copy = model.clone()
    twins: dict[Tensor, ir.Value] = dict(zip(_values(model), _values(copy), strict=True))
    for value in copy.graph.inputs:
        value.shape = ir.Shape(given[value.name or ""])
    for node in copy.graph:
        for value in node.outputs:
            value.shape = None
    copy.meta.clear()
    # The canonical form hands a tensor's readers on to whatever takes its place.
    readers = {value: ir.node("Identity", [twin]) for value, twin in twins.items()}
    canonicalize(copy, has_weights=False)
    return {value: operand(reader, 0) for value, reader in readers.items()}


def _values(model: ir.Model) -> list[ir.Value]:
    graph = model.graph
    return [*graph.inputs, *graph.initializers.values(), *(v for n in graph for v in n.outputs)]


def _upstream(ends: Sequence[ir.Node]) -> set[ir.Node]:
    reached, frontier = set(ends), list(ends)
    for node in frontier:
        for value in reads(node):
            if (producer := value.producer()) and producer not in reached:
                reached.add(producer)
                frontier.append(producer)
    return reached


def read_for_tracking(path: Path) -> ir.Model:
    """The graph stays as the rewrites left it, unless it has operators that they would respell."""
    model = to_ir(read_with_node_names(path), path.parent)
    model.graph.sort()
    if any(is_op(node, "If", *SYNONYMS) for node in model.graph):
        canonicalize(model)
    return model


def can_pack(model: ir.Model, tracker: Tracker) -> bool:
    """Whether most of the products that a call computes can run on packed rows."""
    data = downstream(tracker.inputs)
    products = [n for n in model.graph if is_op(n, *PRODUCTS) and n.outputs[0] in data]
    return 2 * sum(node in tracker.steps for node in products) > len(products)
