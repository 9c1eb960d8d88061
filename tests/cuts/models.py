"""Small models with something to cut at, and running the pieces of a cut one after another."""

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper

from tests import cases
from tests.cases import BOOL, FLOAT, INT64, constant, node, value, weight


def chain(rng, names=("a", "b")):
    """`a` skips past `b`, and the input `gain` past both."""
    a, b = names
    nodes = [
        node("MatMul", ["x", "w1"], a),
        node("MatMul", [a, "w2"], b),
        node("Relu", [b], "c"),
        node("MatMul", ["c", "w3"], "d"),
        node("Add", ["d", a], "e"),
        node("Mul", ["e", "gain"], "y"),
        node("Softmax", ["c"], "side"),
    ]
    inputs = [value("x", ["batch", 40]), value("gain", [1])]
    outputs = [value("y", ["batch", 40]), value("side", ["batch", 40])]
    return cases.model(nodes, inputs, outputs, [weight(rng, f"w{n}", (40, 40)) for n in (1, 2, 3)])


def detector(rng):
    nodes = [
        node("Conv", ["image", "kernel"], "map", strides=[8, 8]),
        node("Reshape", ["map", "rows"], "cells"),
        node("Sigmoid", ["cells"], "unit"),
        helper.make_node("Split", ["unit", "parts"], ["corners", "scores"], axis=1),
        node("Transpose", ["corners"], "boxes", perm=[0, 2, 1]),
        node("NonMaxSuppression", ["boxes", "scores", "most", "overlap"], "picked"),
        node("Gather", ["picked", "column"], "indexes", axis=1),
        node("Gather", ["boxes", "indexes"], "found", axis=1),
    ]
    stored = [weight(rng, "kernel", (5, 3, 8, 8), 0.1), constant("overlap", [0.5])]
    numbers = {"rows": [1, 5, 16], "parts": [4, 1], "most": [5], "column": 2}
    stored += [constant(name, data, np.int64) for name, data in numbers.items()]
    return cases.model(
        nodes, [value("image", [1, 3, 32, 32])], [value("found", [1, "n", 4])], stored
    )


def voice(rng):
    """Like Piper: values and chance decide a length, then noise is added, and the work follows."""
    nodes = [
        node("RandomNormalLike", ["x"], "jitter"),
        node("Add", ["x", "jitter"], "shaken"),
        node("Greater", ["shaken", "floor"], "is_kept"),
        node("NonZero", ["is_kept"], "places"),
        node("Squeeze", ["places", "first"], "frames"),
        node("Gather", ["table", "frames"], "means"),
        node("RandomNormalLike", ["means"], "noise"),
        node("Add", ["means", "noise"], "latents"),
        node("MatMul", ["latents", "w1"], "hidden"),
        node("Tanh", ["hidden"], "bent"),
        node("MatMul", ["bent", "w2"], "sound"),
    ]
    stored = [weight(rng, "table", (256, 32)), weight(rng, "w1", (32, 256))]
    stored += [
        weight(rng, "w2", (256, 8)),
        constant("floor", -0.5),
        constant("first", [0], "int64"),
    ]
    return cases.model(nodes, [value("x", ["tokens"])], [value("sound", ["length", 8])], stored)


def branching(rng):
    """The branches read `a` and a weight from outside, and a local function makes `a`."""

    def branch(operator):
        inner = node(operator, ["a", "shift"], f"by_{operator}")
        return helper.make_graph([inner], operator, [], [value(f"by_{operator}", [2, 4])])

    nodes = [
        helper.make_node("Twice", ["x"], ["a"], domain="local"),
        node("Relu", ["a"], "b"),
        node("If", ["flag"], "c", then_branch=branch("Add"), else_branch=branch("Sub")),
        node("Mul", ["b", "c"], "y"),
    ]
    inputs = [value("x", [2, 4]), value("flag", [], BOOL)]
    model = cases.model(nodes, inputs, [value("y", [2, 4])], [weight(rng, "shift", (4,))])
    body = [node("Add", ["p", "p"], "q")]
    model.functions.append(
        helper.make_function("local", "Twice", ["p"], ["q"], body, model.opset_import)
    )
    model.opset_import.append(helper.make_opsetid("local", 1))
    return model


def with_plugin(rng):
    """Two operators that nothing here knows, one after the other."""
    model = chain(rng)
    model.graph.node.append(
        helper.make_node("EfficientNMS_TRT", ["y", "side"], ["z"], domain="trt")
    )
    model.graph.node.append(helper.make_node("Mystery", ["d"], ["other"], domain="acme"))
    del model.graph.output[:]
    model.graph.output.extend([value("z", ["n"], INT64), value("other", ["n"], FLOAT)])
    model.opset_import.extend(helper.make_opsetid(domain, 1) for domain in ("trt", "acme"))
    return model


def only_nonzero(rng):
    return cases.model(
        [node("NonZero", ["x"], "z")], [value("x", [4])], [value("z", [1, "n"], INT64)]
    )


def padded_with_zeros(rng):
    """As in Piper's flow. TensorRT-RTX builds it only without the addition."""
    nodes = [
        node("Conv", ["x", "kernel", "bias"], "convolved"),
        node("Shape", ["convolved"], "shape"),
        node("ConstantOfShape", ["shape"], "zeros", value=constant("", [0])),
        node("Add", ["convolved", "zeros"], "sum"),
        node("Tanh", ["sum"], "y"),
        node("NonZero", ["y"], "z"),
    ]
    stored = [weight(rng, "kernel", (32, 32, 5)), weight(rng, "bias", (32,))]
    return cases.model(
        nodes, [value("x", [1, 32, "length"])], [value("z", [3, "n"], INT64)], stored
    )


def selected(rng, by):
    """Made-up inputs have no zero among the floats, and one id all along."""
    picks = {
        "NonZero": [
            node("NonZero", ["keep"], "places"),
            node("Squeeze", ["places", "zero"], "ids"),
        ],
        "Unique": [node("Unique", ["keep"], "ids")],
    }
    nodes = [*picks[by], node("Gather", ["x", "ids"], "kept"), node("MatMul", ["kept", "w"], "y")]
    inputs = [value("x", ["n", 16]), value("keep", ["n"], FLOAT if by == "NonZero" else INT64)]
    stored = [weight(rng, "w", (16, 16)), constant("zero", [0], "int64")]
    return cases.model(nodes, inputs, [value("y", ["k", 16])], stored)


def thresholded(rng):
    model = chain(rng)
    model.graph.node.extend(
        [node("Greater", ["y", "gain"], "is_on"), node("NonZero", ["is_on"], "z")]
    )
    del model.graph.output[:]
    model.graph.output.append(value("z", [2, "n"], INT64))
    return model


def with_strings(rng):
    model = chain(rng)
    model.graph.node.append(node("Cast", ["y"], "words", to=TensorProto.STRING))
    model.graph.output.append(value("words", ["batch", 40], TensorProto.STRING))
    return model


def run(path, arrays):
    """The arrays, with the model's outputs. A random node draws by its name's seed."""
    model = onnx.load(path)
    onnx.checker.check_model(model)
    for each in (each for each in model.graph.node if each.op_type.startswith("Random")):
        each.attribute.append(helper.make_attribute("seed", float(len(each.name))))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    made = session.run(None, {each.name: arrays[each.name] for each in session.get_inputs()})
    return arrays | dict(zip([each.name for each in session.get_outputs()], made, strict=True))


def joined(remainder, engine, arrays):
    if "before" in remainder:
        arrays = run(remainder["before"], arrays)
    arrays = arrays | engine({spec.name: arrays[spec.name] for spec in engine.inputs})
    return run(remainder["after"], arrays) if "after" in remainder else arrays
