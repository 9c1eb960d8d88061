import numpy as np
import onnx
import onnx.parser
import pytest
from onnx import helper
from onnx.reference import ReferenceEvaluator

from tacticopt.rewrites.precision.convert import convert_model
from tests.cases import constant
from tests.networks import save

BRANCHES = """
    <ir_version: 8, opset_import: ["" : 17]>
    main (float[2,2] x, bool c) => (float[2,2] y) {
        h = MatMul(x, x)
        y = If(c) <
            then_branch = a () => (float[2,2] h) {},
            else_branch = b () => (float[2,2] n) { n = Neg(h) }
        >
    }"""


def test_a_branch_may_return_an_outer_tensor_that_is_lowered(tmp_path):
    path, result = save(onnx.parser.parse_model(BRANCHES), tmp_path), tmp_path / "half.onnx"
    convert_model(path, result, "fp16")
    onnx.checker.check_model(result, full_check=True)
    x = np.arange(4, dtype="f").reshape(2, 2)
    (y,) = ReferenceEvaluator(str(result)).run(None, {"x": x, "c": np.array(True)})
    np.testing.assert_array_equal(y, x @ x, strict=True)


@pytest.mark.parametrize("places", [[1, 2], [[0, 1], [1, 0]]])
def test_sparse_weights_are_read_as_dense_ones(tmp_path, places):
    proto = onnx.parser.parse_model(BRANCHES.replace("MatMul(x, x)", "MatMul(x, w)"))
    sparse = helper.make_sparse_tensor(
        constant("w", [3, 5]), constant("", places, np.int64), [2, 2]
    )
    proto.graph.sparse_initializer.append(sparse)
    convert_model(save(proto, tmp_path), result := tmp_path / "half.onnx", "fp16")
    x = np.eye(2, dtype="f")
    (y,) = ReferenceEvaluator(str(result)).run(None, {"x": x, "c": np.array(True)})
    np.testing.assert_array_equal(y, [[0, 3], [5, 0]])
