"""Sub-pixel convolution: replace ConvTranspose with a 1x1 Conv and DepthToSpace.

Where the kernel is as large as the stride, the patches do not overlap. Each input pixel then gives
one block of output pixels, which is a 1x1 convolution to stride x stride times the channels.
"""

from collections.abc import Iterator

import numpy as np
import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.rewrites.match.editing import Replacement
from tacticopt.rewrites.match.linear_layers import LinearLayer, linear_layers
from tacticopt.rewrites.match.patterns import attribute, only_reader

# Applied before DepthToSpace, these fuse with the convolution.
_ACTIVATIONS = ("HardSigmoid", "HardSwish", "LeakyRelu", "Relu", "Sigmoid", "Tanh")


def matches(model: ir.Model) -> bool:
    return any(_upsamplers(model))


def apply(model: ir.Model, request: Request) -> None:
    for layer in _upsamplers(model):
        node, (inputs, _, block, _) = layer.node, layer.weight_shape
        activation = only_reader(node.outputs[0], *_ACTIVATIONS)
        new = Replacement(node, *filter(None, [activation]))
        # DepthToSpace reads the channels as row, column, output channel.
        kernel = layer.weight.numpy().transpose(2, 3, 1, 0).reshape(-1, inputs, 1, 1)
        operands = new.constant(kernel), new.constant(np.tile(layer.read_bias(), block * block))
        deep = new.add("Conv", node.inputs[0], *operands, heir_of=node, kernel_shape=[1, 1])
        if activation:
            deep = new.copy(activation, deep)
        result = new.add("DepthToSpace", deep, blocksize=block)
        new.substitute((activation or node).outputs[0], result)


def _upsamplers(model: ir.Model) -> Iterator[LinearLayer]:
    for layer in linear_layers(model, "ConvTranspose"):
        node, kernel = layer.node, layer.weight_shape[2:]
        is_plain = (
            attribute(node, "group", 1) == 1
            and set(attribute(node, "dilations", [1])) == {1}
            and not any([*attribute(node, "pads", ()), *attribute(node, "output_padding", ())])
            and "output_shape" not in node.attributes
        )
        if is_plain and kernel == (kernel[0],) * 2 == tuple(attribute(node, "strides", ())):
            yield layer
