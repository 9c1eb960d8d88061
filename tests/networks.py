"""Small models for the rewrites and the stages that use them."""

import numpy as np
import onnx

from tests.cases import constant, model, node, value, weight


def save(built, folder, name="network"):
    onnx.save(built, path := folder / f"{name}.onnx")
    return path


def fragile_chain(length=12, fragile=7):
    """One product cancels nearly all of its terms, so that FP16 fails well inside its range."""
    rng = np.random.default_rng(0)
    nodes, weights = [], []
    for index in range(length):
        matrix = np.linalg.qr(rng.normal(size=(32, 32)))[0]
        if index == fragile:
            # Weights of about 300 round to quarters in FP16. Their large parts cancel.
            matrix = np.concatenate([matrix / 2 + 300, matrix / 2 - 300])
            nodes.append(node("Concat", [f"t{index}"] * 2, "twice", axis=1))
        source = "twice" if index == fragile else f"t{index}"
        nodes.append(node("MatMul", [source, f"w{index}"], f"t{index + 1}"))
        weights.append(constant(f"w{index}", matrix.astype("f")))
    return model(nodes, [value("t0", [8, 32])], [value(f"t{length}", [8, 32])], weights)


def offset_chain(length=12, fragile=7):
    """FP16 fails in a sum, where TF32 in the convolutions does no harm."""
    rng = np.random.default_rng(0)
    nodes, weights, shape = [], [constant("offset", 1024)], [2, 32, 16, 16]
    for index in range(length):
        if index == fragile:
            nodes += [node("Add", [f"t{index}", "offset"], "raised")]
            nodes += [node("Abs", ["raised"], "kept"), node("Sub", ["kept", "offset"], "lowered")]
        source = "lowered" if index == fragile else f"t{index}"
        nodes.append(node("Conv", [source, f"w{index}"], f"t{index + 1}"))
        matrix = np.linalg.qr(rng.normal(size=(32, 32)))[0]
        weights.append(constant(f"w{index}", matrix[..., None, None]))
    return model(nodes, [value("t0", shape)], [value(f"t{length}", shape)], weights)


def residual_network(batch=4, outlier=1.0, seed=0):
    """A stem, two residual blocks and a head. `outlier` scales one channel of a block's middle."""
    rng = np.random.default_rng(seed)
    pads = {"pads": [1] * 4}
    nodes = [node("Conv", ["image", "w", "b"], "stem", strides=[2, 2], **pads)]
    nodes += [node("Relu", ["stem"], "a0")]
    weights = [weight(rng, "w", (16, 3, 3, 3), std=0.3), constant("b", np.full(16, 0.1, "f"))]
    for block in range(2):
        names = [f"{word}{block}" for word in ("a", "bias", "up", "middle", "down", "sum")]
        source, bias, up, middle, down, total = names
        scales = np.r_[outlier if block else 1.0, np.ones(15)].astype("f")
        first, second = rng.normal(0, 0.08, (2, 16, 16, 3, 3)).astype("f")
        weights += [constant(f"w_{up}", first * scales[:, None, None, None])]
        weights += [constant(f"w_{down}", second / scales[:, None, None])]
        nodes += [
            node("Identity", ["b"], bias),
            node("Conv", [source, f"w_{up}", bias], up, **pads),
            node("Relu", [up], middle),
            node("Conv", [middle, f"w_{down}"], down, **pads),
            node("Add", [down, source], total),
            node("Relu", [total], f"a{block + 1}"),
        ]
    nodes += [node("GlobalAveragePool", ["a2"], "pooled"), node("Flatten", ["pooled"], "flat")]
    nodes += [node("Gemm", ["flat", "w_head"], "logits", transB=1)]
    weights += [weight(rng, "w_head", (24, 16), std=0.3)]
    image, logits = value("image", [batch, 3, 16, 16]), value("logits", [batch, 24])
    return model(nodes, [image], [logits], weights)


def pictures(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 3, 16, 16)).astype("f")


def wide_product(operator="MatMul"):
    """Positive weights on positive inputs: each INT8 sum is in the millions."""
    rng = np.random.default_rng(0)
    weights = [constant("w", rng.uniform(0, 1e-3, (3072, 256)), np.float32)]
    weights += [constant("b", rng.normal(size=256), np.float32)] * (operator == "Gemm")
    product = node(operator, ["x", *(each.name for each in weights)], "y")
    tensors = [value("x", [256, 3072])], [value("y", [256, 256])]
    return model([product], *tensors, weights), [{"x": rng.random((256, 3072), np.float32)}]


def tokens(count, seed=0):
    return np.random.default_rng(seed).normal(size=(count, 8, 32)).astype("f")


def two_branches():
    """Rounding is coarsest in a branch that hardly counts. In the other, large terms cancel."""
    rng = np.random.default_rng(0)
    turns = [np.linalg.qr(rng.normal(size=(32, 32)))[0] for _ in range(6)]
    weights = [constant(f"w{n}", turn.astype("f")) for n, turn in enumerate(turns)]
    large = rng.normal(0, 1.5, (32, 32))
    weights += [
        constant("pair", np.vstack([turns[0] / 2 + large, turns[0] / 2 - large]).astype("f"))
    ]
    weights += [constant("faint", np.float32(1e-4))]
    nodes = [node("MatMul", ["x", "w1"], "a"), node("Concat", ["a", "a"], "twice", axis=2)]
    nodes += [node("MatMul", ["twice", "pair"], "cancelled"), node("MatMul", ["x", "w2"], "b")]
    nodes += [node("Mul", ["b", "b"], "square"), node("Mul", ["square", "square"], "spiky")]
    nodes += [node("MatMul", ["spiky", "w3"], "coarse"), node("Mul", ["coarse", "faint"], "quiet")]
    nodes += [node("MatMul", ["b", "w4"], "c"), node("Sum", ["cancelled", "quiet", "c"], "y")]
    return model(nodes, [value("x", [4, 8, 32])], [value("y", [4, 8, 32])], weights)


def attention_block(outlier=1.0):
    """`outlier` scales one channel of the projections' input, and their weights undo that."""
    rng = np.random.default_rng(0)
    gains = np.r_[outlier, np.ones(31)].astype("f")
    weights = [constant("gains", gains), constant("scale", np.float32(0.2))]
    weights += [
        constant(f"w_{name}", rng.normal(0, 0.2, (32, 32)).astype("f") / gains[:, None])
        for name in "qkv"
    ]
    weights += [weight(rng, "w_y", (32, 48), std=0.2)]
    nodes = [node("Mul", ["x", "gains"], "normed")]
    nodes += [node("MatMul", ["normed", f"w_{name}"], name) for name in "qkv"]
    nodes += [
        node("Transpose", ["k"], "keys", perm=[0, 2, 1]),
        node("MatMul", ["q", "keys"], "scores"),
    ]
    nodes += [
        node("Mul", ["scores", "scale"], "scaled"),
        node("Softmax", ["scaled"], "shares", axis=-1),
    ]
    nodes += [node("MatMul", ["shares", "v"], "context"), node("MatMul", ["context", "w_y"], "y")]
    return model(nodes, [value("x", [4, 8, 32])], [value("y", [4, 8, 48])], weights)


def fusing_chain():
    """A chain with the neighbours that TensorRT fuses in CNNs and their heads."""
    rng = np.random.default_rng(0)
    pads = {"pads": [1] * 4}
    shapes = {"w_stem": (16, 3, 3, 3), "w": (16, 16, 1, 1), "w_deep": (16, 1, 3, 3)}
    shapes |= {"w_up": (32, 16, 2, 2), "w_head": (16, 16), "b": (16,)}
    weights = [weight(rng, name, shape) for name, shape in shapes.items()]
    weights += [constant("ones", np.ones(16)), constant("low", 0), constant("high", 6)]
    nodes = [
        node("Conv", ["image", "w_stem", "b"], "stem", **pads),
        node("Relu", ["stem"], "positive"),
        node("MaxPool", ["positive"], "small", kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["small", "w", "b"], "expanded"),
        node("Sigmoid", ["expanded"], "gate"),
        node("Mul", ["expanded", "gate"], "gated"),
        node("Conv", ["gated", "w_deep"], "deep", group=16, **pads),
        node("Clip", ["deep", "low", "high"], "clipped"),
        node("Conv", ["clipped", "w"], "projected"),
        node("BatchNormalization", ["projected", "ones", "b", "b", "ones"], "normal"),
        node("Add", ["normal", "small"], "sum"),
        node("Relu", ["sum"], "block"),
        node("Concat", ["block", "small"], "joined", axis=1),
        node("ConvTranspose", ["joined", "w_up"], "large", strides=[2, 2]),
        node("LeakyRelu", ["large"], "leaky"),
        node("GlobalAveragePool", ["leaky"], "pooled"),
        node("Flatten", ["pooled"], "flat"),
        node("MatMul", ["flat", "w_head"], "product"),
        node("Add", ["product", "b"], "biased"),
        node("Relu", ["biased"], "hidden"),
        node("Gemm", ["hidden", "w_head", "b"], "scores", transB=1),
        node("Tanh", ["scores"], "logits"),
    ]
    return model(nodes, [value("image", [4, 3, 16, 16])], [value("logits", [4, 16])], weights)
