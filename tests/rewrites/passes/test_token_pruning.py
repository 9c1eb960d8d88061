import onnx
import pytest

from tacticopt.rewrites.applying import describe_model
from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, checked, rewritten
from tests.rewrites.examples import TOKENS, WIDTH

PICKS = {
    "class token": lambda g, x: (g("Gather", x, 0, axis=1), 2),
    "a middle one": lambda g, x: (g("Gather", x, [2], axis=-2), 3),
    "last, by Gather": lambda g, x: (g("Gather", x, -1, axis=1), 2),
    "last, by Slice": lambda g, x: (g("Slice", x, [-1], [(1 << 63) - 1], [1]), 3),
}


def head(g, pick, tokens=TOKENS, shows_all=False):
    placed = g("Add", "x", g.random(1, TOKENS, WIDTH)) if tokens == TOKENS else "x"
    x = g("Add", g.linear(g("Relu", g.linear(placed, WIDTH, 32)), 32, WIDTH), placed)
    normal = g("LayerNormalization", x, g.random(WIDTH))
    return g.model([value("x", [2, tokens, WIDTH])], PICKS[pick](g, normal), *[(x, 3)] * shows_all)


def product_tokens(path):
    graph = onnx.shape_inference.infer_shapes(onnx.load(path)).graph
    shapes = {each.name: each.type.tensor_type.shape for each in graph.value_info}
    return {shapes[n.output[0]].dim[1].dim_value for n in graph.node if n.op_type == "MatMul"}


@pytest.mark.parametrize("pick", PICKS)
def test_the_products_see_one_token(tmp_path, g, pick):
    result = rewritten(path := save(head(g, pick), tmp_path), "prune_tokens")
    assert_same(path, result)
    assert product_tokens(result) == {1}


@pytest.mark.parametrize("tokens", [1, 7])
def test_the_last_of_a_dynamic_number_is_pruned_to(tmp_path, g, tokens):
    model = head(g, "last, by Gather", "tokens")
    assert "Slice" in checked(tmp_path, model, "prune_tokens", dims=[f"tokens={tokens}"])


def test_nothing_is_pruned_that_another_output_needs(tmp_path, g):
    path = save(head(g, "class token", shows_all=True), tmp_path)
    assert not describe_model(path).rewrites["prune_tokens"]
