"""No export carries the user's real inputs unasked, and `verify` still works on what it carries."""

import shutil
import zipfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.records.recipe import CALIBRATION_FILE
from tacticopt.core.records.record import ChangedSample, TaskFigure
from tacticopt.store.entry import STAND_IN_FILES, Entry, Key
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tacticopt.tuning.validation.stand_ins import save_stand_ins
from tests import cases
from tests.conftest import run_python
from tests.store.targets import TARGET

IDS = np.random.default_rng(7).integers(0, 500, (12, 2, 6))
SERVING = ("--store", "serving")
# Times on a shared processor must not decide a test.
VERIFY = ("verify", "m", *SERVING, "--max-slowdown", "100000%", "--json")


def classifier(seed):
    rng = np.random.default_rng(seed)
    nodes = [
        cases.node("Gather", ["table", "ids"], "rows"),
        cases.node("ReduceMean", ["rows"], "logits", axes=[1], keepdims=0),
    ]
    ids, logits = (
        cases.value("ids", ["n", 6], onnx.TensorProto.INT64),
        cases.value("logits", ["n", 5]),
    )
    return cases.model(nodes, [ids], [logits], [cases.weight(rng, "table", (500, 5))])


@pytest.fixture(scope="module")
def _searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("private")
    onnx.save(classifier(0), folder / "m.onnx")
    (folder / "requests").mkdir()
    for number, ids in enumerate(IDS):
        np.savez(folder / f"requests/patient-{number}.npz", ids=ids)
    words = ("search", "m.onnx", "--inputs=requests", "--gate=top1", "--dim=n=1:2:4", "--name=m")
    locks = str(folder / "locks")
    run_python(
        "-m",
        "tacticopt",
        *words,
        "--backend=cpu",
        "--trials=1",
        cwd=folder,
        TACTICOPT_LOCK_DIR=locks,
    )
    return folder / "engines"


@pytest.fixture
def store_with(_searched, tmp_path, reference_in_process):
    """Makes `engines` hold the searched entry under a changed record, without some files."""

    def make(without=(), more=(), **changes):
        (entry,) = Names(Store(_searched)).entries("m")
        record, store = replace(entry.record, **changes), Store(tmp_path / "engines")
        files = [entry.folder / name for name in record.files if name not in without]
        slot = store.slot(Key(record.model, record.request, record.target))
        Names(store).set("m", added := slot.add(record, [*files, *more]))
        return added

    make.record = Names(Store(_searched)).entries("m")[0].record
    return make


def leaks(path):
    files = [path] if Path(path).is_file() else filter(Path.is_file, Path(path).rglob("*"))
    data = b"".join(Path(file).read_bytes() for file in files)
    secrets = [b"patient", np.array("patient").tobytes(), *map(bytes, IDS.reshape(-1, 6))]
    return any(secret in data for secret in secrets)


def imported(command, archive="m.zip"):
    return Entry.read(
        Path(command("import", archive, *SERVING, "--json").json["entries"][0]["entry"])
    )


@pytest.mark.parametrize("without", [(), STAND_IN_FILES], ids=["today's", "an earlier release's"])
def test_an_archive_has_nothing_real_and_verifies(command, store_with, tmp_path, without):
    changed = (ChangedSample("patient-3.npz", "1 became 2"),)
    task = TaskFigure("top1", "agreement", 1.0, 0.9, -0.1, -0.2, 0.0, 10, changed=changed)
    accuracy = replace(store_with.record.accuracy, task=task)
    (calibration := tmp_path / CALIBRATION_FILE).write_bytes(IDS.tobytes())
    store_with(
        without,
        [calibration],
        model_path="gone.onnx",
        task=task,
        accuracy=accuracy,
        trials=tuple(replace(trial, accuracy=accuracy) for trial in store_with.record.trials),
        notices=("patient-9.npz was left out.",),
    )
    command("export", "m", "-o", "m.zip")
    assert not leaks("m.zip")
    assert command("import", "m.zip", "--json").json["entries"][0]["status"] == "unchanged"

    entry = imported(command)
    assert command(*VERIFY).json["accuracy"]["outputs"][0]["gate"] == "l2"
    assert entry.timing_inputs()["ids"].shape == (2, 6)
    command("export", "m", *SERVING, "-o", "again.zip")
    command("export", "m", *SERVING, "-o", "triton", "--format", "triton")
    assert not any(map(leaks, ("again.zip", "triton", "serving")))
    assert "max_batch_size: 4" in Path("triton/m/config.pbtxt").read_text()

    onnx.save(classifier(1), wrong := tmp_path / entry.record.engine_file)
    files = [wrong, *(entry.folder / name for name in entry.record.files if name != wrong.name)]
    serving = Store("serving")
    Names(serving).set("m", serving.slot(entry.key).add(entry.record, files))
    assert command(*VERIFY, status=1).json["regressions"] == ["accuracy"]


def test_real_inputs_are_shipped_when_asked_for(command, store_with):
    entry = store_with()
    command("export", "m", "-o", "m.zip", "--with-inputs")
    assert leaks("m.zip")
    assert imported(command).record == entry.record
    assert "--with-inputs" in command("export", "m", "-o", "p", "--with-inputs", status=2).stderr


@pytest.mark.parametrize("without", [(), STAND_IN_FILES])
def test_triton_warms_up_on_made_up_ids_and_drops_earlier_real_ones(command, store_with, without):
    store_with(without)
    words = ("export", "m", "--format", "triton", "-o", "triton")
    command(*words, "--with-inputs")
    assert leaks("triton")
    command(*words)
    assert not leaks("triton")
    (file,) = Path("triton/m/warmup").iterdir()
    assert file.name in Path("triton/m/config.pbtxt").read_text()
    assert np.fromfile(file, "int64").max() < 500


def test_an_earlier_gpu_entry_is_compared_with_its_model_or_refused(command, store_with):
    def store(precision, **changes):
        outcome = replace(store_with.record.outcome, settings={"precision": precision})
        store_with(STAND_IN_FILES, target=TARGET, outcome=outcome, **changes)

    store("fp16")
    command("export", "m", "-o", "m.zip")
    assert not leaks("m.zip")
    assert imported(command).record.evidence.kept_sets_error == 0.1
    for precision, changes in (("int8", {}), ("fp16", {"model_path": "gone.onnx"})):
        store(precision, **changes)
        assert "--with-inputs" in command("export", "m", "-o", "no.zip", status=2).stderr
        assert not Path("no.zip").exists()
    command("export", "m", "-o", "found.zip", "--model", store_with.record.model_path)
    assert "no warm-up" in command("export", "m", "-o", "t", "--format", "triton").stderr
    assert not leaks("t")


def test_an_earlier_entry_is_asked_about_its_batch_before_it_leaves(command, store_with):
    store_with(STAND_IN_FILES, dimensions=None, model_path="gone.onnx")
    triton, model = ("export", "m", "--format=triton", "-o"), store_with.record.model_path
    command(*triton, "by-engine")
    assert "max_batch_size: 4" in Path("by-engine/m/config.pbtxt").read_text()
    command(*triton, "asked", "--model", model)
    assert "max_batch_size: 4" in Path("asked/m/config.pbtxt").read_text()
    command("export", "m", "-o", "m.zip", "--model", model)
    assert imported(command).record.dimensions[0].is_batch


def test_positive_inputs_stand_in_where_noise_gives_nan(tuned, tmp_path):
    def logarithm(inputs, outputs):
        with np.errstate(invalid="ignore"):
            save_sets(outputs, ({"y": np.log(each["x"])} for each in SavedSets(inputs)))

    inputs, outputs = save_stand_ins(tuned.record.interface, tuned.entry, tmp_path, logarithm)
    assert [len(each["x"]) for each in SavedSets(inputs)] == [4, 1, 8]
    assert all(np.isfinite(each["y"]).all() for each in SavedSets(outputs))


def test_no_export_replaces_the_model_or_inputs(command, tuned, tmp_path):
    (home := tmp_path / "project").mkdir()
    shutil.copy(tuned.model, home / "model.onnx")
    retrained = home / "retrained.onnx"
    retrained.write_bytes(b"newer weights")
    tuned.add("demo", model_path=str(retrained))
    (tmp_path / "link").symlink_to(home)
    (tmp_path / "page.html").symlink_to(retrained)
    np.savez(home / "inputs.npz", x=np.ones(3))
    shutil.copy(home / "inputs.npz", home / "inputs.zip")
    (home / "labels.txt").write_text("1\n")
    before = {file: file.read_bytes() for file in home.iterdir()}
    for words in (
        ("export", "-o", "link"),
        ("export", "-o", "link/new/.."),
        ("export", "-o", "link/new/../inputs.npz", "--format=archive"),
        ("export", "-o", "link/retrained.onnx"),
        ("export", "-o", "link/retrained.onnx", "--format=onnx", f"--model={tuned.model}"),
        *(("export", "-o", file, "--format=archive") for file in before),
        *(("report", "-o", file) for file in (*before, "page.html")),
    ):
        done = command(words[0], "demo", *words[1:], "--force", "--store=store", status=2)
        assert "Change --output" in done.stderr
    assert {file: file.read_bytes() for file in home.iterdir()} == before
    for _ in range(2):
        for words in (("a.zip",), ("out",), ("a.onnx", "--format=onnx", f"--model={tuned.model}")):
            command("export", "demo", "--store=store", "--force", "-o", *words)
    assert zipfile.is_zipfile("a.zip")
