"""The canonical form: what it removes, what it leaves, and that patterns are found through it."""

from collections import Counter

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper

from tacticopt.model.node_names import origins_of
from tacticopt.rewrites.applying import applied_rewrites, describe_model
from tests.cases import FLOAT, FLOAT16, INT64, node, value
from tests.networks import save
from tests.rewrites.applying import assert_same, checked, operators, request_for, rewritten
from tests.rewrites.examples import Graph

RANGES = ["batch=1:2:3", "tokens=2:5:7"]


def size(g, x, axis):
    return g("Unsqueeze", g("Gather", g("Shape", x), axis), [0])


def expanded_as_pytorch_does(g, x, target):
    ones = g("ConstantOfShape", g("Shape", target), value=helper.make_tensor("", INT64, [1], [1]))
    return g("Expand", x, g("Where", g("Equal", target, g("Mul", ones, -1)), ones, target))


def rows(g, x):
    return g("Mul", size(g, x, 0), size(g, x, 1))


# Of a tensor whose shape is batch, tokens, 4, 6.
IDLE = {
    "identity": lambda g, x: g("Identity", x),
    "dropout": lambda g, x: g("Dropout", x, 0.5),
    "cast": lambda g, x: g("Cast", x, to=FLOAT),
    "cast like": lambda g, x: g("CastLike", x, 1.0),
    "reshape by zeros": lambda g, x: g("Reshape", x, [0, 0, -1, 6]),
    "reshape by its shape": lambda g, x: g("Reshape", x, g("Shape", x)),
    "reshape by its sizes": lambda g, x: g(
        "Reshape", x, g("Concat", size(g, x, 0), size(g, x, 1), [-1, 6], axis=0)
    ),
    "there and back": lambda g, x: g(
        "Reshape", g("Reshape", x, g("Concat", rows(g, x), [24], axis=0)), g("Shape", x)
    ),
    "squeezed again": lambda g, x: g("Squeeze", g("Unsqueeze", x, [1]), [1]),
    "transpose": lambda g, x: g("Transpose", x, perm=[0, 1, 2, 3]),
    "two transposes": lambda g, x: g("Transpose", g("Transpose", x)),
    "expand by ones": lambda g, x: g("Expand", x, [1, 1, 6]),
    "expand by its sizes": lambda g, x: expanded_as_pytorch_does(
        g, x, g("Concat", size(g, x, 0), size(g, x, 1), [-1, 6], axis=0)
    ),
    "tile": lambda g, x: g("Tile", x, [1] * 4),
    "slice": lambda g, x: g("Slice", x, [0], [np.iinfo("q").max], [1]),
    "pad": lambda g, x: g("Pad", x, [0] * 8),
    "concat": lambda g, x: g("Concat", x, axis=1),
    "arithmetic": lambda g, x: g("Div", g("Add", 0.0, g("Mul", x, [1.0])), 1.0),
}
BUSY = {
    "a rounding cast": lambda g, x: g("Cast", g("Cast", x, to=FLOAT16), to=FLOAT),
    "sizes that swap": lambda g, x: g(
        "Reshape", x, g("Concat", size(g, x, 1), size(g, x, 0), [4, 6], axis=0)
    ),
    "a reversal": lambda g, x: g("Slice", x, [-1], [-99], [3], [-1]),
    "a shift": lambda g, x: g("Pad", x, [0, 0, 0, 1, 0, 0, 0, -1]),
    "a reciprocal": lambda g, x: g("Div", 1.0, x),
    "a negation": lambda g, x: g("Sub", 0.0, x),
    "a zero that copies a size": lambda g, x: g(
        "Reshape", g("Reshape", x, [0, -1, 2, 6]), [0, 0, 4, -1]
    ),
}


@pytest.mark.parametrize("name", IDLE | BUSY)
def test_only_a_node_that_changes_nothing_goes(name, tmp_path, g):
    result = g("Neg", (IDLE | BUSY)[name](g, g("Sin", "x")))
    model = g.model([value("x", ["batch", "tokens", 4, 6])], (result, 4))
    counts = checked(tmp_path, model, "fold_constants", dims=RANGES)
    assert (counts == {"Sin": 1, "Neg": 1}) == (name in IDLE)


def test_sizes_without_names_are_not_taken_for_equal(tmp_path, g):
    swapped = g("Reshape", "x", g("Concat", size(g, "x", 1), size(g, "x", 0), axis=0))
    path = save(g.model([value("x", ["?", "?"])], (swapped, 2)), tmp_path)
    assert_same(path, rewritten(path, "tanh_gelu"), inputs={"x": g.random(2, 3).astype("f")})


def test_three_moves_become_one_transpose_that_names_them_all(tmp_path, g):
    swapped = g("Transpose", g("Reshape", "x", [-1, 4, 6]), perm=[0, 2, 1])
    result = g("Reshape", swapped, [-1, 3, 6, 4])
    path = save(g.model([value("x", ["batch", 3, 4, 6])], (result, 4)), tmp_path)
    assert_same(path, after := rewritten(path, "tanh_gelu"), request_for(path, dims=["batch=2"]))
    (only,) = onnx.load(after).graph.node
    assert set(origins_of(only)) == {each.name for each in onnx.load(path).graph.node}


WIDTH = 48
WEIGHTS = {
    "transposed": lambda g: g("Transpose", g.random(WIDTH, WIDTH)),
    "in half precision": lambda g: g(
        "Cast", g("Cast", g.random(WIDTH, WIDTH), to=FLOAT16), to=FLOAT
    ),
    "cut from a larger one": lambda g: g("Slice", g.random(WIDTH, 3 * WIDTH), [0], [WIDTH], [1]),
    "normalized": lambda g: g("Div", w := g.stored(g.random(WIDTH, WIDTH)), g("ReduceL2", w)),
    "with an adapter": lambda g: g(
        "Add", g.random(WIDTH, WIDTH), g("MatMul", g.random(WIDTH, 2), g.random(2, WIDTH))
    ),
}
SCORES = {
    "filled": lambda g, s: g("Where", np.tri(5, dtype=bool), s, -np.inf),
    "scaled by head": lambda g, s: g("Mul", g.random(4, 1, 1), s),
    "by window": lambda g, s: g(
        "Reshape", g("Add", g("Reshape", s, [-1, 2, 4, 5, 5]), g.random(2, 1, 5, 5)), [-1, 4, 5, 5]
    ),
}


def attend(g, x, weight=None, between=lambda g, x: x, on_scores=lambda g, x: x):
    """Returns the result and the scores. `between` follows every step."""

    def step(*given, **attributes):
        return between(g, g(*given, **attributes))

    def linear(source):
        product = step("MatMul", source, weight(g) if weight else g.random(WIDTH, WIDTH))
        return step("Add", product, g.random(WIDTH))

    query, key, values = (
        step("Transpose", step("Reshape", linear(x), [0, 0, 4, -1]), perm=[0, 2, 1, 3])
        for _ in range(3)
    )
    scores = step("MatMul", query, step("Transpose", key, perm=[0, 1, 3, 2]))
    context = step("MatMul", step("Softmax", on_scores(g, step("Div", scores, 30.0))), values)
    joined = step("Reshape", step("Transpose", context, perm=[0, 2, 1, 3]), [0, 0, -1])
    return linear(joined), scores


def applied(g, folder, *outputs):
    """What a search would offer and apply."""
    path = save(g.model([value("x", ["batch", 5, WIDTH])], *outputs), folder)
    found, request = describe_model(path), request_for(path, dims=["batch=2"])
    assert not found.unchecked_rewrites
    knobs = [knob for knob in ("sequence_first", "merge_projections") if found.rewrites[knob]]
    assert_same(path, result := rewritten(path, "fold_constants", *knobs, request=request), request)
    return set(applied_rewrites(result)) - {"fold_constants"}


SPELLINGS = [
    *(pytest.param({"weight": each}, id=name) for name, each in WEIGHTS.items()),
    *(pytest.param({"on_scores": each}, id=name) for name, each in SCORES.items()),
    *(
        pytest.param({"between": IDLE[n]}, id=n)
        for n in ("cast", "reshape by its shape", "dropout")
    ),
]


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_attention_is_found_in_any_spelling(spelling, tmp_path, g):
    assert applied(g, tmp_path, (attend(g, "x", **spelling)[0], 3)) == {"sequence_first"}


def projected(g, x):
    return g(
        "Reshape", g("Einsum", x, g.random(WIDTH, WIDTH), equation="btc,oc->bto"), [0, 0, 4, -1]
    )


def test_attention_is_found_in_einsums(tmp_path, g):
    scores = g("Einsum", projected(g, "x"), projected(g, "x"), equation="bIhd,bJhd->bhIJ")
    weights = g("Softmax", g("Div", scores, 30.0))
    context = g("Einsum", weights, projected(g, "x"), equation="b h i j, b j h d -> b i h d")
    result = g.linear(g("Reshape", context, [0, 0, -1]), WIDTH, WIDTH)
    assert applied(g, tmp_path, (result, 3)) == {"sequence_first"}


def test_attention_is_found_in_its_operator(tmp_path, rng):
    g = Graph(rng, opset=23)
    operands = (g.linear("x", WIDTH, WIDTH) for _ in range(3))
    context = g("Attention", *operands, q_num_heads=4, kv_num_heads=4, is_causal=1, scale=0.03)
    assert applied(g, tmp_path, (g.linear(context, WIDTH, WIDTH), 3)) == {"sequence_first"}


@pytest.mark.parametrize(
    "equation", ["abc,abc->ab", "abc,dbe->ade", "aab,cbd->acd", "abc,acd->ad", "abc,dcb->ad"]
)
def test_an_einsum_that_is_no_matrix_product_stays(equation, tmp_path, g):
    rank = len(equation.partition("->")[2])
    model = g.model([value("x", [3, 3, 3])], (g("Einsum", "x", "x", equation=equation), rank))
    assert checked(tmp_path, model, "fold_constants") == {"Einsum": 1}


def test_scores_that_are_shown_keep_the_keys_bias(tmp_path, g):
    result, scores = attend(g, "x")
    assert applied(g, tmp_path, (scores, 4), (result, 3)) == {"merge_projections"}


def test_layers_that_share_a_weight_still_do(tmp_path, g):
    shared, x = g.stored(g.random(WIDTH, WIDTH)), "x"
    for _ in range(3):
        x = g("Tanh", g("MatMul", x, g("Transpose", shared)))
    path = save(g.model([value("x", [2, WIDTH])], (x, 2)), tmp_path)
    assert_same(path, result := rewritten(path, "fold_constants"))
    assert "Transpose" not in operators(result)
    assert len(onnx.load(result).graph.initializer) == 1


def test_a_large_table_that_is_tied_to_the_head_is_not_stored_twice(tmp_path, g):
    table = g.stored(np.zeros((1 << 17, 33), "f"))
    result = g("MatMul", g("Gather", table, "ids"), g("Transpose", table))
    path = save(g.model([value("ids", [2], INT64)], (result, 2)), tmp_path)
    assert "Transpose" in operators(rewritten(path, "fold_constants"))


@pytest.mark.parametrize(("batch", "left"), [("1", {}), ("2", {"Neg": 1}), ("1:2:3", {"If": 1})])
def test_a_branch_that_the_sizes_decide_takes_the_place_of_its_if(batch, left, tmp_path, g):
    def branch(operator):
        made = helper.make_tensor_value_info("inner", TensorProto.FLOAT, None)
        return helper.make_graph([node(operator, [x], "inner")], operator, [], [made])

    x = g("Sin", "x")
    ways = {"then_branch": branch("Identity"), "else_branch": branch("Neg")}
    result = g("Cos", g("If", g("Equal", g("Gather", g("Shape", x), 0), 1), **ways))
    model = g.model([value("x", ["batch", 4])], (result, 2))
    counts = checked(tmp_path, model, "fold_constants", dims=[f"batch={batch}"])
    assert counts - Counter(["Shape", "Gather", "Equal"]) == {"Sin": 1, "Cos": 1, **left}


def test_random_chains_of_moves_keep_their_results(tmp_path):
    for seed in range(40):
        g, x, rng = Graph(np.random.default_rng(seed)), "x", np.random.default_rng(seed)
        sizes = [size(g, x, 0), size(g, x, 1), [2], [2]]
        for _ in range(5):
            order = rng.permutation(len(sizes)).tolist()
            if rng.random() < 0.4:
                x, sizes = g("Transpose", x, perm=order), [sizes[at] for at in order]
                continue
            if len(sizes) == 4:
                at = int(rng.integers(3))
                sizes[at : at + 2] = [g("Mul", *sizes[at : at + 2])]
            else:
                sizes = list(np.array([size(g, "x", n) for n in range(4)])[rng.permutation(4)])
            unstated = rng.integers(len(sizes) + 2)
            target = ([-1] if at == unstated else each for at, each in enumerate(sizes))
            x = g("Reshape", x, g("Concat", *target, axis=0))
        model = g.model([value("x", ["batch", "tokens", 2, 2])], (x, len(sizes)))
        for dims in (RANGES, ["batch=2", "tokens=2"]):
            assert checked(tmp_path, model, "fold_constants", dims=dims)
