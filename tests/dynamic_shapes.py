"""Models whose dynamic dimensions are hard to size: caches, formulas, layouts and strides."""

import numpy as np
from onnx import helper

from tests.cases import FLOAT, INT64, constant, model, node, value, weight


def decoder(rng, new="new", old="past", total="past + new"):
    """One attention head with a cache, whose mask covers the cache and the new tokens."""
    return model(
        [
            node("MatMul", ["x", "w"], "query"),
            node("Concat", ["cache", "query"], "present", axis=1),
            node("Cast", ["mask"], "keep", to=FLOAT),
            node("Sub", ["keep", "one"], "drop"),
            node("Mul", ["drop", "penalty"], "bias"),
            node("Transpose", ["present"], "columns", perm=[0, 2, 1]),
            node("MatMul", ["query", "columns"], "scores"),
            node("Add", ["scores", "bias"], "masked"),
            node("Softmax", ["masked"], "attention", axis=-1),
            node("MatMul", ["attention", "present"], "y"),
        ],
        [value("x", [1, new, 16]), value("cache", [1, old, 16]), value("mask", [1, total], INT64)],
        [value("y", [1, new, 16]), value("present", [1, "present", 16])],
        [weight(rng, "w", (16, 16), std=0.1), constant("one", 1.0), constant("penalty", 1e4)],
    )


def optimum_decoder(rng):
    """The mask's name holds only for one new token."""
    return decoder(rng, "sequence_length", "past_sequence_length", "past_sequence_length + 1")


def nameless_decoder(rng):
    return decoder(rng, None, None, None)


def _convolution(rng, dims, kernel, before=()):
    nodes = [*before, node("Conv", [before[-1].output[0] if before else "x", "w"], "y")]
    return model(
        nodes, [value("x", dims)], [value("y", [None] * len(dims))], [weight(rng, "w", kernel)]
    )


def channels_last(rng):
    to_nchw = node("Transpose", ["x"], "nchw", perm=[0, 3, 1, 2])
    return _convolution(rng, [None] * 4, (2, 5, 3, 3), [to_nchw])


def signal(rng):
    return _convolution(rng, ["batch", "channels", "samples"], (2, 80, 400))


def volume(rng):
    return _convolution(rng, ["batch", "c", "d", "h", "w"], (2, 1, 3, 3, 3))


def skip_connection(rng):
    """The two paths meet only on sizes that are multiples of 5 times 9."""
    return model(
        [
            node("MaxPool", ["x"], "small", kernel_shape=[5, 5], strides=[5, 5]),
            node("Conv", ["small", "w"], "tiny", strides=[9, 9]),
            node("Resize", ["tiny", "", "scales"], "large"),
            node("Add", ["x", "large"], "y"),
        ],
        [value("x", [1, 2, "h", "w"])],
        [value("y", [1, 2, "h", "w"])],
        [weight(rng, "w", (2, 2, 1, 1)), constant("scales", [1, 1, 45, 45])],
    )


def flattened(rng):
    """The classifier fixes the picture's size, which no layer states."""
    return model(
        [
            node("Conv", ["x", "k"], "map"),
            node("Flatten", ["map"], "flat"),
            node("Gemm", ["flat", "w"], "y"),
        ],
        [value("x", [1, 1, "h", "w"])],
        [value("y", [1, 2])],
        [weight(rng, "k", (1, 1, 3, 3)), weight(rng, "w", (21 * 21, 2))],
    )


def short_position_table(rng):
    return model(
        [
            node("Shape", ["x"], "length", start=1, end=2),
            node("Slice", ["table", "zero", "length"], "positions"),
            node("Add", ["x", "positions"], "y"),
        ],
        [value("x", [1, "tokens", 4])],
        [value("y", [1, "tokens", 4])],
        [weight(rng, "table", (20, 4)), constant("zero", [0], np.int64)],
    )


def foreign(domain, operator, **attributes):
    """A case with one operator from outside ONNX's standard."""

    def custom(rng):
        nodes = [node("Relu", ["x"], "r"), node(operator, ["r"], "y", domain=domain, **attributes)]
        result = model(nodes, [value("x", [1, 4])], [value("y", [1, 4])])
        result.opset_import.extend([helper.make_opsetid(domain, 1)] if domain else [])
        return result

    return custom
