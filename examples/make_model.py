"""Write a small image classifier with random weights, to try tacticopt on.

Usage: python examples/make_model.py [OUTPUT.onnx]
"""

import sys
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

WIDTHS = (3, 32, 64, 128)
CLASSES = 10


def make_model() -> onnx.ModelProto:
    random = np.random.default_rng(0)
    nodes, weights = [], []

    def weight(name: str, *shape: int) -> str:
        values = random.normal(0, np.sqrt(2 / np.prod(shape[1:])), shape)
        weights.append(numpy_helper.from_array(values.astype(np.float32), name))
        return name

    def layer(operator: str, inputs: list[str], name: str, **attributes: object) -> str:
        nodes.append(helper.make_node(operator, inputs, [name], name, **attributes))
        return name

    def convolution(source: str, name: str, before: int, after: int, stride: int) -> str:
        kernel = weight(f"{name}.weight", after, before, 3, 3)
        return layer("Conv", [source, kernel], name, pads=[1] * 4, strides=[stride] * 2)

    features = "image"
    for stage in range(1, len(WIDTHS)):
        before, width = WIDTHS[stage - 1 : stage + 1]
        down = convolution(features, f"down{stage}", before, width, stride=2)
        down = layer("Relu", [down], f"relu{stage}")
        mixed = convolution(down, f"mix{stage}", width, width, stride=1)
        features = layer("Relu", [layer("Add", [down, mixed], f"sum{stage}")], f"block{stage}")
    pooled = layer("Flatten", [layer("GlobalAveragePool", [features], "pool")], "flat")
    layer("Gemm", [pooled, weight("head.weight", CLASSES, WIDTHS[-1])], "logits", transB=1)

    graph = helper.make_graph(
        nodes,
        "small_classifier",
        [helper.make_tensor_value_info("image", TensorProto.FLOAT, [1, 3, 96, 96])],
        [helper.make_tensor_value_info("logits", TensorProto.FLOAT, [1, CLASSES])],
        weights,
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)


if __name__ == "__main__":
    default = Path(__file__).with_name("classifier.onnx")
    onnx.save(make_model(), sys.argv[1] if len(sys.argv) > 1 else default)
