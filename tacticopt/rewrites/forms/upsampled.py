"""Nearest upsampling and the convolution after it, as one convolution at the low resolution.

Taps that would read copies of one pixel are added up, for each phase, and the large input is
never written.
"""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import Convolution, Pattern, convolution
from tacticopt.rewrites.forms.parts.layout import Layout, fixed_shape
from tacticopt.rewrites.forms.parts.polyphase import polyphase
from tacticopt.rewrites.match.patterns import attribute, made_by, operand, small_constant

# The ways of rounding under which a whole factor repeats each pixel.
_REPEATING = {
    ("asymmetric", "floor"),
    *(
        (coordinates, rounding)
        for coordinates in ("half_pixel", "pytorch_half_pixel")
        for rounding in ("round_prefer_floor", "round_prefer_ceil")
    ),
}


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    resize = made_by(conv.source, "Resize") if conv else None
    if not (conv and resize and all(axis.stride == 1 for axis in conv.axes)):
        return ()
    return (1,) if _factors(resize) else ()


def neighbours(node: ir.Node) -> list[ir.Node]:
    return list(filter(None, [operand(node, 0).producer()]))


def apply(node: ir.Node, value: int) -> None:
    (resize,), patterns = neighbours(node), []
    conv = convolution(node).reading(operand(resize, 0))
    for axis, factor in zip(conv.axes, _factors(resize), strict=True):
        fine = axis.in_blocks(factor)
        reads = tuple((phase, offset // factor, tap) for phase, offset, tap in fine.reads)
        patterns.append(Pattern(factor, 1, reads, (factor, fine.scaling[1], 1)))
    new = Layout(node, resize)
    new.substitute(node.outputs[0], polyphase(new, conv, patterns))


def _factors(resize: ir.Node) -> list[int]:
    """How often each pixel is repeated along each spatial axis. Empty for any other Resize."""
    rounding = (
        attribute(resize, "coordinate_transformation_mode", "half_pixel"),
        attribute(resize, "nearest_mode", "round_prefer_floor"),
    )
    is_nearest = attribute(resize, "mode", "nearest") == "nearest" and rounding in _REPEATING
    small, large = fixed_shape(operand(resize, 0)), fixed_shape(resize.outputs[0])
    if not is_nearest or "axes" in resize.attributes or len(small) != len(large):
        return []
    given = small_constant([*resize.inputs, None, None][2])
    scales = given.tolist() if given is not None else []
    if not scales and small[:2] == large[:2] and all([*small, *large]):
        scales = [(after or 0) / (before or 1) for before, after in zip(small, large, strict=True)]
    is_whole = scales[:2] == [1, 1] and all(s == int(s) for s in scales) and max(scales) > 1
    return [int(scale) for scale in scales[2:]] if is_whole else []
