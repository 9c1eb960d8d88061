"""Random layers for the forms' contract. Each has a node called `layer`, and the input `x`."""

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from tacticopt.core.records.request import Request
from tacticopt.rewrites.forms.applying import forms_of, shaped_model


class Draft:
    def __init__(self, rng, channels, sizes):
        self.rng, self.nodes, self.weights, self.opset = rng, [], [], None
        self.shape = [int(rng.integers(1, 4)), channels, *map(int, sizes)]

    def stored(self, array):
        self.weights.append(numpy_helper.from_array(np.asarray(array), f"w{len(self.weights)}"))
        return self.weights[-1].name

    def noise(self, *shape):
        return self.stored(self.rng.standard_normal(shape).astype("f"))

    def add(self, operator, *inputs, name=None, **attributes):
        name = name or f"n{len(self.nodes)}"
        plain = {key: np.asarray(value).tolist() for key, value in attributes.items()}
        self.nodes.append(helper.make_node(operator, inputs, [f"{name}.y"], name, **plain))
        return f"{name}.y"

    def convolve(self, source, groups, outputs, kernel, name=None, operator="Conv", **attributes):
        inputs = self.shape[1] // groups
        rows = (groups * outputs, inputs) if operator == "Conv" else (groups * inputs, outputs)
        bias = [self.noise(groups * outputs)] if self.rng.random() < 0.7 else []
        operands = source, self.noise(*rows, *kernel), *bias
        return self.add(operator, *operands, name=name, group=groups, **attributes)

    def model(self, dynamic=(), opset=17):
        dims = [f"d{at}" if at in dynamic else size for at, size in enumerate(self.shape)]
        given = helper.make_tensor_value_info("x", TensorProto.FLOAT, dims)
        result = self.nodes[-1].output[0]
        made = helper.make_tensor_value_info(result, TensorProto.FLOAT, [None] * len(dims))
        graph = helper.make_graph(self.nodes, "layer", [given], [made], self.weights)
        return helper.make_model(
            graph, opset_imports=[helper.make_opsetid("", self.opset or opset)], ir_version=8
        )


def channels(rng):
    """Groups, and the inputs and outputs of each: dense, depthwise or grouped."""
    some = [int(count) for count in rng.integers(1, 6, 3)]
    return [(1, *some[1:]), (some[0] + 1, 1, 1), some][rng.integers(3)]


def geometry(rng, rank, most_stride=3):
    return rng.integers(1, 5, rank), {
        "strides": rng.integers(1, most_stride + 1, rank),
        "dilations": rng.choice([1, 1, 2, 3], rank),
        "pads": rng.integers(0, 4, 2 * rank),
    }


def convolution(rng):
    rank, (groups, inputs, outputs) = rng.integers(1, 4), channels(rng)
    kernel, attributes = geometry(rng, rank)
    draft = Draft(rng, groups * inputs, rng.integers(10, 16, rank))
    draft.convolve("x", groups, outputs, kernel, "layer", **attributes)
    return draft


def temporal(rng):
    (groups, inputs, outputs), (kernel, along) = channels(rng), geometry(rng, 1)
    draft = Draft(rng, groups * inputs, rng.integers(10, 16, 3))
    steps = {name: [along[name][0], 1, 1] for name in ("strides", "dilations")}
    pads = [along["pads"][0], 0, 0, along["pads"][1], 0, 0]
    draft.convolve("x", groups, outputs, [*kernel, 1, 1], "layer", pads=pads, **steps)
    return draft


def transposed(rng):
    rank, (groups, inputs, outputs) = rng.integers(1, 4), channels(rng)
    kernel, attributes = geometry(rng, rank, 4)
    attributes["output_padding"] = rng.integers(0, attributes["strides"])
    draft = Draft(rng, groups * inputs, rng.integers(7, 10, rank))
    draft.convolve("x", groups, outputs, 2 * kernel - 1, "layer", "ConvTranspose", **attributes)
    return draft


def upsampling(rng):
    rank, (groups, inputs, outputs) = rng.integers(1, 4), channels(rng)
    kernel, attributes = geometry(rng, rank, 1)
    draft = Draft(rng, groups * inputs, rng.integers(10, 13, rank))
    scales = np.array([1, 1, *rng.choice([1, 2, 2, 2, 3, 4, 1.5], rank)], "f")
    coordinates = rng.choice(["asymmetric", "half_pixel", "pytorch_half_pixel", "align_corners"])
    rounding = rng.choice(["floor", "floor", "round_prefer_floor", "round_prefer_ceil"])
    resized = draft.add(
        "Resize",
        *("x", draft.stored(np.zeros(0, "f")), draft.stored(scales)),
        coordinate_transformation_mode=coordinates,
        nearest_mode=rounding,
    )
    draft.convolve(resized, groups, outputs, kernel, "layer", **attributes)
    return draft


def branches(rng):
    rank, (groups, inputs, outputs) = rng.integers(1, 3), channels(rng)
    strides = rng.choice([1, 1, 2], rank)
    draft = Draft(rng, groups * inputs, rng.integers(6, 12, rank))
    terms = []
    for name, halves in (("layer", [2] * rank), *((None, rng.integers(0, 2, rank)) for _ in "ab")):
        halves, dilations = np.array(halves), rng.integers(1, 4, rank)
        attributes = {"strides": strides, "dilations": dilations, "pads": [*halves * dilations] * 2}
        terms.append(draft.convolve("x", groups, outputs, 2 * halves + 1, name, **attributes))
    terms += ["x"] if inputs == outputs and set(strides) == {1} else []
    terms += [draft.noise(groups * outputs, *[1] * rank)] if rng.random() < 0.5 else []
    terms += [draft.add("Relu", terms[1])] if rng.random() < 0.3 else []
    total, *rest = rng.permutation(terms).tolist()
    for term in rest:
        total = draft.add("Add", *rng.permutation([total, term]).tolist())
    return draft


def instance_norm(rng):
    rank, count = rng.integers(1, 3), int(rng.integers(1, 6))
    kernel, attributes = geometry(rng, rank)
    draft = Draft(
        rng, int(rng.integers(1, 3)), rng.integers(15, 25, rank) * (30 if rank < 2 else 1)
    )
    operands = draft.convolve("x", 1, count, kernel, **attributes), *map(draft.noise, [count] * 2)
    draft.add("InstanceNormalization", *operands, name="layer", epsilon=rng.choice([1e-5, 0.3]))
    return draft


def long_kernel(rng):
    """Along the last axis."""
    rank, (groups, inputs, outputs) = rng.integers(1, 3), channels(rng)
    kernel, attributes = geometry(rng, rank)
    kernel[-1], attributes["strides"][-1] = rng.integers(16, 20), 1
    draft = Draft(rng, groups * inputs, [11, rng.integers(60, 70)][-rank:])
    draft.convolve("x", groups, outputs, kernel, "layer", **attributes)
    return draft


def depthwise(rng):
    groups, kernel = int(rng.integers(2, 5)), rng.integers(6, 10, 2)
    draft = Draft(rng, groups, rng.integers(6, rng.choice([9, 20]), 2))
    draft.convolve("x", groups, rng.integers(1, 3), kernel, "layer", pads=rng.integers(2, 5, 4))
    return draft


def deep(rng):
    """Many channels in, and few out."""
    rank = rng.integers(1, 4)
    kernel, attributes = geometry(rng, rank, rng.choice([1, 1, 2]))
    kernel = np.minimum(kernel + 1, 3)
    draft = Draft(rng, 32 * -(-64 // int(kernel.prod())) + rng.choice([0, 0, 1]), [7] * rank)
    draft.shape[1] = int(draft.shape[1])
    scaled = draft.add("Mul", "x", draft.stored(np.float32(0.02)))
    draft.convolve(scaled, 1, rng.integers(1, 4), kernel, "layer", **attributes)
    return draft


def excitation(rng):
    rank = rng.integers(1, 4)
    draft = Draft(rng, int(rng.integers(1, 6)), [3] * rank)
    squeezed = draft.add("GlobalMaxPool", "x")
    result = draft.convolve(squeezed, 1, draft.shape[1], [1] * rank, "layer")
    gate = draft.add("Mul", draft.add("Sigmoid", result), result)
    gate = draft.add("Add", gate, draft.noise(*[1] * rng.integers(2)))
    gate = draft.convolve(gate, 1, draft.shape[1], [1] * rank) if rng.random() < 0.7 else gate
    draft.add("Add", draft.add("Mul", "x", gate), result)
    return draft


def mean(rng):
    draft = Draft(rng, int(rng.integers(1, 6)), rng.integers(20, 30, 2))
    draft.opset, axes = int(rng.choice([13, 18])), [[2, 3], [-1, -2], [1, 2]][rng.integers(3)]
    if rng.random() < 0.3:
        draft.add("GlobalAveragePool", "x", name="layer")
    elif draft.opset < 18:
        draft.add("ReduceMean", "x", name="layer", axes=axes)
    else:
        draft.add("ReduceMean", "x", draft.stored(axes), name="layer")
    return draft


def lstm(rng):
    """The first axis of `x` has the steps, and the second the samples."""
    draft, width = Draft(rng, int(rng.integers(1, 4)), [3]), int(rng.integers(1, 5))
    direction = str(rng.choice(["forward", "reverse", "bidirectional"]))
    ways = 1 + (direction == "bidirectional")
    weights = [draft.noise(ways, 4 * width, size) for size in (3, width)]
    bias = draft.noise(ways, 8 * width) if rng.random() < 0.7 else ""
    states = [draft.noise(ways, draft.shape[1], width) if rng.random() < 0.5 else "" for _ in "hc"]
    attributes = {"direction": direction, "hidden_size": width}
    sequence = draft.add("LSTM", "x", *weights, bias, "", *states, name="layer", **attributes)
    draft.nodes[-1].output.extend(["hidden", "cell"])
    total = draft.add("Add", draft.add("Add", sequence, "hidden"), "cell")
    draft.add("Reshape", total, draft.stored([0, 0, -1]))
    return draft


def attention(rng):
    """Of the tokens in `x`, with or without an axis for the heads."""
    draft = Draft(rng, int(rng.integers(2, 5)), rng.integers(2, 7, rng.integers(1, 3)))
    rank, size = len(draft.shape), int(rng.integers(1, 30))
    tokens = draft.add("Slice", "x", *(draft.stored([each]) for each in (0, 1, -1)))
    query, key, value = (
        draft.add("Sin", draft.add("Mul", tokens, draft.noise(each)))
        for each in (size, size, rng.choice([size, 2 * size]))
    )
    key = draft.add("Transpose", key, perm=[*range(rank - 2), rank - 1, rank - 2])
    scores = draft.add("Div", draft.add("MatMul", query, key), draft.stored(np.float32(3)))
    scores = draft.add("Add", scores, tokens) if rng.random() < 0.5 else scores
    draft.add("MatMul", draft.add("Softmax", scores, name="layer", axis=-1), value)
    return draft


KINDS = (
    *(
        convolution,
        temporal,
        transposed,
        upsampling,
        upsampling,
        branches,
        long_kernel,
        depthwise,
        deep,
    ),
    *(excitation, mean, instance_norm, attention, lstm),
)


def layer_with(name, folder):
    """The file of a layer that has this form, and the form with its first value."""
    rng, path = np.random.default_rng(0), folder / "layer.onnx"
    for kind in KINDS * 30:
        onnx.save(kind(rng).model(), path)
        for form in forms_of(shaped_model(path, Request()).graph.node("layer")):
            if form.startswith(f"{name}:"):
                return path, form
    raise AssertionError(f"no layer has the form {name}")
