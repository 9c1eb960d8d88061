"""Attention simplification: remove what exporters put between an attention block's two MatMuls.

PyTorch's exporters spell scaled_dot_product_attention with a key transposed in three steps, a scale
on both the query and the key, a mask even where it hides nothing, and a guard against NaN. Each
costs kernels, or keeps TensorRT from fusing the block into one.
"""

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.attention import AttentionBlock, attention_blocks
from tacticopt.rewrites.match.editing import Replacement, bypass, infer_shapes
from tacticopt.rewrites.match.patterns import attribute, constant, made_by, operand, unscaled


def matches(model: ir.Model) -> bool:
    return any(
        block.nan_guard or _scales(block) or _key_in_three_steps(_bare(block.key))
        for block in attention_blocks(model)
    )


def apply(model: ir.Model, request: Request) -> None:
    if any(attention_blocks(model)):
        infer_shapes(model)
    for block in attention_blocks(model):
        masks = [add for add in block.masks if not _drop_if_zero(add, block)]
        _move_guard(block, may_be_needed=bool(masks))
        _transpose_key_once(_bare(block.key))
        _scale_once(block)


def _bare(value: ir.Value) -> ir.Value:
    return unscaled(value)[0]


def _scales(block: AttentionBlock) -> list[ir.Node]:
    return [node for value in block.scores.inputs if value for node in unscaled(value)[2]]


def _drop_if_zero(add: ir.Node, block: AttentionBlock) -> bool:
    for scores, mask in (add.inputs, add.inputs[::-1]):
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


def _key_in_three_steps(key: ir.Value) -> list[ir.Node]:
    """Reshape to three axes, Transpose of the last two, Reshape back."""
    back = made_by(key, "Reshape")
    swap = made_by(back.inputs[0], "Transpose") if back else None
    flat = made_by(swap.inputs[0], "Reshape") if swap else None
    if back and swap and flat and tuple(attribute(swap, "perm", ())) == (0, 2, 1):
        return [back, swap, flat]
    return []


def _transpose_key_once(key: ir.Value) -> None:
    if not (steps := _key_in_three_steps(key)):
        return
    source = operand(steps[-1], 0)
    before, flat, after = source.shape, steps[-1].outputs[0].shape, key.shape
    if before is None or flat is None or after is None or len(before) != 4 or len(after) != 4:
        return
    _, heads, tokens, size = before
    if before.has_unknown_dim() and not all(isinstance(dim, int) for dim in (heads, tokens, size)):
        return
    if list(flat[1:]) != [tokens, size] or list(after[1:]) != [heads, size, tokens]:
        return
    new, order = Replacement(*steps), [0, 1, 3, 2]
    if (earlier := made_by(source, "Transpose")) and (first := attribute(earlier, "perm")):
        source, order = operand(earlier, 0), [first[axis] for axis in order]
    new.substitute(key, new.add("Transpose", source, perm=order))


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
