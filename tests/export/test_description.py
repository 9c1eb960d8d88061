"""The JSON file beside an engine says enough to run it, to pad its calls and to scale pictures."""

import hashlib
import json
import runpy
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
from PIL import Image, ImageOps

import tacticopt as library
from tacticopt.core import files
from tacticopt.core.records.record import ChangedSample, TaskFigure
from tacticopt.core.records.request import InputType
from tacticopt.core.records.tensors import ShapeRange, TensorSpec, Whole
from tacticopt.data.pictures.preprocessing import open_preprocessor
from tacticopt.data.shapes.resolve import ShapeOptions
from tests import encoders, padded_models
from tests.conftest import ROOT, run_python
from tests.fakes.driver import memory_at
from tests.fakes.tensorrt import StandInBackend
from tests.store.targets import TARGET

pytestmark = pytest.mark.usefixtures("reference_in_process", "short_races")

EXAMPLE = ROOT / "examples" / "run_engine.py"
ALONE = f"""
import runpy, sys
sys.modules["tacticopt"] = None
runpy.run_path({str(EXAMPLE)!r}, run_name="__main__")
"""


@pytest.fixture
def described(command, tmp_path):
    def export(entry):
        command("export", entry, "--output", "out/net.engine", "--force")
        return json.loads((tmp_path / "out" / "net.engine.json").read_bytes())

    return export


def cuda_on(driver):
    """The calls of cuda-bindings that the example makes."""
    kept, succeed = [], lambda *arguments: (0, 0)

    def allocate(size):
        kept.append(np.empty(size, np.uint8))
        return 0, kept[-1].ctypes.data

    def copy(destination, source, size):
        memory_at(destination, size)[:] = memory_at(source, size)
        return (0,)

    names = "cuInit cuCtxSetCurrent cuDevicePrimaryCtxRetain cuStreamCreate cuStreamSynchronize"
    calls = dict.fromkeys([*names.split(), "cuMemFree"], succeed)
    return SimpleNamespace(**calls, cuMemAlloc=allocate, cuMemcpyHtoD=copy, cuMemcpyDtoH=copy)


@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
def test_an_engine_runs_from_its_description_alone(
    described, search, request, monkeypatch, tmp_path, is_real
):
    path = padded_models.write("pairs", tmp_path)
    dims, inputs = padded_models.dims_of("pairs"), padded_models.call("pairs", 3, 17)
    np.savez(tmp_path / "inputs.npz", **inputs)
    words = [str(tmp_path / name) for name in ("out/net.engine.json", "inputs.npz", "outputs.npz")]
    if is_real:
        about = described(library.search(path, dims=dims, trials=1, precision="tf32").entry)
        run_python("-c", ALONE, *words, cwd=tmp_path)
    else:
        request.getfixturevalue("rtx")
        backend, shapes = StandInBackend(), ShapeOptions(dims=dims)
        about = described(search(backend, path=path, shapes=shapes, trials=1).entry)
        runtime = backend.runtime()
        monkeypatch.setitem(sys.modules, "tensorrt_rtx", runtime.library.trt)
        monkeypatch.setattr("cuda.bindings.driver", cuda_on(runtime.driver), raising=False)
        monkeypatch.setattr(sys, "argv", ["example", *words])
        with runtime.driver.activate():
            runpy.run_path(str(EXAMPLE), run_name="__main__")
        first = runtime.library.trt.contexts[-1].first_run
        assert list(first["x"]) == about["launch"]["first_launch"]["x"]
    wanted = encoders.answer(path, inputs)
    found = np.load(tmp_path / "outputs.npz")["y"]
    np.testing.assert_allclose(found, wanted, atol=2e-2 * abs(wanted).max(), strict=True)
    assert about["latency"]["engine_ms"]["value"] > 0
    assert about["accuracy"]["errors"][0]["error"] <= about["accuracy"]["tolerance"]


@pytest.mark.parametrize("name", ["self_attention", "pad_token", "decoder"])
def test_a_call_that_is_padded_as_described_keeps_its_answer(described, tmp_path, name):
    path, knobs = padded_models.write(name, tmp_path), {"buckets": True}
    dims = padded_models.dims_of(name)
    about = described(library.search(path, dims=dims, knobs=knobs, trials=1, backend="cpu").entry)
    dimensions = about["buckets"]["dimensions"]
    assert len(dimensions) == 2
    session, added = onnxruntime.InferenceSession(str(tmp_path / "out" / about["engine"])), 0
    for sizes in [(3, 17), (5, 2), (7, 31)]:
        padded, cuts = dict(inputs := padded_models.call(name, *sizes)), []
        for each in dimensions:
            tensor, (axis, *_) = next(iter(each["size_of"].items()))
            size = inputs[tensor].shape[axis]
            added += (more := min(n for n in each["sizes"] if n >= size) - size)
            for tensor, axes in each["inputs"].items():
                ends = (more, 0) if each["in_front"] else (0, more)
                widths = [ends if at in axes else (0, 0) for at in range(padded[tensor].ndim)]
                fill = about["buckets"]["fills"].get(tensor, 0)
                padded[tensor] = np.pad(padded[tensor], widths, constant_values=fill)
            part = slice(more, None) if each["in_front"] else slice(-more or None)
            cuts += [(out, axis, part) for out, axes in each["outputs"].items() for axis in axes]
        names = [each["name"] for each in about["outputs"]]
        found = dict(zip(names, session.run(names, padded), strict=True))
        for output, axis, part in cuts:
            found[output] = found[output][(*[slice(None)] * axis, part)]
        for array, wanted in zip(found.values(), session.run(names, inputs), strict=True):
            np.testing.assert_allclose(array, wanted, atol=1e-4, strict=True)
    assert added


def with_pictures(tuned, preprocess, **changes):
    model = replace(tuned.record.model, inputs=(TensorSpec("x", "float32", (1, 3, 56, 56)),))
    request = replace(tuned.record.request, shapes={}, preprocess=preprocess, **changes)
    return tuned.add(model=model, request=request)


@pytest.mark.parametrize("preprocess", ["imagenet", "yolo", "unit"])
def test_a_picture_that_is_prepared_as_described_is_the_one_that_was_judged(
    described, tuned, tmp_path, preprocess
):
    entry = with_pictures(tuned, preprocess)
    pixels = described(entry.folder)["inputs"][0]["pixels"]
    assert (pixels["layout"], pixels["channels"], pixels["scaled_by"]) == ("CHW", "RGB", "caller")
    ramps = np.meshgrid(np.arange(128) * 2, np.arange(64) * 3)
    picture = Image.fromarray(np.dstack([*ramps, ramps[0] * 0 + 40]).astype(np.uint8))
    resize, size = pixels["resize"], (56, 56)
    whole = [round(side / share) for side, share in zip(size, resize["kept"], strict=True)]
    method = Image.Resampling[resize["filter"].upper()]
    if resize["method"] == "letterbox":
        resized = ImageOps.pad(picture, size, method, tuple(resize["ground"]))
    elif resize["method"] == "crop":
        resized = ImageOps.crop(ImageOps.fit(picture, whole, method), (whole[0] - 56) // 2)
    else:
        resized = ImageOps.crop(picture.resize(whole, method), (whole[0] - 56) // 2)
    found = np.moveaxis(np.asarray(resized) * pixels["factors"] + pixels["terms"], -1, 0)
    own = open_preprocessor(preprocess, entry.record.model.inputs, tmp_path)
    wanted = own.prepare(picture, {"x": (1, 3, 56, 56)}).inputs["x"].floats()[0]
    np.testing.assert_allclose(found, wanted, atol=2 * max(pixels["factors"]))


def test_an_inner_tensor_is_no_picture(described, tuned):
    entry = with_pictures(tuned, "unit")
    model = entry.record.model
    whole = Whole("whole.onnx", replace(model, inputs=(replace(model.inputs[0], name="image"),)))
    part = tuned.add(model=replace(model, whole=whole), request=entry.record.request)
    assert described(part.folder)["inputs"][0]["pixels"] is None


def test_a_processor_that_is_out_of_reach_is_said_to_be(command, tuned):
    entry = with_pictures(tuned, "hf:./moved")
    done = command("export", entry.folder, "--output", "out")
    assert "does not say how to prepare pictures" in " ".join(done.stderr.split())


def test_a_users_function_is_not_run_and_only_what_the_engine_does_is_stated(described, tuned):
    kind = InputType("uint8", (0.5, 0.25, 1.0), (0.0, 1.0, 2.0), is_transposed=True)
    entry = with_pictures(tuned, "absent:prepare", input_types={"x": kind})
    (tensor,) = described(entry.folder)["inputs"]
    assert (tensor["dtype"], tensor["shape"]) == ("uint8", [1, 56, 56, 3])
    assert tensor["pixels"] == {
        "layout": "HWC",
        "channels": None,
        "resize": None,
        "scaled_by": "engine",
        "factors": [0.5, 0.25, 1.0],
        "terms": [0.0, 1.0, 2.0],
    }


@pytest.mark.parametrize(
    ("backend", "version", "dtype"),
    [
        ("tensorrt", "8.5.3", "int32"),
        ("tensorrt", "10.3", "int64"),
        ("tensorrt-rtx", "1.4", "int64"),
    ],
)
def test_the_tensors_are_the_engines_own(described, tuned, backend, version, dtype):
    ids = TensorSpec("x", "int64", ("batch", "length"))
    request = replace(tuned.record.request, shapes={"x": ShapeRange((1, 9), (1, 9), (8, 9))})
    about = described(
        tuned.add(
            target=replace(TARGET, backend=backend, version=version),
            model=replace(tuned.record.model, inputs=(ids,)),
            request=request,
        ).folder
    )
    (tensor,) = about["inputs"]
    assert (tensor["dtype"], tensor["shape"], tensor["axes"]) == (dtype, [-1, 9], list(ids.dims))
    assert about["profiles"] == [{"x": {"min": [1, 9], "opt": [1, 9], "max": [8, 9]}}]
    assert (about["requires"]["library"], about["requires"]["version"]) == (backend, version)
    first = {"x": [8, 9]} if backend == "tensorrt-rtx" else None
    assert about["launch"]["first_launch"] == first


def test_a_large_engines_checksum_is_a_plain_one(described, tuned, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BLOCK_BYTES", 100)
    about, content = described(tuned.add().folder), (tmp_path / "out" / "net.engine").read_bytes()
    wanted = {"bytes": len(content), "sha256": hashlib.sha256(content).hexdigest()}
    assert about["files"] == {"net.engine": wanted}


def test_no_samples_name_and_no_path_is_given_away(described, tuned, tmp_path):
    changed = (ChangedSample("patient-17.png", "cat to dog"),)
    task = TaskFigure("top1", "top-1 accuracy", 0.9, 0.89, -0.01, -0.02, 0, 50, changed=changed)
    about = described(tuned.add(task=task, plugins=(str(tmp_path / "libown.so"),)).folder)
    assert (about["accuracy"]["task"]["candidate"], about["requires"]["plugins"]) == (
        0.89,
        ["libown.so"],
    )
    assert "patient" not in json.dumps(about)
    assert str(tmp_path.parent) not in json.dumps(about)


def test_only_an_earlier_description_is_replaced_unasked(command, tuned, tmp_path):
    words = "export", tuned.entry, "--output", "net.engine"
    (file := tmp_path / "net.engine.json").write_text('{"mine": true}')
    assert "--force" in command(*words, status=2).stderr
    assert (file.read_text(), (tmp_path / "net.engine").exists()) == ('{"mine": true}', False)
    file.write_text('{"schema": "tacticopt.engine"}')
    command(*words)
    assert json.loads(file.read_bytes())["engine"] == "net.engine"
