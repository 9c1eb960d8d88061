import numpy as np

from tacticopt.rewrites.applying import describe_model
from tests.cases import INT64, value
from tests.networks import save
from tests.rewrites.applying import assert_same, checked, request_for, rewritten
from tests.rewrites.examples import TOKENS, WIDTH, encoder


def test_fixed_shapes_leave_no_shape_arithmetic(tmp_path, rng):
    counts = checked(tmp_path, encoder(rng), "fold_constants", dims=["batch=3"])
    assert counts.keys().isdisjoint({"Shape", "Slice", "Concat"})


def test_a_size_with_a_range_stays_open_whatever_the_exporter_traced_with(tmp_path, rng):
    model = encoder(rng)
    normal = next(node for node in model.graph.node if node.op_type == "LayerNormalization")
    model.graph.value_info.append(value(normal.output[0], [1, TOKENS, WIDTH]))
    result = rewritten(
        path := save(model, tmp_path),
        "fold_constants",
        request=request_for(path, dims="batch=1:2:4"),
    )
    del model.graph.value_info[:]
    for batch in (1, 4):
        assert_same(save(model, tmp_path), result, request_for(path, dims=f"batch={batch}"))


def test_a_large_computed_constant_is_folded_and_a_huge_one_is_not(tmp_path, g):
    sizes = g("Concat", [1, 16], g("Slice", g("Shape", "x"), [2], [4]), axis=0)
    positions = g("Resize", g.random(1, 16, 20, 20), "", "", sizes, mode="cubic")
    huge = g("Expand", g.random(1, 16), [1 << 19, 16])
    picked = g("Gather", huge, "ids")
    inputs = [value("x", [1, 16, "side", "side"]), value("ids", [2], INT64)]
    model = g.model(inputs, (g("Add", "x", positions), 4), (picked, 2))
    counts = checked(tmp_path, model, "fold_constants", dims=["side=12"])
    assert counts == {"Add": 1, "Expand": 1, "Gather": 1}


def test_quantized_weights_and_random_numbers_are_not_folded(tmp_path, g):
    weight = g("DequantizeLinear", np.ones((4, 4), np.int8), 0.5, np.int8(0))
    noise = g("Mul", g("RandomNormalLike", np.zeros(4)), 0.0)
    model = g.model([value("x", [2, 4])], (g("Add", g("MatMul", "x", weight), noise), 2))
    assert {"DequantizeLinear", "RandomNormalLike"} <= set(
        checked(tmp_path, model, "fold_constants")
    )


def test_outputs_that_become_constants_or_inputs_keep_their_names(tmp_path, g):
    outputs = (g("Cast", g("Shape", "x"), to=1), 1), (g("Identity", "x"), 2), ("x", 2)
    path = save(g.model([value("x", ["batch", 4])], *outputs), tmp_path)
    result = rewritten(path, "fold_constants", request=request_for(path))
    assert_same(path, result)
    assert [s.name for s in describe_model(result).outputs] == [name for name, _ in outputs]
