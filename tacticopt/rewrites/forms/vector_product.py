"""A convolution of a map with one position, as in squeeze-and-excitation, as a plain product.

Its activation comes along, since it would otherwise be computed for each position that it scales.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import POINT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout
from tacticopt.rewrites.match.patterns import ELEMENTWISE, constant, is_op


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    return (1,) if conv and conv.groups == 1 and set(conv.axes) == {POINT} else ()


def neighbours(node: ir.Node) -> list[ir.Node]:
    """The elementwise nodes that read nothing but its result and plain numbers."""
    found, results = [node], {*node.outputs}

    def is_known(value: ir.Value | None) -> bool:
        number = constant(value)
        return not value or value in results or (number is not None and not number.shape.rank())

    for earlier in found:
        for reader in earlier.successors():
            is_new = reader not in found and reader.graph is node.graph
            if is_new and is_op(reader, *ELEMENTWISE) and all(map(is_known, reader.inputs)):
                found.append(reader)
                results.update(reader.outputs)
    return found[1:]


def apply(node: ir.Node, value: int) -> None:
    conv, activation = convolution(node), neighbours(node)
    new = Layout(node, *activation)
    weight = new.constant(np.ascontiguousarray(conv.read_weight().reshape(conv.outputs, -1).T))
    rows = new.add("Reshape", conv.source, new.sizes([-1, conv.inputs]))
    product = new.add("MatMul", rows, weight, heir_of=node)
    flat = {node.outputs[0]: new.add("Add", product, new.constant(conv.layer.read_bias()))}
    for each in activation:
        flat[each.outputs[0]] = new.copy(each, *(v and flat.get(v, v) for v in each.inputs))
    shape = new.sizes([-1, conv.outputs, *[1] * len(conv.axes)])
    for old, result in flat.items():
        new.substitute(old, new.add("Reshape", result, shape))
