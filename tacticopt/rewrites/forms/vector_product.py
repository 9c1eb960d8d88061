"""Convolutions of a map with one position, as in squeeze-and-excitation, as plain products.

The form belongs to the first of them, and takes the others and their activations along.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import POINT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.match.patterns import ELEMENTWISE, constant, is_op, made_by, operand


def values(node: ir.Node) -> Sequence[int]:
    if not _is_on_a_point(node):
        return ()
    source = operand(node, 0)
    while activation := made_by(source, *ELEMENTWISE):
        source = operand(activation, 0)
    return () if _is_on_a_point(source.producer()) else (1,)


def neighbours(node: ir.Node) -> list[ir.Node]:
    """The nodes that compute on nothing but its result, weights and plain numbers."""
    found, results = [node], {*node.outputs}

    def is_known(value: ir.Value | None) -> bool:
        number = constant(value)
        return not value or value in results or (number is not None and not number.shape.rank())

    for earlier in found:
        for reader in (n for n in earlier.successors() if n.graph is node.graph and n not in found):
            is_activation = is_op(reader, *ELEMENTWISE) and all(map(is_known, reader.inputs))
            if is_activation or _is_on_a_point(reader):
                found.append(reader)
                results.update(reader.outputs)
    return found[1:]


def apply(node: ir.Node, value: int) -> None:
    first, nodes = convolution(node), [node, *neighbours(node)]
    new, points = Layout(*nodes), [1] * len(first.axes)
    flat = {first.source: new.add("Reshape", first.source, new.sizes([0, -1]))}
    for each in nodes:
        if conv := Convolution.of(each):
            weight = np.ascontiguousarray(conv.read_weight().reshape(conv.outputs, -1).T)
            product = new.add("MatMul", flat[conv.source], new.constant(weight), heir_of=each)
            flat[each.outputs[0]] = new.add("Add", product, new.constant(conv.layer.read_bias()))
        else:
            flat[each.outputs[0]] = new.copy(each, *(v and flat.get(v, v) for v in each.inputs))
    for old in (each.outputs[0] for each in nodes):
        new.substitute(old, new.add("Reshape", flat[old], new.sizes([0, -1, *points])))


def _is_on_a_point(node: ir.Node | None) -> bool:
    conv = Convolution.of(node)
    return conv is not None and conv.groups == 1 and set(conv.axes) == {POINT}
