"""The polyphase convolution, which several forms share.

Whatever repeats along each axis is a convolution of stride 1 between two shuffles: the inputs of
one step move into the channels, and the channels of the result spread out over one period.
"""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Axis, Convolution, Pattern
from tacticopt.rewrites.forms.parts.layout import Layout, Size

# A dynamic size is stood in for by each remainder after so many steps.
_MANY_STEPS = 1 << 16


def polyphase(new: Layout, conv: Convolution, patterns: Sequence[Pattern]) -> ir.Value:
    rank = len(patterns)
    sizes: dict[str, Size] = {
        "batch": new.size_of(conv.source, 0),
        "in": conv.groups * conv.inputs,
        "out": conv.groups * conv.outputs,
    }
    axes, filling, bounds = [], [], {}
    for at, (axis, pattern) in enumerate(zip(conv.axes, patterns, strict=True)):
        size = new.size_of(conv.source, 2 + at)
        blocked, is_exact = _in_steps(new, axis, pattern)
        axes.append(blocked)
        sizes[f"step{at}"], sizes[f"phase{at}"] = pattern.step, pattern.period
        sizes[f"steps{at}"] = steps = new.blocks(size, pattern.step)
        gained = blocked.before + blocked.after - blocked.kernel + 1
        sizes[f"periods{at}"] = new.compute("Add", steps, gained)
        whole = new.compute("Mul", steps, pattern.step)
        filling.append(new.compute("Sub", whole, size) if pattern.step > 1 else 0)
        if not is_exact:
            bounds[2 + at] = pattern.skipped, pattern.end(new, size)

    def shuffled(channels: str, inner: str, outer: str) -> list[list[list[str]]]:
        """The axes of a tensor as it lies in space, and with each block in its channels."""
        block = [f"{inner}{at}" for at in range(rank)]
        # With channels last, as TensorRT keeps them, the first order moves nothing along a row.
        deep = [*block, channels] if conv.groups == 1 else [channels, *block]
        return [
            [["batch"], [channels], *([f"{outer}{at}", block[at]] for at in range(rank))],
            [["batch"], deep, *([f"{outer}{at}"] for at in range(rank))],
        ]

    source = new.pad(conv.source, [0] * (2 + rank), [0, 0, *filling])
    spatial, deep = shuffled("in", "step", "steps")
    source = new.rearrange_map(source, spatial, deep, sizes)
    result = conv.written(new, source, *_weight_and_bias(conv, patterns, axes), axes)
    spatial, deep = shuffled("out", "phase", "periods")
    return new.crop(new.rearrange_map(result, deep, spatial, sizes), bounds)


def _in_steps(new: Layout, axis: Axis, pattern: Pattern) -> tuple[Axis, bool]:
    """The axis of the new convolution, and whether that gives just the outputs that are wanted."""
    step, period = pattern.step, pattern.period
    before = max(0, -(pattern.first // step))
    ahead = max(0, pattern.last // step)
    if axis.size and axis.size <= step and pattern.end(new, axis.size) in range(period + 1):
        # One block is the whole axis, and all around it is padding.
        before = ahead = 0
    kernel = before + ahead + 1
    sizes = [axis.size] if axis.size else range(_MANY_STEPS * step, (_MANY_STEPS + 1) * step)
    ends = [(-(-size // step), pattern.end(new, size)) for size in sizes]
    counts = [(steps + before - kernel + 1, end) for steps, end in ends if isinstance(end, int)]
    after = max(0, *(-(-end // period) - periods for periods, end in counts))
    is_exact = not pattern.skipped and all((n + after) * period == end for n, end in counts)
    return Axis(None, kernel, 1, 1, before, after), is_exact


def _weight_and_bias(
    conv: Convolution, patterns: Sequence[Pattern], axes: Sequence[Axis]
) -> tuple[np.ndarray, np.ndarray]:
    pairs = list(zip(patterns, axes, strict=True))
    spans = [range(-a.before * p.step, (a.kernel - a.before) * p.step) for p, a in pairs]
    weight = conv.spread_weight(patterns, spans)
    weight = weight.reshape(
        *weight.shape[:3], *(size for p, a in pairs for size in (p.period, a.kernel, p.step))
    )
    phases, taps, steps = (range(first, weight.ndim, 3) for first in (3, 4, 5))
    bias = conv.layer.read_bias()
    count = int(np.prod([pattern.period for pattern in patterns]))
    if conv.groups == 1:
        weight, bias = weight.transpose(0, *phases, 1, *steps, 2, *taps), np.tile(bias, count)
    else:
        weight, bias = weight.transpose(0, 1, *phases, 2, *steps, *taps), bias.repeat(count)
    return weight.reshape(conv.groups, count * conv.outputs, -1, *(a.kernel for a in axes)), bias
