import numpy as np
import onnx
import onnxruntime
import pytest

from tacticopt.rewrites.applying import describe_model
from tests import cases
from tests.rewrites.applying import rewritten


def run(path, x):
    return onnxruntime.InferenceSession(str(path)).run(None, {"x": x})[0]


def saved(tmp_path, **how):
    onnx.save(cases.attention(np.random.default_rng(0), **how), tmp_path / "attention.onnx")
    return tmp_path / "attention.onnx"


@pytest.mark.parametrize("rows", [(0, 0), (1, -1), "from the input"])
def test_one_multiplication_gives_the_same_result_at_any_shape(tmp_path, rows):
    path = saved(tmp_path, rows=rows)
    assert describe_model(path).rewrites["merge_projections"]
    merged = rewritten(path, "merge_projections")
    onnx.checker.check_model(merged, full_check=True)
    counts = [[n.op_type for n in onnx.load(p).graph.node].count("MatMul") for p in (path, merged)]
    assert counts == [5, 3]
    for shape in ((1, 5, 16), (3, 2, 16)):
        x = np.random.default_rng(0).normal(size=shape).astype("f")
        np.testing.assert_allclose(run(merged, x), run(path, x), atol=1e-5)


def test_a_branch_that_is_shaped_in_another_way_stays_apart(tmp_path):
    """With one batch row the two shapes agree, so the accuracy gate might not notice."""
    model = cases.attention(np.random.default_rng(0))
    model.graph.initializer.append(cases.constant("other", [1, -1, 2, 8], np.int64))
    next(n for n in model.graph.node if n.output[0] == "q.heads").input[1] = "other"
    onnx.save(model, tmp_path / "odd.onnx")
    merged = rewritten(tmp_path / "odd.onnx", "merge_projections")
    (split,) = (n for n in onnx.load(merged).graph.node if n.op_type == "Split")
    assert len(split.output) == 2


def test_a_model_without_attention_is_offered_nothing(model):
    assert not describe_model(model("token_ids")).rewrites["merge_projections"]
