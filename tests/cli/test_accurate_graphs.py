"""`convert` makes its graph accurate on the inputs, as ONNX's own evaluator confirms."""

from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnxruntime import quantization

from tacticopt.backends.tensorrt.library import Release
from tacticopt.export import convert as converting

RANDOM = np.random.default_rng(0)
W, V = (RANDOM.normal(size=(32, 32)).astype("f") / 6 for _ in range(2))
X = RANDOM.normal(size=(64, 32)).astype("f")
SCALED = (
    "h = MatMul(x, w)  far = Mul(h, a)  kept = Abs(far)  near = Mul(kept, b)  y = MatMul(near, v)"
)
BRANCHED = """h = MatMul(x, w)  top = ReduceMax<keepdims=0>(x)  c = Greater(top, b)
    near = If(c) <then_branch = t () => (float[16,32] p) {
                      far = Mul(h, a)  kept = Abs(far)  p = Mul(kept, b) },
                  else_branch = e () => (float[16,32] q) { q = Neg(h) }>  y = MatMul(near, v)"""
# The offset swallows FP16's digits.
SHIFTED = (
    "h = MatMul(x, w)  far = Add(h, a)  kept = Abs(far)  near = Add(kept, b)  y = MatMul(near, v)"
)
PLAIN = "h = MatMul(x, w)  biased = Add(h, a)  r = Relu(biased)  y = MatMul(r, v)"


def write(body, outputs="float[16,32] y", opset=17, **constants):
    header = f'<ir_version: 8, opset_import: ["": {opset}]>'
    model = onnx.parser.parse_model(f"{header} g (float[16,32] x) => ({outputs}) {{ {body} }}")
    for name, value in {"w": W, "v": V, **constants}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    onnx.save(model, "m.onnx")


def true_error(x):
    with np.errstate(all="ignore"):
        exact, low = (ReferenceEvaluator(p).run(None, {"x": x})[0] for p in ("m.onnx", "low.onnx"))
    return np.linalg.norm(low - exact) / np.linalg.norm(exact)


@pytest.fixture
def convert(command, monkeypatch, reference_in_process):
    monkeypatch.setattr(converting, "import_library", lambda *_: Release("tensorrt", "11.0"))

    def run(*words, x=None, status=0):
        if x is not None:
            np.save("x.npy", x)
        given = ("--inputs", "x.npy") * (x is not None)
        common = ("--backend=tensorrt", "--force", "-o", "low.onnx")
        return command("convert", "m.onnx", *common, *given, *words, status=status)

    return run


@pytest.mark.parametrize(
    ("body", "a", "b", "loudness"),
    [
        (SCALED, 1e3, 1e-3, 100),
        (SCALED, 1e-4, 1e4, 1e-3),
        (BRANCHED, 1e3, 1e-3, 100),
        (SHIFTED, 500, -500, 1),
    ],
    ids=["overflow", "underflow", "overflow in a branch", "cancellation"],
)
def test_the_graph_is_accurate_on_the_inputs(convert, body, a, b, loudness):
    write(body, a=a, b=b)
    found = convert("--json", x=(x := X[:16] * np.float32(loudness))).json
    assert found["recipe"]["fp32_nodes"]
    assert true_error(x) <= 0.01
    assert found["accuracy"]["outputs"][0]["error"] == pytest.approx(true_error(x), abs=2e-3)
    assert onnx.TensorProto.FLOAT16 in {
        t.data_type for t in onnx.load("low.onnx").graph.initializer
    }


@pytest.mark.parametrize(
    "steps",
    [
        "s = Mul(h, a)  z = Mul(s, s)",
        "s = Sigmoid(h)  t = Add(s, one)  u = Add(t, a)  k = Abs(u)  d = Sub(k, a)  z = Div(h, d)",
    ],
    ids=["overflow", "a divisor that rounds to 0"],
)
def test_made_up_inputs_are_heeded_too(convert, steps):
    write(f"h = MatMul(x, w)  {steps}  y = MatMul(z, v)", a=8192, one=1)
    assert "on made-up inputs" in " ".join(convert().stdout.split())
    assert true_error(X[:16]) <= 0.01


@pytest.mark.parametrize(
    ("words", "least", "most"),
    [
        ("--precision fp16", 1e-4, 1e-3),
        ("--precision fp16 --input-type fp16 --output-type fp16", 1e-4, 1e-3),
        ("--precision bf16", 1e-3, 1e-2),
        ("--precision int8+fp16", 5e-3, 5e-2),
        ("--precision fp8", 2e-2, 1e-1),
    ],
)
def test_the_error_is_printed_and_a_healthy_graph_is_left_alone(convert, words, least, most):
    write(PLAIN, opset=12 if "bf16" in words else 17, a=0.1)
    found = convert(*words.split(), "--json", x=X).json
    assert least < found["accuracy"]["outputs"][0]["error"] < most
    assert not found["recipe"]["fp32_nodes"]
    assert not found["recipe"]["unquantized"]


def test_quantization_leaves_out_layers_or_is_refused(convert):
    write(PLAIN, a=0.1)
    whole = convert("--precision=fp8", "--json", x=X).json["accuracy"]["outputs"][0]["error"]
    said = convert("--precision=fp8", f"--tolerance={0.9 * whole}", x=X).stdout
    assert "1 node not quantized" in said
    assert "simulated l2 error" in said
    Path("low.onnx").unlink()
    for precision in ("int8", "fp16"):
        refused = convert("--precision", precision, "--tolerance=1e-5", x=X, status=2)
        assert "larger --tolerance" in refused.stderr
    assert not Path("low.onnx").exists()


def test_a_weakly_typed_builder_is_told_which_nodes_need_fp32(convert, monkeypatch):
    monkeypatch.setattr(converting, "import_library", lambda *_: Release("tensorrt", "10.16"))
    write(SHIFTED, a=500, b=-500)
    assert "--layerPrecisions=" in convert(x=X).stderr


def test_inputs_are_not_replaced_through_a_link(convert):
    write(PLAIN, a=0.1)
    with Path("low.onnx").open("wb") as file:
        np.save(file, X)
    Path("real.npy").symlink_to("low.onnx")
    assert "made from" in convert("--inputs=real.npy", status=2).stderr


def test_an_input_that_is_also_an_output_keeps_its_name(convert):
    write(PLAIN, "float[16,32] y, float[16,32] x", a=0.1)
    assert "returns it as 'x__passthrough'" in convert().stderr
    onnx.checker.check_model(model := onnx.load("low.onnx"), full_check=True)
    names = [value.name for value in (*model.graph.input, *model.graph.output)]
    assert names == ["x", "y", "x__passthrough"]


def quantize(**options):
    class Reader(quantization.CalibrationDataReader):
        feeds = iter([{"x": X[:16]}])

        def get_next(self):
            return next(self.feeds, None)

    write("h = Gemm(x, w, a)  r = Relu(h)  y = MatMul(r, v)", a=W[0])
    if options.pop("dynamic", False):
        quantization.quantize_dynamic("m.onnx", "m.onnx")
    else:
        quantization.quantize_static("m.onnx", "m.onnx", Reader(), **options)


@pytest.mark.parametrize(
    ("options", "fault"),
    [
        ({"extra_options": {"QuantizeBias": False}}, "zero points"),
        ({"activation_type": quantization.QuantType.QUInt8}, "uint8"),
        ({"activation_type": quantization.QuantType.QInt16}, "16-bit"),
        ({"quant_format": quantization.QuantFormat.QOperator}, "QGemm"),
        ({"dynamic": True}, "MatMulInteger"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_onnx_runtimes_quantization_is_refused_as_such(convert, rtx, monkeypatch, options, fault):
    quantize(**options)
    refusals = [convert("--json", status=2).json["cure"]]
    monkeypatch.setattr(converting, "import_library", lambda *_: rtx)
    refusals.append(convert("--json", "--backend=tensorrt-rtx", status=2).json["cure"])
    assert all(
        fault in cure and "float model" in cure and "plugin" not in cure for cure in refusals
    )


@pytest.mark.parametrize("per_channel", [False, True])
def test_the_quantization_that_the_cure_advises_is_taken(convert, rtx, monkeypatch, per_channel):
    quantize(extra_options={"ActivationSymmetric": True}, per_channel=per_channel)
    convert(x=X)
    monkeypatch.setattr(converting, "import_library", lambda *_: rtx)
    convert("--backend=tensorrt-rtx")
