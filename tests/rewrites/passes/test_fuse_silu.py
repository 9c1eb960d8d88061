import onnx
import pytest

from tests.cases import value
from tests.networks import save
from tests.rewrites.applying import assert_same, rewritten


@pytest.mark.parametrize("factor", [None, 1.702])
@pytest.mark.parametrize("batch", [2, "batch"])
def test_the_sigmoid_reads_rows(tmp_path, g, batch, factor):
    x = "x"
    for _ in range(2):
        x = g.linear(x, 8, 8)
        x = g("Mul", x, g("Sigmoid", g("Mul", factor, x) if factor else x))
    path = save(g.model([value("x", [batch, 5, 8])], (x, 3)), tmp_path)
    result = rewritten(path, "fuse_silu")
    assert_same(path, result, inputs={"x": g.random(2, 5, 8).astype("f")})
    graph = onnx.shape_inference.infer_shapes(onnx.load(result)).graph
    ranks = {each.name: len(each.type.tensor_type.shape.dim) for each in graph.value_info}
    assert [ranks[node.input[0]] for node in graph.node if node.op_type == "Sigmoid"] == [2, 2]
