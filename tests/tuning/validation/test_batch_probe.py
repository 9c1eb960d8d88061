"""An axis is a batch only if its rows give together what they give apart."""

import numpy as np
import pytest

from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.reference import process
from tests.spelled import noise, spelled
from tests.tuning.asking import ask

pytestmark = pytest.mark.usefixtures("reference_in_process")

ROWS = "(float[n,8] x) => (float[n,8] y)"
MEAN = "m = ReduceMean<axes=[0]>(x)"
CONSTANTS = {"w": noise(8, 8), "zero": 0, "first": [0], "last": [-1], "faint": 1e-4}
COUPLED = {
    "running sum": f"{ROWS} {{ y = CumSum(x, zero) }}",
    "backward sum": f"{ROWS} {{ y = CumSum<reverse=1>(x, zero) }}",
    "softmax": f"{ROWS} {{ y = Softmax<axis=0>(x) }}",
    "maximum": f"{ROWS} {{ m = ReduceMax(x) y = Div(x, m) }}",
    "faint mean": f"{ROWS} {{ {MEAN} f = Mul(m, faint) y = Add(x, f) }}",
    "attention": f"{ROWS} {{ t = Transpose(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x) }}",
    "reversal": f"""{ROWS} {{ end = Constant<value_ints=[-99]>()
        y = Slice(x, last, end, first, last) }}""",
    "count": f"{ROWS} {{ s = Shape<end=1>(x) n = Cast<to=1>(s) y = Div(x, n) }}",
    "capacity": f"""{ROWS} {{ s = Shape<end=1>(x) most = Constant<value_ints=[5]>()
        fits = Less(s, most) half = Mul(x, faint) y = Where(fits, x, half) }}""",
    "training": f"""{ROWS} {{ v = ReduceMean<axes=[0], keepdims=0>(w) a = Abs(v)
        y, mean, variance = BatchNormalization<training_mode=1>(x, v, v, v, a) }}""",
    "second output": f"""(float[n,8] x) => (float[n,8] y, float[n,8] z)
        {{ y = MatMul(x, w) {MEAN} z = Sub(x, m) }}""",
    "class": f"""(float[n,8] x) => (int64[n] y)
        {{ {MEAN} h = Sqrt(faint) f = Mul(m, h) s = Add(x, f)
        y = ArgMax<axis=1, keepdims=0>(s) }}""",
    "total": "(float[n,8] x) => (float[1,8] y) { y = ReduceMean<axes=[0]>(x) }",
    "first step": """(float[n,8] x, int64[n,1] step) => (float[n,8] y)
        { one = Gather(step, first) f = Cast<to=1>(one) y = Add(x, f) }""",
}
INDEPENDENT = {
    "dense": f"{ROWS} {{ h = MatMul(x, w) y = Softmax(h) }}",
    "logarithm": f"{ROWS} {{ h = Log(x) y = Relu(h) }}",
    "class": "(float[n,8] x) => (int64[n] y) { y = ArgMax<axis=1, keepdims=0>(x) }",
    "ids": "(int64[n,3] x) => (float[n,3,8] y) { y = Gather(w, x) }",
}


@pytest.mark.parametrize("graph", COUPLED.values(), ids=COUPLED)
def test_rows_that_depend_on_each_other_are_no_batch(graph, tmp_path):
    found, _ = ask(spelled(tmp_path, graph, **CONSTANTS), "--dim n=1:4:8")
    assert not found["n"].is_batch


@pytest.mark.parametrize("graph", INDEPENDENT.values(), ids=INDEPENDENT)
@pytest.mark.parametrize("sizes", ["1:4:8", "1:1:2", "1"])
def test_independent_rows_are_a_batch(graph, sizes, tmp_path):
    found, notices = ask(spelled(tmp_path, graph, **CONSTANTS), f"--dim n={sizes}")
    assert (found["n"].is_batch, found["n"].outputs, notices) == (True, {"y": 0}, [])


@pytest.mark.parametrize("rows", [1, 4])
@pytest.mark.parametrize("sizes", ["1:1:2", "1:4:8"])
@pytest.mark.parametrize("name", ["maximum", "faint mean", "attention", "reversal"])
def test_identical_rows_hide_nothing(name, sizes, rows, tmp_path):
    path, inputs = spelled(tmp_path, COUPLED[name], **CONSTANTS), {"x": np.ones((rows, 8), "f")}
    assert not ask(path, f"--dim n={sizes}", inputs)[0]["n"].is_batch


def test_each_dimension_has_its_own_answer(tmp_path):
    graph = "(float[time,n,4] x) => (float[time,1,n,4] y) { y = LSTM<hidden_size=4>(x, w, w) }"
    found, _ = ask(spelled(tmp_path, graph, w=noise(1, 16, 4)), "--dim time=1:4:8 --dim n=1:2:4")
    assert "'y' depends on the other rows" in found["time"].objection
    assert (found["n"].is_batch, found["n"].inputs, found["n"].outputs) == (
        True,
        {"x": 1},
        {"y": 2},
    )


def test_axes_without_names_are_asked_about_together(tmp_path):
    graph = "(float[?,8] a, float[?,8] b) => (float[?,16] y) { y = Concat<axis=1>(a, b) }"
    (found,) = ask(spelled(tmp_path, graph), "--min-shapes *:1x8 --max-shapes *:4x8")[0].values()
    assert (found.is_batch, found.inputs) == (True, {"a": 0, "b": 0})


def test_the_users_rows_serve_where_made_up_ones_are_invalid(tmp_path):
    graph = """(float[n,1] x) => (float[n,1,8] y)
        { l = Mul(x, factor) a = Abs(l) s = Sub(a, offset) i = Cast<to=7>(s) y = Gather(w, i) }"""
    path = spelled(tmp_path, graph, w=noise(400, 8), factor=1.0, offset=700.0)
    assert ask(path, "--dim n=1:2:4", {"x": np.float32([[900], [1000]])})[0]["n"].is_batch


@pytest.mark.parametrize(
    ("graph", "is_batch"),
    [(f"{ROWS} {{ h = MatMul(x, w) y = Softmax<axis={axis}>(h) }}", axis) for axis in (0, 1)],
)
def test_an_engine_answers_where_onnx_runtime_cannot(
    graph, is_batch, search, layered, tmp_path, monkeypatch
):
    monkeypatch.setattr(process, "open_session", lambda *_: 1 / 0)
    path, shapes = spelled(tmp_path, graph, **CONSTANTS), ShapeOptions(dims=["n=1:4:8"])
    record = search(layered(), trials=1, path=path, shapes=shapes).record
    assert record.evidence.reference == "an FP32 engine"
    assert [each.is_batch for each in record.dimensions] == [is_batch]
