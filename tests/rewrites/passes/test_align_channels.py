from dataclasses import replace

import onnx
import pytest

from tacticopt.core.records.request import Request
from tacticopt.rewrites.applying import describe_model
from tacticopt.rewrites.registry import rewrites_in
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, rewritten
from tests.rewrites.hybrids import TO_TOKENS, conv, excited_block

KNOB = "align_channels"


def widths(folder, model, x):
    """The sizes in the layers' weights, once the outputs are found to be the same."""
    result = rewritten(path := save(model, folder), KNOB)
    onnx.checker.check_model(result, full_check=True)
    assert_same(path, result, inputs={"x": x.astype("f")})
    graph = onnx.load(result).graph
    names = {n.input[1] for n in graph.node if n.op_type.startswith(("Conv", "Gemm", "MatMul"))}
    return {size for each in graph.initializer if each.name in names for size in each.dims[:2]}


@pytest.mark.parametrize("sizes", [(2, 3, 5), (2, 3, 5, 5), (2, 3, 5, 5, 5), ("n", 3, "h", "w")])
def test_only_the_inputs_and_outputs_keep_their_channels(tmp_path, g, sizes):
    x = g.random(2, 3, *[5] * (len(sizes) - 2))
    assert widths(tmp_path, excited_block(g, sizes), x) == {1, 3, 5, 8, 16, 24}


def _like(g, x):
    return g("Concat", g("Slice", g("Shape", x), [0], [2]), [8, 8], axis=0)


PATHS = {
    "scales": lambda g, x: conv(g, g("Resize", x, "", [1.0, 1, 2, 2]), 6, 3),
    "sizes": lambda g, x: conv(g, g("Resize", x, "", "", _like(g, x)), 6, 3),
    "pad": lambda g, x: conv(g, g("Pad", x, [0, 0, 1, 0, 0, 0, 0, 1]), 6, 3),
    "divisor": lambda g, x: conv(g, g("Div", g("Div", 1.0, x), g.random(6, 1, 1)), 6, 3),
    "slope": lambda g, x: conv(g, g("PRelu", x, g.random(6, 1, 1)), 6, 3),
    "instances": lambda g, x: conv(g, g("InstanceNormalization", x, *g.random(2, 6)), 6, 3),
    "transposed": lambda g, x: g("ConvTranspose", x, g.random(6, 3, 2, 2)),
    "tokens": lambda g, x: g.linear(g("Transpose", x, perm=TO_TOKENS), 6, 3),
    "linear gate": lambda g, x: conv(g, g("Mul", x, _gate(g, x)), 6, 3),
}


def _gate(g, x):
    mean = g("ReduceMean", x, axes=[2, 3], keepdims=0)
    narrow = g("Gemm", mean, g.random(4, 6), g.random(4), transB=1)
    return g("Reshape", g("Gemm", narrow, g.random(4, 6), g.random(1, 6)), [-1, 6, 1, 1])


@pytest.mark.parametrize("path", PATHS)
def test_the_channels_are_followed(tmp_path, g, path):
    result = PATHS[path](g, conv(g, "x", 3, 6))
    model = g.model([value("x", ["n", 3, "h", "w"])], (result, 4))
    assert widths(tmp_path, model, g.random(2, 3, 4, 6)) == {3, 8}


BLOCKERS = {
    "softmax": lambda g, x: g("Softmax", x, axis=1),
    "mean of channels": lambda g, x: g("Sub", x, g("ReduceMean", x, axes=[1])),
    "groups": lambda g, x: conv(g, x, 6, 6, group=2),
    "input": lambda g, x: g("Add", x, "x"),
    "shifted channels": lambda g, x: g("Pad", x, [0, 1, 0, 0, 0, -1, 0, 0]),
    "other axis": lambda g, x: g("Add", x, g("Transpose", x, perm=TO_TOKENS)),
}


@pytest.mark.parametrize("blocker", BLOCKERS)
def test_channels_that_something_else_reads_stay(tmp_path, g, blocker):
    result = conv(g, BLOCKERS[blocker](g, conv(g, "x", 6, 6)), 6, 3)
    model = g.model([value("x", [2, 6, 6, 6])], (result, 4))
    assert not describe_model(save(model, tmp_path)).rewrites[KNOB]


def test_pruned_weights_are_left_alone(tmp_path, g):
    (spec,), model = rewrites_in({KNOB: True}), describe_model(save(excited_block(g), tmp_path))
    assert spec.why_absent(model, Request(), "tensorrt-rtx") is None
    pruned = replace(model, has_sparse_weights=True)
    assert "2:4" in spec.why_absent(pruned, Request(), "tensorrt-rtx")
