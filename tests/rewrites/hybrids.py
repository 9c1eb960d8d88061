"""Models that go between pictures and tokens, and ones whose channels are no multiple of 8."""

from tests.cases import value

TO_TOKENS, TO_PICTURE = (0, 2, 3, 1), (0, 3, 1, 2)


def norm(g, x, channels=8):
    return g("LayerNormalization", x, *g.random(2, channels))


def conv(g, x, inputs, outputs, axes=2, group=1):
    weight = g.random(outputs, inputs // group, *[3] * axes)
    return g("Conv", x, weight, g.random(outputs), pads=[1] * 2 * axes, group=group)


def tokens_of(g, picture, channels=8):
    return g("Transpose", g("Reshape", picture, [0, channels, -1]), perm=(0, 2, 1))


def picture_of(g, tokens, channels=8):
    return g("Reshape", g("Transpose", tokens, perm=(0, 2, 1)), [-1, channels, 4, 6])


def mixed_block(g, batch=2):
    """A transformer's MLP with a depthwise convolution in it, then one with SiLU."""
    x = norm(g, tokens_of(g, conv(g, "x", 3, 8)))
    wide = conv(g, picture_of(g, g.linear(norm(g, x), 8, 16), 16), 16, 16, group=16)
    x = g("Add", x, g.linear(g("Relu", tokens_of(g, wide, 16)), 16, 8))
    result = conv(g, picture_of(g, norm(g, x)), 8, 8)
    gated = g.linear(x, 8, 16)
    gated = g("Mul", gated, g("Sigmoid", gated))
    return g.model([value("x", [batch, 3, 4, 6])], (result, 4), (gated, 3))


def excited_block(g, sizes=(2, 3, 4, 6)):
    """An inverted residual with squeeze and excitation, of 12, 20 and 6 channels."""
    axes = len(sizes) - 2
    x = g("Relu", g.batch_norm(conv(g, "x", 3, 12, axes), 12))
    wide = conv(g, conv(g, x, 12, 20, axes), 20, 20, axes, group=20)
    squeezed = g("Relu", conv(g, g("GlobalAveragePool", wide), 20, 6, axes))
    wide = g("Mul", wide, g("Sigmoid", conv(g, squeezed, 6, 20, axes)))
    result = conv(g, g("Add", x, conv(g, wide, 20, 12, axes)), 12, 5, axes)
    return g.model([value("x", sizes)], (result, len(sizes)))
