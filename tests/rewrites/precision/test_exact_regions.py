"""Powers, indices and sampling grids stay FP32 however they are spelled, and layers do not."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto
from onnx.reference import ReferenceEvaluator

from tacticopt.rewrites.precision.guards import guarded_nodes
from tests import fragile
from tests.networks import save
from tests.rewrites.lowered import converted, network, types_of

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def outputs(case, folder, precision="fp16"):
    """The model's result and the lowered model's, whose innocent layer must be lowered."""
    before = case.model()
    after = converted(save(before, folder), precision)
    onnx.checker.check_model(after, full_check=True)
    assert types_of(after)["layer"] != TensorProto.FLOAT
    return [ReferenceEvaluator(m).run(None, case.inputs)[0].astype(float) for m in (before, after)]


@pytest.mark.parametrize("name", [*fragile.POWERS, *fragile.GRIDS])
def test_a_power_keeps_its_range_and_a_grid_its_pixels(name, tmp_path):
    wanted, got = outputs((fragile.POWERS | fragile.GRIDS)[name], tmp_path)
    assert np.linalg.norm(got - wanted) < 3e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", fragile.INDICES)
def test_an_index_keeps_every_digit(name, tmp_path):
    wanted, got = outputs(fragile.INDICES[name], tmp_path)
    assert np.abs(got - wanted).max() < 0.02


@pytest.mark.parametrize("name", ["rows and columns", "table of ids"])
def test_an_index_keeps_every_digit_in_bf16(name, tmp_path):
    wanted, got = outputs(fragile.INDICES[name], tmp_path, "bf16")
    assert np.abs(got - wanted).max() < 0.02


def test_a_builder_that_lowers_by_itself_is_told_of_the_sampler_too(tmp_path):
    path = save(fragile.GRIDS["shifted"].model(), tmp_path)
    assert guarded_nodes(path, "fp16") == ["flow", "a", "grid", "sampled"]


BLOCKS = "".join(f"f{n} = MatMul(r{n}, w); r{n + 1} = Add(r{n}, f{n});" for n in range(6))
FLOATS = "f = Cast<to=1>(n); c = Unsqueeze(f, last);"
RMS = "{0}q = Mul({1}, {1}); {0}v = ReduceMean<axes=[-1]>({0}q); {0}r = Pow({0}v, minus_half);"
HARMLESS = {
    "a mask": f"{FLOATS} a = Mul(h, c); b = MatMul(a, w); m = Mul(b, c)",
    "a mask turned over": f"{FLOATS} d = Sub(one, c); e = Mul(d, k1e4); m = Sub(h, e)",
    "a position": f"{FLOATS} r0 = Add(h, c); {BLOCKS} m = Relu(r6)",
    "a scale from a shape": "s = Shape(h); t = Gather(s, last); f = Cast<to=1>(t); r = Sqrt(f);"
    "m = Div(h, r)",
    "pixels": "u = Cast<to=2>(n); f = Cast<to=1>(u); g = Div(f, k300); m = Add(h, g)",
    "log-probabilities": "a = MatMul(h, w); p = Softmax(a); m = Log(p)",
    "a squared ReLU": "a = Relu(h); b = Mul(a, a); m = MatMul(b, w)",
}


@pytest.mark.parametrize("name", HARMLESS)
def test_what_merely_joins_activations_is_not_guarded(name, tmp_path):
    assert guarded_nodes(save(network(HARMLESS[name]), tmp_path), "fp16") == []


@pytest.mark.parametrize(
    "body",
    [
        f"{RMS.format('a', 'h')} a = Mul(h, ar); f0 = MatMul(a, w); {RMS.format('b', 'f0')}"
        "m = Mul(f0, br)",
        f"a = Mul(h, h); f0 = MatMul(a, w); {RMS.format('b', 'f0')} m = Mul(f0, br)",
        f"{FLOATS} r0 = Add(h, c); {BLOCKS} m = Floor(r6)",
    ],
)
def test_no_layer_is_guarded_for_a_normalization_or_a_position(body, tmp_path):
    guarded = guarded_nodes(save(network(body), tmp_path), "fp16")
    assert {"h", "f0", "r1", "y"}.isdisjoint(guarded)


def test_a_layer_with_one_input_is_no_transform_of_points(tmp_path):
    body = "a = Cast<to=1>(n); b = Sub(a, ten); layer = MatMul(b, spread)"
    case = fragile.Fragile("(int64[8,1] n) => (float[8,8] layer)", body, {})
    assert guarded_nodes(save(case.model(), tmp_path), "fp16") == ["a", "b"]


def test_a_cache_that_a_layer_reads_is_not_guarded(tmp_path):
    case = fragile.Fragile(
        "(float[1,8,8] past, float[1,1,8] x) => (float[1,9,8] present, float[1,9,8] y)",
        "k = MatMul(x, w); present = Concat<axis=1>(past, k); y = MatMul(present, w)",
        {},
    )
    assert guarded_nodes(save(case.model(), tmp_path), "fp16") == []
