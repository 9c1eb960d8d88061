"""`--input-type` and `--output-type`, from the options to the search's gate."""

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.core.arrays.saved_sets import load_sets
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.request.resolve import Options, resolve
from tacticopt.rewrites.applying import describe_model
from tests.networks import residual_network, save
from tests.rewrites.narrow import NARROW, PIXELS, written
from tests.searching import Recorder
from tests.tuning.pixels import imagenet, pixels

MIXED = """g (float[1,3,4,4] x, float[1,1,4,4] mask, float[1,8] z, int64[1] n)
    => (float[1,3,4,4] y, float[1,8] w, int64[1] m) { y = Mul(x, mask) w = Neg(z) m = Neg(n) }"""
FILES = "inputs.npz", "reference.npz"
ONE = "g (float[2,3,4,4] x) => (float[2,3,4,4] y) { y = Neg(x) }"
# The fake back end times only layers like Concat.
TIMED = ONE.replace("y = Neg(x)", "t = Concat<axis = 0>(x) y = Neg(t)")


def resolved(text, folder, **options):
    return resolve(Options(**options), describe_model(written(text, folder)), CpuBuilder(1))


@pytest.mark.parametrize(
    ("option", "wanted"),
    [
        ("FP16", {"x": "float16", "mask": "float16", "z": "float16"}),
        (["uint8", "fp16"], {"x": "uint8", "mask": "float16", "z": "float16"}),
        (["mask=fp32", "fp16", "x=uint8"], {"x": "uint8", "z": "float16"}),
        ({"z": "float16"}, {"z": "float16"}),
    ],
)
def test_a_bare_type_goes_to_the_tensors_that_it_suits(tmp_path, option, wanted):
    preprocess = "unit" if "uint8" in wanted.values() else None
    request = resolved(
        MIXED, tmp_path, input_types=option, output_types="fp16", preprocess=preprocess
    ).request
    assert {name: kind.dtype for name, kind in request.input_types.items()} == wanted
    assert request.output_types == {"y": "float16", "w": "float16"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"input_types": "int8"}, "no input type 'int8'"),
        ({"output_types": "uint8"}, "no output type 'uint8'"),
        ({"input_types": "q=fp16"}, "no input 'q'"),
        ({"input_types": "n=fp16"}, "it is int64"),
        ({"input_types": ["x=fp16", "x=uint8"]}, "two types"),
        ({"input_types": "uint8"}, "nothing says how"),
        ({**PIXELS, "input_types": "z=uint8"}, "does not look like pictures"),
        ({**PIXELS, "preprocess": "clip"}, "no preprocessing 'clip'"),
        ({**PIXELS, "input_types": "fp16"}, "need --inputs"),
    ],
)
def test_bad_types_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        resolved(MIXED, tmp_path, **options)


def test_a_type_that_changes_nothing_keeps_the_plain_key_and_says_so(tmp_path):
    text = "g (uint8[1,4,4,3] x) => (uint8[1,4,4,3] y) { y = Identity(x) }"
    found = resolved(text, tmp_path, input_types="uint8", output_types="fp16")
    assert found.request.canonical() == {}
    assert ["has no effect" in notice for notice in found.notices] == [True, True]


def test_dynamic_channels_are_taken_from_the_shapes(tmp_path):
    text = "g (float[n,c,h,w] x) => (float[n,c,h,w] y) { y = Neg(x) }"
    grey = resolved(text, tmp_path, shapes=ShapeOptions("x:2x1x4x4"), **PIXELS).request
    assert len(grey.input_types["x"].factors) == 1
    with pytest.raises(InputError, match="known number of channels"):
        resolved(text, tmp_path, inputs={"x": np.zeros((2, 5, 4, 4), "f")}, **PIXELS)


def test_the_scaling_of_a_function_is_measured(tmp_path):
    def caffe(picture):
        return np.moveaxis(np.asarray(picture.resize((4, 4)))[..., ::-1] - [104.0, 117, 123], 2, 0)

    found = resolved(ONE, tmp_path, input_types="uint8", preprocess=caffe)
    kind = found.request.input_types["x"]
    assert (kind.factors, kind.terms) == ((1, 1, 1), (-104, -117, -123))
    assert "in BGR" in found.notices[0]
    for more in (
        lambda picture: caffe(picture) ** 3,
        lambda picture: caffe(picture)[[1, 0, 2]],
        lambda picture: caffe(picture.convert("L").convert("RGB")),
    ):
        with pytest.raises(InputError, match="does more to the pixels"):
            resolved(ONE, tmp_path, input_types="uint8", preprocess=more)


def test_points_beside_a_picture_are_no_pixels(tmp_path):
    text = "g (float[1,3,4,4] x, float[1,9,3] p) => (float[1,3,4,4] y, float[1,9,3] q) "
    text += "{ y = Neg(x) q = Neg(p) }"
    found = resolved(text, tmp_path, input_types=["uint8", "fp16"], preprocess="unit").request
    assert {name: kind.is_pixels for name, kind in found.input_types.items()} == {
        "x": True,
        "p": False,
    }


def test_arrays_may_be_the_engines_pixels_or_the_models_floats(tmp_path):
    given = pixels(2, side=4)
    for inputs in ({"x": given}, {"x": imagenet(given)}, iter([given])):
        (batch,) = resolved(ONE, tmp_path, inputs=inputs, **PIXELS).dataset
        assert np.allclose(batch.inputs["x"], imagenet(given), atol=1e-6)
    with pytest.raises(InputError, match="pixels in HWC"):
        resolved(ONE, tmp_path, inputs={"x": np.moveaxis(given, 3, 1)}, **PIXELS)


def test_int8_is_calibrated_and_every_engine_takes_pixels(search, layered, tmp_path):
    given, path = pixels(32), save(residual_network(), tmp_path)
    options = {"inputs": {"image": imagenet(given)}, "precision": "int8", "tolerance": 0.1}
    result = search(layered(), trials=4, path=path, **options, **NARROW)
    assert result.settings["precision"].startswith("int8")
    assert set(result.record.outcome.baselines) == {"default", "expert"}
    assert all(trial.is_accurate for trial in result.record.trials)
    (first, *_), (reference, *_) = (load_sets(result.entry / f) for f in FILES)
    assert any(np.array_equal(first["image"], batch) for batch in np.split(given, 8))
    assert reference["logits"].dtype == np.float32


@pytest.mark.parametrize(
    ("body", "scale", "options", "message"),
    [
        ("y = Neg(x)", 9, PIXELS, "not pictures with the engine's scaling"),
        ("y = Neg(x)", 1e6, {"input_types": "fp16"}, "beyond FP16's largest"),
        ("y = Mul(x, x)", 1e3, {"output_types": "fp16"}, "rounding of --output-type alone"),
        ("y = Sin(x)", 1e4, {"input_types": "fp16"}, "rounding of --input-type alone"),
    ],
)
def test_inputs_that_the_types_cannot_carry_are_refused_before_any_build(
    search, layered, tmp_path, body, scale, options, message
):
    path, progress = written(ONE.replace("y = Neg(x)", body), tmp_path), Recorder()
    inputs = {"x": scale * np.random.default_rng(0).random((2, 3, 4, 4), "f")}
    with pytest.raises(InputError, match=message):
        search(layered(), path=path, inputs=inputs, progress=progress, **options)
    assert not progress.trials


def test_rounding_to_pixels_counts_against_the_gate(search, layered, tmp_path):
    inputs = {"x": np.random.default_rng(0).random((2, 3, 4, 4), "f")}
    options = {"inputs": inputs, "precision": "tf32", "tolerance": 0.05, **PIXELS}
    result = search(layered(), trials=1, path=written(TIMED, tmp_path), **options)
    assert result.record.accuracy.worst.error > 0.005
    assert any("does not hold whole pixels" in notice for notice in result.record.notices)


def test_pictures_with_another_scaling_are_refused_though_they_are_in_range(
    search, layered, tmp_path
):
    inputs = {"image": np.moveaxis(pixels(4) / np.float32(255), 3, 1)}
    with pytest.raises(InputError, match="8-bit pictures, but not with the scaling"):
        search(layered(), path=save(residual_network(), tmp_path), inputs=inputs, **PIXELS)


def test_a_reference_engine_has_the_models_own_inputs(search, layered, tmp_path, monkeypatch):
    monkeypatch.setattr("tacticopt.tuning.validation.reference.write_reference", lambda *_: False)
    path = written(TIMED, tmp_path)
    result = search(layered(), trials=1, path=path, **NARROW)
    assert result.record.evidence.reference == "an FP32 engine"
    (first, *_), (reference, *_) = (load_sets(result.entry / f) for f in FILES)
    assert reference["y"].dtype == np.float32
    assert np.allclose(reference["y"], -imagenet(first["x"]), atol=1e-6)
