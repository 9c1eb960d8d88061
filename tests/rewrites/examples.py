"""Models for the contract test. Every rewrite must match at least one of them."""

import numpy as np
from onnx import helper

from tests import cases
from tests.cases import INT64, constant, value
from tests.networks import residual_network
from tests.rewrites.hybrids import excited_block, mixed_block

BATCH, TOKENS, HEADS, SIZE = 3, 5, 2, 8
WIDTH = HEADS * SIZE


class Graph:
    """Each call adds a node and returns its output. Arrays and numbers become initializers."""

    def __init__(self, rng, opset=cases.OPSET):
        self.rng, self.opset, self.nodes, self.weights = rng, opset, [], []

    def __call__(self, operator, *operands, **attributes):
        names = [each if isinstance(each, str) else self.stored(each) for each in operands]
        output = f"{operator.lower()}{len(self.nodes)}"
        self.nodes.append(cases.node(operator, names, output, **attributes))
        return output

    def stored(self, data):
        dtype = np.float32 if np.asarray(data).dtype.kind == "f" else np.asarray(data).dtype
        self.weights.append(constant(name := f"constant{len(self.weights)}", data, dtype))
        return name

    def random(self, *shape):
        return self.rng.normal(0, 0.3, shape)

    def linear(self, x, inputs, outputs, bias=True):
        product = self("MatMul", x, self.random(inputs, outputs))
        return self("Add", self.random(outputs), product) if bias else product

    def batch_norm(self, x, channels):
        gain, shift, mean = self.random(3, channels)
        return self("BatchNormalization", x, gain, shift, mean, self.rng.uniform(0.5, 2, channels))

    def model(self, inputs, *outputs):
        """`outputs` are pairs of a name and a rank."""
        declared = [value(name, [None] * rank) for name, rank in outputs]
        result = cases.model(self.nodes, inputs, declared, self.weights, self.opset)
        result.ir_version = max(8, helper.find_min_ir_version_for(result.opset_import))
        return result


GELUS = {
    "torchscript": lambda g, x: g(
        "Mul", g("Mul", x, g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0)), 0.5
    ),
    "dynamo": lambda g, x: g("Mul", x, g("Mul", 0.5, g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0))),
    "tf2onnx": lambda g, x: g(
        "Mul", g("Mul", 0.5, x), g("Add", 1.0, g("Erf", g("Mul", x, 0.5**0.5)))
    ),
    "erfc": lambda g, x: g(
        "Mul", g("Mul", 0.5, x), g("Sub", 1.0, g("Erf", g("Mul", g("Neg", x), 0.5**0.5)))
    ),
    "unhalved": lambda g, x: g("Mul", x, g("Add", g("Erf", g("Div", x, 2**0.5)), 1.0)),
}


def sdpa(g, x, mask=None, exporter="torchscript", key_bias=True):
    """Self-attention as PyTorch exports it. Returns the result and the key."""
    rows = g("Slice", g("Shape", x), [0], [2])

    def heads(order, bias=True):
        target = g("Concat", rows, [-1], [SIZE], axis=0)
        return g("Transpose", g("Reshape", g.linear(x, WIDTH, WIDTH, bias), target), perm=order)

    query, value_ = heads([0, 2, 1, 3]), heads([0, 2, 1, 3])
    if exporter == "dynamo":
        flat = g("Reshape", heads([0, 2, 1, 3], key_bias), [-1, TOKENS, SIZE])
        key = g("Reshape", g("Transpose", flat, perm=[0, 2, 1]), [-1, HEADS, SIZE, TOKENS])
    else:
        key = heads([0, 2, 3, 1], key_bias)
    scores = g("MatMul", g("Mul", query, SIZE**-0.25), g("Mul", key, SIZE**-0.25))
    weights = g("Softmax", g("Add", scores, mask) if mask else scores, axis=-1)
    if mask:
        weights = g("Where", g("IsNaN", weights), 0.0, weights)
    joined = g("Transpose", g("MatMul", weights, value_), perm=[0, 2, 1, 3])
    return g.linear(g("Reshape", joined, g("Concat", rows, [WIDTH], axis=0)), WIDTH, WIDTH), key


def encoder(rng, mask="given", exporter="torchscript", pick=0, shows_key=False):
    """Two blocks with LayerScale, of which one token is read."""
    g, x = Graph(rng), "x"
    inputs = [value("x", ["batch", TOKENS, WIDTH]), value("mask", ["batch", TOKENS], INT64)]
    keeps = g("Cast", g("Unsqueeze", "mask", [1, 2]), to=cases.BOOL)
    if mask == "empty":
        keeps = g("Expand", np.array(True), g("Shape", keeps))
    for _ in range(2):
        bias = g("Where", keeps, 0.0, -np.inf) if mask else None
        normal = g("LayerNormalization", x, 1 + g.random(WIDTH), g.random(WIDTH))
        attended, key = sdpa(g, normal, bias, exporter, key_bias=exporter != "dynamo")
        x = g("Add", x, g("Mul", attended, g.random(WIDTH)))
        hidden = GELUS[exporter](g, g.linear(x, WIDTH, 2 * WIDTH))
        x = g("Add", g.linear(hidden, 2 * WIDTH, WIDTH), x)
    outputs = [(g("Gather", x, pick, axis=1), 2), *[(key, 4)] * shows_key]
    return g.model(inputs, *outputs)


def dynamo_encoder(rng):
    return encoder(rng, mask="empty", exporter="dynamo", pick=-1)


def bottleneck(rng):
    """A residual block whose shortcut is a projection, and one whose shortcut is plain."""
    g = Graph(rng)
    inner = g("Relu", g("Conv", "x", g.random(8, 16, 3, 3), pads=[1] * 4))
    main = g.batch_norm(g("Conv", inner, g.random(32, 8, 1, 1)), 32)
    shortcut = g.batch_norm(g("Conv", "x", g.random(32, 16, 1, 1), g.random(32)), 32)
    block = g("Relu", g("Add", main, shortcut))
    result = g("Add", block, g("Conv", block, g.random(32, 32, 1, 1)))
    return g.model([value("x", [2, 16, 8, 8])], (result, 4))


def detector(rng):
    """A Paddle-like stem with BatchNorm, two SiLU heads on one tensor, and an upsampling."""
    g = Graph(rng)
    stem = g("Conv", "image", g.random(8, 3, 3, 3), strides=[2, 2], pads=[1] * 4)
    features = g("Relu", g("Add", g("Mul", [0.9], g.batch_norm(stem, 8)), [0.1]))
    heads = [
        g.batch_norm(g("Conv", features, g.random(n, 8, 3, 3), pads=[1] * 4), n) for n in (4, 6)
    ]
    boxes, scores = (g("Mul", each, g("Sigmoid", each)) for each in heads)
    larger = g("ConvTranspose", scores, g.random(6, 2, 2, 2), strides=[2, 2])
    biased = g("Add", larger, g("Reshape", g.random(2), [1, -1, 1, 1]))
    return g.model([value("image", [2, 3, 8, 12])], (boxes, 4), (g("Sigmoid", biased), 4))


def siblings(rng):
    g = Graph(rng)
    outputs = [g("Relu", g("Conv", "x", g.random(n, 4, 3), g.random(n))) for n in (2, 5)]
    return g.model([value("x", [2, 4, 9])], *((name, 3) for name in outputs))


def residual(rng):
    return residual_network()


def attention(rng):
    return cases.attention(rng, "from the input")


def hybrid(rng):
    return mixed_block(Graph(rng))


def excited(rng):
    return excited_block(Graph(rng))


ALL = (
    residual,
    attention,
    encoder,
    dynamo_encoder,
    detector,
    siblings,
    bottleneck,
    hybrid,
    excited,
)
