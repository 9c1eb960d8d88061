"""Merges an attention block's query, key and value projections, up to their split into heads.

TensorRT-RTX merges the three multiplications itself, but then adds each bias and lays out each
result in a kernel of its own. Given one bias and one transpose, it needs two kernels fewer.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from tacticopt.model.graph import FreshNames, constants, drop_unread, is_small, replace_nodes
from tacticopt.model.nodes import opset_of
from tacticopt.model.weights import WeightWriter, is_external

# From batch, tokens, heads, size. It is its own inverse.
_HEADS_FIRST = (0, 2, 1, 3)
_SPLIT_TAKES_AN_INPUT = 13
_SHAPE_ARITHMETIC = frozenset({"Concat", "Gather", "Shape", "Slice", "Squeeze", "Unsqueeze"})
_DEEPEST_RECIPE = 6


@dataclass(frozen=True)
class _Branch:
    """MatMul by a weight, Add of a bias, Reshape into heads, Transpose."""

    source: str
    weight: str
    bias: str
    # The Reshape's shape tensor, and how that comes about.
    target: str
    recipe: object
    heads: int
    head_size: int
    order: tuple[int, ...]
    result: str


def has_projections(model: ModelProto) -> bool:
    return bool(_groups(model))


def merge_projections(source: Path, destination: Path) -> None:
    model = onnx.load_model_from_string(source.read_bytes())
    graph, fresh = model.graph, FreshNames(model.graph)
    opset = opset_of(model)
    groups = {branch.result: group for group in _groups(model) for branch in group}
    # A weight's own node reads no data, so it can go first, where every merged block sees it.
    stored = constants(graph)
    nodes = [node for node in graph.node if node.output[0] in stored]
    merged: set[str] = set()
    for node in graph.node:
        result = node.output[0]
        if result in groups and result not in merged:
            nodes += _merged(groups[result], graph, fresh, opset)
            merged.update(branch.result for branch in groups[result])
        elif result not in groups and result not in stored:
            nodes.append(node)
    replace_nodes(graph, nodes)
    drop_unread(graph, ("MatMul", "Add", "Reshape"))
    WeightWriter(destination).save(model, source.parent)


def _merged(
    group: Sequence[_Branch], graph: GraphProto, fresh: FreshNames, opset: int
) -> list[NodeProto]:
    nodes: list[NodeProto] = []
    stem, heads = group[0].source, [branch.heads for branch in group]

    def add(operator: str, *inputs: str, **attributes: object) -> str:
        result = fresh(stem, f"merged/{operator}")
        nodes.append(helper.make_node(operator, inputs, [result], result, **attributes))  # type: ignore[arg-type]
        return result

    def integers(values: Sequence[int]) -> str:
        name = fresh(stem, "merged/sizes")
        graph.initializer.append(numpy_helper.from_array(np.array(values, np.int64), name))
        return name

    # TensorRT folds these two, so no weight has to be read here.
    weight = add("Concat", *(branch.weight for branch in group), axis=1)
    bias = add("Concat", *(branch.bias for branch in group), axis=0)
    projected = add("Add", add("MatMul", stem, weight), bias)
    rows = add("Gather", group[0].target, integers([0, 1]))
    target = add("Concat", rows, integers([sum(heads), group[0].head_size]), axis=0)
    transposed = add("Transpose", add("Reshape", projected, target), perm=_HEADS_FIRST)
    parts = [b.result if b.order == _HEADS_FIRST else fresh(b.result, "merged") for b in group]
    if opset >= _SPLIT_TAKES_AN_INPUT:
        nodes.append(helper.make_node("Split", [transposed, integers(heads)], parts, axis=1))
    else:
        nodes.append(helper.make_node("Split", [transposed], parts, axis=1, split=heads))
    for branch, part in zip(group, parts, strict=True):
        if part != branch.result:
            order = [_HEADS_FIRST[axis] for axis in branch.order]
            nodes.append(helper.make_node("Transpose", [part], [branch.result], perm=order))
    return nodes


def _groups(model: ModelProto) -> list[list[_Branch]]:
    """Branches that read one tensor and work out their new shape in the same way."""
    finder = _Finder(model.graph)
    groups: dict[object, list[_Branch]] = defaultdict(list)
    for node in model.graph.node:
        if branch := finder.branch_ending_in(node):
            groups[branch.source, branch.recipe].append(branch)
    return [group for group in groups.values() if len(group) > 1]


class _Finder:
    def __init__(self, graph: GraphProto) -> None:
        self._stored = constants(graph)
        self._producers = {name: n for n in graph.node if not n.domain for name in n.output}

    def branch_ending_in(self, node: NodeProto) -> _Branch | None:
        transpose = self._made_by("Transpose", *node.output[:1])
        reshape = transpose and self._made_by("Reshape", transpose.input[0])
        add = reshape and self._made_by("Add", reshape.input[0])
        matmul = add and self._made_by("MatMul", *add.input)
        if not (reshape and add and matmul and len(reshape.input) == 2 and node.attribute):
            return None
        weight, bias = matmul.input[1], add.input[add.input[0] == matmul.output[0]]
        if weight not in self._stored or bias not in self._stored:
            return None
        dims, target = self._stored[weight].dims, reshape.input[1]
        size, order = self._last_value(target), tuple(node.attribute[0].ints)
        is_dense = len(dims) == 2 and list(self._stored[bias].dims) == dims[1:]
        if not is_dense or len(order) != 4 or size < 1 or dims[1] % size:
            return None
        recipe = self._recipe(target, add.output[0], _DEEPEST_RECIPE)
        heads, result = dims[1] // size, node.output[0]
        return _Branch(matmul.input[0], weight, bias, target, recipe, heads, size, order, result)

    def _made_by(self, operator: str, *names: str) -> NodeProto | None:
        nodes = (self._producers[name] for name in names if name in self._producers)
        return next((node for node in nodes if node.op_type == operator), None)

    def _values(self, name: str) -> list[int]:
        tensor = self._stored.get(name)
        if tensor is None or not is_small(tensor) or is_external(tensor):
            return []
        return list(numpy_helper.to_array(tensor).ravel())

    def _last_value(self, name: str) -> int:
        """0 if it is not a constant."""
        if node := self._made_by("Concat", name):
            name = node.input[-1]
        if node := self._made_by("Unsqueeze", name):
            name = node.input[0]
        return int([0, *self._values(name)][-1])

    def _recipe(self, name: str, own: str, depth: int) -> object:
        """How a shape is computed. Exporters repeat that arithmetic for each branch."""
        node = self._producers.get(name)
        if values := self._values(name):
            return tuple(values)
        if not depth or node is None or node.op_type not in _SHAPE_ARITHMETIC:
            return None if name == own else name
        inputs = tuple(self._recipe(each, own, depth - 1) for each in node.input)
        return node.op_type, tuple(map(str, node.attribute)), inputs
