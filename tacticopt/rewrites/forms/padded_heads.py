"""Attention whose heads are padded with zeros, to a size for which TensorRT has a fused kernel.

It has none for 8 values a head or fewer, or for a value whose heads differ from the query's. Zeros
add nothing to a score, and what they add to the result is cut off.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.layout import Layout, fixed_shape
from tacticopt.rewrites.match.attention import AttentionBlock, attention_at, fused_size
from tacticopt.rewrites.match.patterns import is_op, known_size, operand


def values(node: ir.Node) -> Sequence[int]:
    if not (block := _block(node)) or None in (known := _head_sizes(block)):
        return ()
    size = fused_size(*filter(None, known))
    # With one query, no size is fused.
    has_queries = known_size(block.scores.inputs[0], -2) != 1
    return (size,) if size and has_queries and set(known) != {size} else ()


def neighbours(node: ir.Node) -> Sequence[ir.Node]:
    block = _block(node)
    return [each for each in block.nodes if each is not node] if block else []


def apply(node: ir.Node, value: int) -> None:
    block, new = _block(node), Layout(node, *neighbours(node))
    assert block is not None
    scores, context = block.scores, block.context

    def padded(product: ir.Node, position: int, axis: int) -> ir.Value:
        shape = fixed_shape(tensor := operand(product, position))
        after = [0] * len(shape)
        after[axis] = value - (shape[axis] or 0)
        return new.pad(tensor, [0] * len(shape), after)

    result = new.copy(context, context.inputs[0], padded(context, 1, -1))
    if (size := _head_sizes(block)[1] or 0) != value:
        result = new.crop(result, {-1: (0, size)})
    new.substitute(context.outputs[0], result)
    new.substitute(
        scores.outputs[0], new.copy(scores, padded(scores, 0, -1), padded(scores, 1, -2))
    )


def _block(node: ir.Node) -> AttentionBlock | None:
    block = attention_at(node) if is_op(node, "Softmax") else None
    operands = block.operands if block else ()
    return block if all(len(fixed_shape(each)) > 1 for each in operands) else None


def _head_sizes(block: AttentionBlock) -> tuple[int | None, int | None]:
    """The query's and the value's."""
    size = known_size(block.scores.inputs[0], -1)
    is_keys = size == known_size(block.scores.inputs[1], -2)
    return size if is_keys else None, known_size(block.context.inputs[1], -1)
