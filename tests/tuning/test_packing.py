"""Searches of texts that are mostly padding, and what `load` and the exports make of them."""

import numpy as np
import pytest

import tacticopt as library
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.matching import stored_plan
from tacticopt.core.arrays.packing import text_lengths
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.records.packing import PACKED_ROWS, TEXTS
from tacticopt.core.records.tensors import TensorSpec, TokenMask
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.deploy.engine import Engine
from tacticopt.store.entry import Entry
from tests import encoders
from tests.fakes.tensorrt import StandInBackend

ON = ("--set", "packing=on")
SIZES = [(6, 24), (8, 40), (3, 9), (7, 30), (6, 24)]


@pytest.fixture
def searched(command, tmp_path, quick_searches):
    def run(*options, status=0, fills=None, **variant):
        path, is_fixed = encoders.write(tmp_path, **variant), variant.get("is_fixed")
        (tmp_path / "calls").mkdir(exist_ok=True)
        for seed, sizes in enumerate(SIZES):
            arrays = encoders.call(*(() if is_fixed else sizes), seed=seed)
            arrays["mask"] |= fills or 0
            if variant.get("pooling") == "chosen":
                arrays["place"] = np.zeros((len(arrays["ids"]), 1), "i8")
            if variant.get("pooling") == "decoded":
                arrays["targets"] = arrays["ids"][::-1]
            np.savez(tmp_path / "calls" / f"{seed}.npz", **arrays)
        dims = [] if is_fixed else [word for each in encoders.DIMS for word in ("--dim", each)]
        words = ("--inputs", "calls", "--backend", "cpu", "--trials", 1, "--name", "texts")
        return path, command("search", path, *dims, *words, *options, status=status)

    return run


def words_of(text):
    return " ".join(text.split())


def origins(done):
    return [trial["origin"] for trial in done.json["trials"]]


@pytest.mark.parametrize("buckets", ["on", "off"])
def test_load_packs_every_call_and_keeps_its_answer(searched, tmp_path, buckets):
    options = (*ON, "--set", f"buckets={buckets}", "--json")
    path, done = searched(*options, mask="filled", pooling="mean")
    assert done.json["settings"]["packing"]
    assert done.json["packing"]["rows_share"] < 0.6
    assert done.json["buckets"].keys() == (
        {"batch", "sequence", PACKED_ROWS} if buckets == "on" else set()
    )
    with library.load("texts", tmp_path / "engines", contexts=2) as engine:
        assert [spec.name for spec in engine.inputs] == ["ids", "mask"]
        session, rows = engine._pool.sessions[0]._session, []
        run = session.run
        session.run = lambda names, arrays: rows.append(len(arrays[TEXTS])) or run(names, arrays)
        sizes = np.random.default_rng(0).integers((1, 2), (9, 41), (30, 2))
        for number, each in enumerate(sizes):
            inputs = encoders.call(*each, is_odd=number % 3 == 2)
            if number % 6 == 2:
                # Padded in front, and so beside the places that a bucket adds.
                inputs["mask"][-1] = 1
            wanted = encoders.answer(path, inputs)
            np.testing.assert_allclose(engine(inputs)["y"], wanted, atol=2e-5, strict=True)
        assert sum(rows) < sizes[:, 0].sum()
        full = {"ids": inputs["ids"], "mask": np.ones_like(inputs["mask"])}
        np.testing.assert_allclose(engine(full)["y"], encoders.answer(path, full), atol=2e-5)


@pytest.mark.parametrize("is_fixed", [True, False])
@pytest.mark.parametrize("is_real", [False, pytest.param(True, marks=pytest.mark.gpu)])
@pytest.mark.usefixtures("short_races")
def test_on_tensorrt_the_rows_have_buckets_and_profiles(
    search, request, tmp_path, is_real, is_fixed
):
    path = encoders.write(tmp_path, "biased", "mean", is_fixed=is_fixed)
    sizes = [() if is_fixed else each for each in SIZES]
    calls = [encoders.call(*each, seed=seed) for seed, each in enumerate(sizes * 3)]
    dims, knobs = [] if is_fixed else encoders.DIMS, ["packing=on", "bucket_profiles=on"]
    options = {"trials": 1, "inputs": calls[:3], "knobs": knobs, "precision": "tf32"}
    if is_real:
        backend = BackendChoice(choose_backend("auto"))
        result = library.search(path, dims=dims, store=tmp_path / "store", **options)
    else:
        request.getfixturevalue("rtx")
        backend = StandInBackend()
        result = search(backend, path=path, shapes=ShapeOptions(dims=dims), **options)
    entry = Entry.read(result.entry)
    entry.verify_all()
    plan = stored_plan(entry.folder, entry.record)
    assert entry.packed_files == [plan.engine.name, plan.cache.name]
    assert plan.settings["cuda_graph"]
    # The record describes the plain engine, which is the one that an export gives.
    assert len(entry.record.build.profiles) == 1
    # Over a range, the sizes follow the measured cost, which in so small a model hardly grows.
    assert len(plan.buckets.sizes[PACKED_ROWS]) > is_fixed
    with Engine(entry, backend.runtime().open(plan), contexts=2) as engine:
        assert len(engine._pool.sessions[0]._contexts._contexts) > 1
        for inputs in calls:
            wanted = encoders.answer(path, inputs)
            np.testing.assert_allclose(engine(inputs)["y"], wanted, atol=5e-3, strict=True)


def test_every_command_knows_the_packed_engine_and_exports_the_plain_one(searched, command):
    path, done = searched(*ON, is_fixed=True)
    screen = words_of(done.stdout)
    assert "Packing texts share rows, and need" in screen
    assert "as in another runtime, with no buckets or packing" in screen
    (timed,) = command("bench", "texts", "--json").json["engines"]
    assert timed["calls"] >= 4
    command("verify", "texts", "--max-slowdown", "100000%", "--inputs", "calls")
    command("profile", "texts")
    command("report", "texts", "--output", "report.html")
    for words in ("path", "export -o plain", "export --format triton -o repository"):
        assert "Only tacticopt.load packs" in words_of(command(*words.split(), "texts").stderr)
    exported = [*path.parent.glob("plain/*.onnx"), *path.parent.glob("repository/*/*/*.onnx")]
    assert [file.name for file in exported] == ["model.onnx", "model.onnx"]
    inputs = encoders.call()
    for file in (*exported, command("path", "texts").stdout.strip()):
        np.testing.assert_allclose(
            encoders.answer(file, inputs), encoders.answer(path, inputs), atol=2e-5
        )
    command("export", "texts", "--output", "shipped.zip")
    command("import", "shipped.zip", "--store", "elsewhere")
    command("verify", "texts", "--store", "elsewhere", "--max-slowdown", "100000%")


def test_packing_is_tried_unasked_where_texts_leave_room(searched):
    assert origins(searched("--json")[1])[-1] == "packed"
    assert searched("--json")[1].json["status"] == "cached"
    assert "packed" not in origins(searched("--json", "--set", "packing=off")[1])
    assert "packed" not in origins(searched("--json", fills=1)[1])


def test_a_longer_search_packs_its_leader_once(searched):
    searched(*ON, "--set", "threads=1", is_fixed=True)
    _, done = searched(*ON, "--set", "threads=1", "--trials", 3, "--json", is_fixed=True)
    packed = [trial["finishes"] for trial in done.json["trials"] if trial["origin"] == "packed"]
    assert (len(origins(done)) - len(packed), len(set(packed))) == (3, len(packed))
    assert done.json["settings"]["packing"]


@pytest.mark.parametrize(
    "variant",
    [
        {"pooling": "unmasked_mean"},
        {"pooling": "last"},
        {"pooling": "rare_label"},
        {"mask": "soft"},
    ],
    ids=str,
)
def test_a_model_that_reads_its_padding_is_not_packed(searched, variant):
    _, refused = searched(*ON, status=2, **variant)
    assert "'y' depends on the positions that the mask hides" in words_of(refused.stderr)


@pytest.mark.parametrize(
    "variant", [{"pooling": "chosen"}, {"mask": "none", "pooling": "mean"}], ids=str
)
def test_packing_is_not_offered_where_an_input_picks_or_attention_has_no_mask(searched, variant):
    _, refused = searched(*ON, status=2, **variant)
    assert "packing cannot be set here" in words_of(refused.stderr)


def test_a_second_text_that_is_as_long_by_chance_keeps_its_outputs(searched, tmp_path):
    path, _ = searched(*ON, "--ignore-padding", "--dim", "target=2:16:40", pooling="decoded")
    with library.load("texts", tmp_path / "engines") as engine:
        for length in (encoders.TOKENS, 5):
            inputs = encoders.call(seed=9) | {"targets": np.ones((encoders.ROWS, length), "i8")}
            np.testing.assert_allclose(
                engine(inputs)["y"], encoders.answer(path, inputs), atol=2e-5, strict=True
            )


def test_a_row_with_a_mask_between_on_and_off_shares_with_none():
    values = np.array([[1, 1, 0, 0], [0.9, 0.9, 0, 0], [1, 1, 1, 1], [0, 1, 1, 0]], "f")
    assert text_lengths(values, TokenMask("mask"), width=8) == [2, 8, 4, 8]


def test_outputs_for_each_token_are_not_changed_unasked(searched):
    _, done = searched("--json", pooling="tokens")
    assert "packed" not in origins(done)
    assert any("--ignore-padding would make zeros" in each for each in done.json["notices"])


@pytest.mark.parametrize(("pooling", "packing"), [("tokens", "on"), ("tags", "off")])
def test_ignored_padding_is_zero_in_every_engine(searched, command, tmp_path, pooling, packing):
    path, done = searched("--ignore-padding", "--set", f"packing={packing}", pooling=pooling)
    assert "y is zero where mask hides a token" in words_of(done.stdout)
    asked = ("--max-slowdown", "100000%", "--inputs", "calls", "--locate")
    assert "no tensor departs" in words_of(command("verify", "texts", *asked).stdout)
    command("export", "texts", "--format", "onnx", "-o", "graph.onnx")
    inputs = encoders.call(5, 17, seed=9, is_odd=True)
    wanted = encoders.answer(path, inputs)
    wanted[inputs["mask"] == 0] = 0
    with library.load("texts", tmp_path / "engines") as engine:
        graphs = (engine.path, tmp_path / "graph.onnx")
        for found in (engine(inputs)["y"], *(encoders.answer(each, inputs) for each in graphs)):
            np.testing.assert_allclose(found, wanted, atol=2e-5, strict=True)


def test_padding_that_the_model_does_not_ignore_is_not_zeroed(searched, command, model):
    _, refused = searched("--ignore-padding", status=2, pooling="tokens", mask="soft")
    assert "change the outputs for the others" in words_of(refused.stderr)
    refused = command("search", model("plain"), "--backend", "cpu", "--ignore-padding", status=2)
    assert "needs one mask" in words_of(refused.stderr)


def test_ignored_padding_does_not_dilute_the_gate():
    tags = np.zeros((10, 100), "i8")
    tags[:, :5] = 3
    wrong = tags.copy()
    wrong[0, :5] = 4
    specs, mask = [TensorSpec("y", "int64", (10, 100))], TokenMask("mask", outputs={"y": 2})
    errors = (
        Gate(specs, {}, 0.01, None, m).judge([{"y": tags}], [{"y": wrong}]) for m in (None, mask)
    )
    assert [each.worst.error for each in errors] == pytest.approx([0.005, 0.1])


def test_a_label_on_ignored_padding_is_not_scored():
    scores, labels = np.zeros((20, 10, 4), "f"), np.zeros((20, 10), "i8")
    scores[:, :2, 1], labels[:10, :2] = 1, 1
    specs, mask = [TensorSpec("y", "float32", scores.shape)], TokenMask("mask", outputs={"y": 3})
    gate = Gate(specs, {"y": "top1"}, 0.01, None, mask)
    task = gate.judge([{"y": scores}], [{"y": scores}], [Samples({CLASS: labels})]).task
    assert task.reference == 0.5


def test_a_night_packs_the_new_weights_as_it_did_the_old(searched, command, tmp_path):
    searched(*ON, is_fixed=True)
    lines = ['name = "texts"', 'model = "encoder.onnx"', 'inputs = "calls"', 'backend = "cpu"']
    lines += ["trials = 1", 'max_slowdown = "100000%"', 'set = { packing = "on" }']
    (tmp_path / "tacticopt.toml").write_text("\n".join(["[[models]]", *lines]))
    path = encoders.write(tmp_path, is_fixed=True, seed=1)
    command("rebuild", "tacticopt.toml")
    with library.load("texts", tmp_path / "engines") as engine:
        assert [trial.origin for trial in engine.record.trials] == ["replay", "packed"]
        inputs = encoders.call()
        np.testing.assert_allclose(engine(inputs)["y"], encoders.answer(path, inputs), atol=2e-5)
