"""Attention simplification: remove what exporters put between an attention block's two MatMuls.

PyTorch's exporters spell scaled_dot_product_attention with a scale on both the query and the key, a
mask even where it hides nothing, and a guard against NaN. Each costs kernels, or keeps TensorRT
from fusing the block into one.
"""

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.attention import AttentionBlock, attention_blocks
from tacticopt.rewrites.match.editing import Replacement, bypass
from tacticopt.rewrites.match.patterns import (
    constant,
    only_reader,
    operand,
    order_of,
    sizes_of,
    unscaled,
)


def matches(model: ir.Model) -> bool:
    return any(block.nan_guard or _scales(block) for block in attention_blocks(model))


def apply(model: ir.Model, request: Request) -> None:
    for block in attention_blocks(model):
        masks = [add for add in block.masks if not _drop_if_zero(add)]
        _move_guard(block, masks)
        _scale_once(block)


def _scales(block: AttentionBlock) -> list[ir.Node]:
    return [node for value in block.scores.inputs if value for node in unscaled(value)[2]]


def _drop_if_zero(add: ir.Node) -> bool:
    for scores, mask in (add.inputs, add.inputs[::-1]) if add.op_type == "Add" else ():
        tensor, shape = constant(mask), scores.shape if scores else None
        # The mask must not be what gives the scores their batch or their heads.
        keeps_shape = shape is not None and shape == add.outputs[0].shape
        if scores and tensor and keeps_shape and not tensor.numpy().any():
            bypass(add, scores)
            return True
    return False


def _move_guard(block: AttentionBlock, masks: list[ir.Node]) -> None:
    """A row that is masked wholly is NaN wholly, so the guard can as well follow the MatMul.

    Where that holds for all heads at once, it can follow the output projection too. There it joins
    the normalization's kernel, and needs none of its own.
    """
    if not block.nan_guard:
        return
    is_nan, where = block.nan_guard
    block.context.replace_input_with(0, block.softmax.outputs[0])
    if masks:
        last = (_hides_all_heads(block, masks) and _projection_of(block)) or block.context
        new = Replacement(last, is_nan, where)
        result = new.copy(last, *last.inputs)
        result.type, result.shape = last.outputs[0].type, last.outputs[0].shape
        guarded = new.add("Where", new.add("IsNaN", result), where.inputs[1], result)
        new.substitute(last.outputs[0], guarded)


def _hides_all_heads(block: AttentionBlock, masks: list[ir.Node]) -> bool:
    scores = {node.outputs[0] for node in (block.scores, *block.steps)}
    shapes = (sizes_of(value) for node in masks for value in node.inputs if value not in scores)
    is_reshaped = any(node.op_type == "Reshape" for node in block.steps)
    return not is_reshaped and all(s is not None and s[-3:-2] in ((), (1,)) for s in shapes)


def _projection_of(block: AttentionBlock) -> ir.Node | None:
    """The MatMul with weights, each of whose rows is the heads of one query."""
    context = block.context.outputs[0]
    transpose = only_reader(context, "Transpose", but_for_shape=True)
    if not (transpose and (order_of(transpose) or [])[2:] == [1, 3]):
        return None
    reshape = only_reader(transpose.outputs[0], "Reshape", but_for_shape=True)
    product = reshape and only_reader(reshape.outputs[0], "MatMul")
    weight = product and constant(product.inputs[1])
    heads, size = (sizes_of(context) or (0,) * 4)[1::2]
    width = heads * size if isinstance(heads, int) and isinstance(size, int) else 0
    return product if weight and len(weight.shape) == 2 and weight.shape[0] == width else None


def _scale_once(block: AttentionBlock) -> None:
    """On the scores, where the fused kernel applies it for nothing."""
    (query, first, _), (key, second, _) = (unscaled(operand(block.scores, n)) for n in (0, 1))
    dtype = block.scores.outputs[0].dtype
    if not (scales := _scales(block)) or dtype is None:
        return
    new = Replacement(block.scores, *scales)
    factor = new.constant(np.array(first * second, dtype.numpy()))
    new.substitute(
        block.scores.outputs[0], new.add("Mul", new.copy(block.scores, query, key), factor)
    )
