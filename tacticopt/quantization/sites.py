"""The node inputs that 8-bit kernels can read, their groups, and the time that each group saves."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import onnx_ir as ir

from tacticopt.core.records.recipe import Calibration, Site, SiteKind
from tacticopt.model.graph import attributes
from tacticopt.model.ir_model import Stored, Tensor, downstream, name_of, readers, stored_tensors

# A narrower layer cannot fill an 8-bit tensor core.
_FEWEST_CHANNELS = 16
# What exporters put between a Softmax and attention's products: scales, masks and NaN guards.
_AROUND_SOFTMAX = frozenset(
    {"Add", "Cast", "Div", "Dropout", "Identity", "Mul", "Reshape", "Sub", "Where"}
)

# An unquantized node among 8-bit convolutions needs its input in floats. Each element costs the
# 8-bit saving of about this many multiplications: a rough estimate, from ResNet-50 on an H100.
_WORK_OF_CONVERTING = 1000
# Measuring a group's effect takes one run of the model on the host.
_MOST_GROUPS = 80


class Place(NamedTuple):
    node: ir.Node
    kind: SiteKind
    position: int = 0
    partner: str | None = None

    @property
    def tensor(self) -> str:
        return name_of(self.node.inputs[self.position])

    @property
    def has_weight(self) -> bool:
        return self.kind not in ("residual", "attention")


def find_places(model: ir.Model) -> list[Place]:
    graph, data = model.graph, downstream(model.graph.inputs)
    return [*_layers(graph, stored_tensors(model), data), *_attention(graph, data)]


def _layers(graph: ir.Graph, stored: Stored, data: set[Tensor]) -> Iterator[Place]:
    # Each convolution's result, before and after a normalization that TensorRT folds into it.
    convolved: dict[Tensor, tuple[int, str | None]] = {}
    for index, node in enumerate(graph):
        if node.domain or not node.inputs or node.inputs[0] not in data:
            continue
        weight = stored.get(node.inputs[1]) if len(node.inputs) > 1 else None
        dims = weight.shape.numpy() if weight and weight.dtype == ir.DataType.FLOAT else ()
        if dims and node.op_type == "Conv":
            convolved[node.outputs[0]] = index, node.name
            thin: SiteKind = "depthwise" if attributes(node).get("group", 1) > 1 else "stem"
            yield Place(node, thin if dims[1] < _FEWEST_CHANNELS else "convolution")
        elif node.op_type in ("Gemm", "MatMul") and len(dims) == 2:
            if min(dims) >= _FEWEST_CHANNELS:
                yield Place(node, "product")
        elif node.op_type == "BatchNormalization" and node.inputs[0] in convolved:
            convolved[node.outputs[0]] = convolved[node.inputs[0]]
        elif node.op_type == "Add" and node.inputs[1] in data:
            # The convolution's operand stays unquantized, so that Conv and Add fuse.
            fused = [(*convolved[n], at) for at, n in enumerate(node.inputs) if n in convolved]
            if fused and node.inputs[0] != node.inputs[1]:
                _, partner, position = min(fused)
                yield Place(node, "residual", 1 - position, partner)


def _attention(graph: ir.Graph, data: set[Tensor]) -> Iterator[Place]:
    """Both operands of the MatMul that feeds a Softmax, and of the MatMul that reads it."""

    def next_readers(node: ir.Node) -> Iterator[tuple[ir.Node, int]]:
        reached = downstream(node.outputs, lambda reader, _: reader.op_type in _AROUND_SOFTMAX)
        return readers(sorted(reached, key=name_of))

    def multiplies_data(node: ir.Node) -> bool:
        return node.op_type == "MatMul" and node.graph is graph and data.issuperset(node.inputs)

    taken: set[str | None] = set()
    for scores in filter(multiplies_data, graph):
        softmaxes = (node for node, _ in next_readers(scores) if node.op_type == "Softmax")
        later = (node for each in softmaxes for node, at in next_readers(each) if at == 0)
        context = next(filter(multiplies_data, later), None)
        if context and taken.isdisjoint(names := (scores.name, context.name)):
            taken.update(names)
            for node, other in ((scores, context), (context, scores)):
                yield from (Place(node, "attention", at, other.name) for at in (0, 1))


class Group(NamedTuple):
    nodes: tuple[str, ...]
    # In multiplications. Only the ratios between groups mean anything.
    saving: float


def groups_of(sites: Sequence[Site]) -> list[Group]:
    """Layers that read one tensor are a group, and so is a residual addition or an attention.

    In a large model, neighbouring groups are merged.
    """
    members: dict[object, list[Site]] = defaultdict(list)
    for site in sites:
        members[frozenset((site.node, site.partner)) if site.partner else site.tensor].append(site)
    groups, step = list(members.values()), math.ceil(len(members) / _MOST_GROUPS) or 1
    merged = (
        [site for group in groups[start : start + step] for site in group]
        for start in range(0, len(groups), step)
    )
    calibration = Calibration(tuple(sites))
    names = (tuple(dict.fromkeys(site.node for site in own)) for own in merged)
    whole = saving_of(sites)
    # A convolution takes its residual addition with it.
    return [Group(own, max(1.0, whole - saving_of(calibration.without(own)))) for own in names]


def saving_of(sites: Sequence[Site]) -> float:
    # The input of a stem convolution or a matrix product is in floats anyway.
    converted = (site.size for site in sites if site.kind not in ("stem", "product"))
    return sum(site.work for site in sites) + _WORK_OF_CONVERTING * sum(converted)
