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
from tacticopt.rewrites.match.patterns import constant, operand, unscaled


def matches(model: ir.Model) -> bool:
    return any(block.nan_guard or _scales(block) for block in attention_blocks(model))


def apply(model: ir.Model, request: Request) -> None:
    for block in attention_blocks(model):
        masks = [add for add in block.masks if not _drop_if_zero(add)]
        _move_guard(block, may_be_needed=bool(masks))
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


def _move_guard(block: AttentionBlock, may_be_needed: bool) -> None:
    """A row that is masked wholly is NaN wholly, so the guard can as well follow the MatMul."""
    if not block.nan_guard:
        return
    is_nan, where = block.nan_guard
    new = Replacement(block.context, is_nan, where)
    result = new.copy(block.context, block.softmax.outputs[0], block.context.inputs[1])
    if may_be_needed:
        result = new.add("Where", new.add("IsNaN", result), where.inputs[1], result)
    new.substitute(block.context.outputs[0], result)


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
