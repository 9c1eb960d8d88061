"""A 3-D convolution along time alone as a 2-D one, to which a frame is one long row."""

from collections.abc import Sequence

import onnx_ir as ir

from tacticopt.rewrites.forms.parts.convolution import POINT, Convolution, convolution
from tacticopt.rewrites.forms.parts.layout import Layout, Size


def values(node: ir.Node) -> Sequence[int]:
    conv = Convolution.of(node)
    if not conv or len(conv.axes) != 3:
        return ()
    is_temporal = all(a.kernel == a.stride == 1 and a.before == a.after == 0 for a in conv.axes[1:])
    return (1,) if is_temporal else ()


def apply(node: ir.Node, value: int) -> None:
    conv, new = convolution(node), Layout(node)
    sizes: dict[str, Size] = {"batch": new.size_of(conv.source, 0)}
    sizes |= {"in": conv.groups * conv.inputs, "out": conv.groups * conv.outputs}
    sizes |= {label: new.size_of(conv.source, at) for at, label in enumerate("thw", 2)}
    sizes["T"] = conv.axes[0].in_blocks(1).end(new, sizes["t"])
    before, after = [["batch"], ["in"], ["t"]], [["batch"], ["out"], ["T"]]
    source = new.rearrange(conv.source, [*before, ["h"], ["w"]], [*before, ["h", "w"]], sizes)
    weight, axes = conv.read_weight()[..., 0], [conv.axes[0], POINT]
    result = conv.written(new, source, weight, conv.layer.read_bias(), axes)
    solid = new.rearrange(result, [*after, ["h", "w"]], [*after, ["h"], ["w"]], sizes)
    new.substitute(node.outputs[0], solid)
