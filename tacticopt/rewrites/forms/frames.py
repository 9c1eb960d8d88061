"""A 3-D convolution as a 2-D one, for which TensorRT has more kernels.

Value 1 makes each frame a sample of the batch, with the frames that it reads side by side in the
channels. Value 2 is for a kernel along time alone, to which a frame is one long row.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import POINT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import END, Layout, Size

_AS_SAMPLES, _AS_ROWS = 1, 2


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or len(conv.axes) != 3:
        return ()
    is_temporal = all(a.kernel == a.stride == 1 and a.before == a.after == 0 for a in conv.axes[1:])
    return (_AS_ROWS,) if is_temporal else (_AS_SAMPLES,)


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    sizes: dict[str, Size] = {"batch": new.size_of(conv.source, 0), "group": conv.groups}
    sizes |= {"in": conv.inputs, "out": conv.groups * conv.outputs, "tap": conv.axes[0].kernel}
    for at, (label, axis) in enumerate(zip("thw", conv.axes, strict=True)):
        sizes[label] = new.size_of(conv.source, 2 + at)
        sizes[label.upper()] = axis.in_blocks(1).end(new, sizes[label])
    result, flat = (_as_rows if value == _AS_ROWS else _as_samples)(new, conv, sizes)
    solid = [["batch"], ["out"], ["T"], ["H"], ["W"]]
    new.substitute(node.outputs[0], new.rearrange(result, flat, solid, sizes))


def _as_rows(
    new: Layout, conv: Convolution, sizes: dict[str, Size]
) -> tuple[ir.Value, list[list[str]]]:
    outer = [["batch"], ["group", "in"], ["t"]]
    source = new.rearrange(conv.source, [*outer, ["h"], ["w"]], [*outer, ["h", "w"]], sizes)
    weight, axes = conv.read_weight()[..., 0], [conv.axes[0], POINT]
    result = conv.written(new, source, weight, conv.layer.read_bias(), axes)
    return result, [["batch"], ["out"], ["T"], ["H", "W"]]


def _as_samples(
    new: Layout, conv: Convolution, sizes: dict[str, Size]
) -> tuple[ir.Value, list[list[str]]]:
    time = conv.axes[0]
    source = new.pad(conv.source, [0, 0, time.before, 0, 0], [0, 0, time.after, 0, 0])
    if (time.kernel, time.stride) != (1, 1):
        taps = []
        for start in range(0, time.reach, time.dilation):
            end = start + 1 - time.reach or END
            bounds = ([start], [end], [2], [time.stride])
            taps.append(new.add("Slice", source, *map(new.integers, bounds)))
        source = new.add("Concat", *taps, axis=1)
    source = new.rearrange(
        source,
        [["batch"], ["tap", "group", "in"], ["T"], ["h"], ["w"]],
        [["batch", "T"], ["group", "tap", "in"], ["h"], ["w"]],
        sizes,
    )
    weight = conv.read_weight().swapaxes(2, 3)
    weight = weight.reshape(conv.groups, conv.outputs, -1, *weight.shape[4:])
    result = conv.written(new, source, weight, conv.layer.read_bias(), conv.axes[1:])
    return result, [["batch", "T"], ["out"], ["H"], ["W"]]
