"""Parallel convolutions of one tensor whose results are added, as one convolution.

Each kernel is laid into one that covers them all, and a skip connection is a kernel of one tap.
The form belongs to the branch with the largest kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Axis, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.match.patterns import made_by, only_reader

_CHANNELS = (slice(None),) * 3


@dataclass(frozen=True)
class _Sum:
    # The outermost first.
    adds: list[ir.Node]
    branches: list[Convolution]
    skips: int
    others: list[ir.Value]


def values(node: ir.Node) -> Sequence[int]:
    if not (conv := Convolution.of(node)):
        return ()
    found = _sum_around(conv)
    largest = max(found.branches, key=lambda branch: branch.layer.weight.size)
    return (1,) if largest.node is node and len(found.branches) + found.skips > 1 else ()


def neighbours(node: ir.Node) -> list[ir.Node]:
    found = _sum_around(convolution(node))
    return [*(each.node for each in found.branches if each.node is not node), *found.adds]


def apply(node: ir.Node, value: int) -> None:
    conv = convolution(node)
    found = _sum_around(conv)
    axes = [_covering(each) for each in zip(*(b.axes for b in found.branches), strict=True)]
    shape = conv.groups, conv.outputs, conv.inputs, *(axis.kernel for axis in axes)
    weight = np.zeros(shape, conv.layer.weight.dtype.numpy())
    for branch in found.branches:
        starts = (whole.before - own.before for whole, own in zip(axes, branch.axes, strict=True))
        taps = (slice(s, s + a.reach, a.dilation) for s, a in zip(starts, branch.axes, strict=True))
        weight[(*_CHANNELS, *taps)] += branch.read_weight()
    if found.skips:
        centre = (slice(axis.before, axis.before + 1) for axis in axes)
        identity = np.eye(conv.inputs).reshape(conv.inputs, -1, *[1] * len(axes))
        weight[(*_CHANNELS, *centre)] += found.skips * identity
    bias = np.sum([branch.layer.read_bias() for branch in found.branches], axis=0)
    new = Layout(node, *neighbours(node))
    result = conv.written(new, conv.source, weight, bias, axes)
    for other in found.others:
        result = new.add("Add", result, other)
    new.substitute(found.adds[0].outputs[0], result)


def _covering(axes: Sequence[Axis]) -> Axis:
    before, after = max(axis.before for axis in axes), max(axis.after for axis in axes)
    kernel = before + after - _growth(axes[0]) + 1
    return replace(axes[0], kernel=kernel, dilation=1, before=before, after=after)


def _growth(axis: Axis) -> int:
    """How much longer the output is than the input, before any stride."""
    return axis.before + axis.after - axis.reach + 1


def _sum_around(conv: Convolution) -> _Sum:
    total = conv.node.outputs[0]
    while _is_read_once(total) and (add := only_reader(total, "Add")):
        total = add.outputs[0]
    adds: list[ir.Node] = []
    terms, pending = [], [total]
    while pending:
        term = pending.pop()
        if (add := made_by(term, "Add")) and (term is total or _is_read_once(term)):
            adds.append(add)
            pending += filter(None, add.inputs)
        else:
            terms.append(term)

    def kind(each: Convolution) -> object:
        geometry = [(axis.stride, _growth(axis)) for axis in each.axes]
        return each.source, each.groups, each.outputs, geometry

    keeps_shape = conv.inputs == conv.outputs and all(
        (axis.stride, _growth(axis)) == (1, 0) for axis in conv.axes
    )
    branches, others, skips = [], [], 0
    for term in terms:
        branch = Convolution.of(term.producer())
        if branch and kind(branch) == kind(conv) and (term is total or _is_read_once(term)):
            branches.append(branch)
        elif term is conv.source and keeps_shape:
            skips += 1
        else:
            others.append(term)
    return _Sum(adds, branches, skips, others)


def _is_read_once(value: ir.Value) -> bool:
    return len(value.uses()) == 1 and not value.is_graph_output()
