"""Searches of a range of shapes: their traffic, their buckets, and what `load` does with them."""

from collections import Counter

import numpy as np
import onnxruntime
import pytest

import tacticopt as library
from tacticopt.core.records.buckets import Buckets, Padding
from tacticopt.core.records.request import Served
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.data.traffic import tally
from tacticopt.tuning.buckets import choose_buckets
from tests import cases, padded_models
from tests.fakes.noisy import TRANSFERS_MS
from tests.networks import save
from tests.report.pages import page_of
from tests.searching import Recorder

RANGE = ShapeOptions(dims=["batch=1:8:32"])
SIZES = [(1, 3), (2, 39), (5, 17), (8, 9), (3, 30), (5, 17)]

pytestmark = pytest.mark.usefixtures("reference_in_process", "short_races")


def searched(command, folder, name, *options):
    path = padded_models.write(name, folder)
    (folder / "calls").mkdir()
    for seed, sizes in enumerate(SIZES):
        np.savez(folder / "calls" / f"{seed}.npz", **padded_models.call(name, *sizes, seed))
    dims = [word for each in padded_models.dims_of(name) for word in ("--dim", each)]
    words = ("--inputs", "calls", "--backend", "cpu", "--trials", 1, "--name", name)
    return path, command("search", path, *dims, *words, *options)


@pytest.mark.parametrize(
    ("name", "padded"),
    [
        ("self_attention", {"batch", "sequence"}),
        ("decoder", {"batch", "past"}),
        ("maximum", {"batch"}),
        ("flattened", set()),
    ],
)
def test_load_pads_what_may_be_padded_and_keeps_every_answer(command, tmp_path, name, padded):
    path, done = searched(command, tmp_path, name, "--set", "buckets=on", "--json")
    buckets, traffic = done.json["buckets"], done.json["traffic"]
    assert buckets.keys() == padded
    assert len(traffic["unpadded"]) == 2 - len(padded)
    assert traffic["origin"] == "inputs"
    assert {"winner", "exported", "default"} == traffic["times"].keys()
    reference = onnxruntime.InferenceSession(str(path))
    with library.load(name, tmp_path / "engines", contexts=2) as engine:
        session, seen = engine._pool.sessions[0]._session, set()
        run, first = session.run, engine.inputs[0].name
        session.run = lambda names, arrays: seen.add(len(arrays[first])) or run(names, arrays)
        for batch, length in np.random.default_rng(0).integers(1, (9, 40), (30, 2)):
            inputs = padded_models.call(name, batch, length)
            expected = reference.run(None, inputs)
            for found, wanted in zip(engine(inputs).values(), expected, strict=True):
                np.testing.assert_allclose(found, wanted, atol=1e-5, strict=True)
    assert max(seen) == 8
    assert seen <= set(buckets.get("batch", range(1, 9)))


def test_a_row_with_no_token_is_answered_unpadded(command, tmp_path):
    path, _ = searched(command, tmp_path, "self_attention", "--set", "buckets=on")
    inputs = padded_models.call("self_attention", 3, 6)
    inputs["mask"][1] = 0
    with library.load("self_attention", tmp_path / "engines") as engine:
        (expected,) = onnxruntime.InferenceSession(str(path)).run(None, inputs)
        np.testing.assert_allclose(engine(inputs)["y"], expected, atol=1e-5)


def test_a_row_that_is_hidden_by_less_than_the_padding_is_answered_unpadded(command, tmp_path):
    path, _ = searched(command, tmp_path, "additive_mask", "--set", "buckets=on")
    inputs = padded_models.call("additive_mask", 3, 6)
    inputs["mask"][1] = -9999
    with library.load("additive_mask", tmp_path / "engines") as engine:
        assert "sequence" in engine.record.outcome.buckets.sizes
        (expected,) = onnxruntime.InferenceSession(str(path)).run(None, inputs)
        np.testing.assert_allclose(engine(inputs)["y"], expected, atol=1e-3)


def test_a_peak_over_all_rows_makes_them_no_batch_where_it_changes_no_output(command, tmp_path):
    _, done = searched(command, tmp_path, "floor_under_the_peak", "--set", "buckets=on", "--json")
    assert done.json["buckets"] == {}
    with library.load("floor_under_the_peak", tmp_path / "engines") as engine:
        assert "'peak' is computed over all rows" in engine.record.dimensions[0].objection


def test_every_command_knows_the_traffic_and_the_buckets(command, tmp_path):
    _, done = searched(command, tmp_path, "maximum", "--set", "buckets=on")
    screen = " ".join(done.stdout.split())
    assert "calls in mixed order, with the shapes of your input sets Buckets batch " in screen
    assert "Not padded sequence, since padding it changes 'y'" in screen
    assert "through load, from host arrays to host arrays" in screen
    (timed,) = command("bench", "maximum", "--json").json["engines"]
    assert timed["calls"] >= 4
    (timed,) = command("bench", "maximum", "--dim", "batch=2", "--json").json["engines"]
    assert timed["calls"] == 0
    (tmp_path / "new").mkdir()
    for length in (3, 9, 20):
        np.savez(tmp_path / f"new/{length}.npz", **padded_models.call("maximum", 2, length))
    (timed,) = command("bench", "maximum", "--inputs", "new", "--json").json["engines"]
    assert timed["calls"] == 3
    command("verify", "maximum", "--max-slowdown", "100000%")
    for words in ("path", "export -o plain", "export --format triton -o repository"):
        said = " ".join(command(*words.split(), "maximum").stderr.split())
        assert "as another runtime makes it" in said
    command("export", "maximum", "--output", "shipped.zip")
    command("import", "shipped.zip", "--store", "elsewhere")
    command("verify", "maximum", "--store", "elsewhere", "--max-slowdown", "100000%")


def test_a_model_that_runs_on_no_resized_input_is_timed_at_its_optimum(command, tmp_path):
    nodes = [cases.node("GatherElements", ["x", "edges"], "y")]
    inputs = [cases.value("x", ["nodes"]), cases.value("edges", ["nodes"], cases.INT64)]
    path = save(cases.model(nodes, inputs, [cases.value("y", ["nodes"])]), tmp_path)
    (tmp_path / "graphs").mkdir()
    for size in (5, 30, 60):
        arrays = {"x": np.arange(size, dtype="f"), "edges": np.arange(size)[::-1]}
        np.savez(tmp_path / "graphs" / f"{size}.npz", **arrays)
    options = ("--inputs", "graphs", "--backend", "cpu", "--trials", 1, "--json")
    traffic = command("search", path, *options).json["traffic"]
    assert traffic["origin"] == "optimum"
    assert [each["shapes"]["x"] for each in traffic["calls"]] == [[30]]
    command("verify", path, "--max-slowdown", "100000%")


def test_the_processor_pads_only_on_request(command, tmp_path):
    _, done = searched(command, tmp_path, "self_attention", "--json")
    assert (done.json["buckets"], done.json["settings"]["buckets"]) == ({}, False)


def test_one_shape_has_no_buckets_to_set(command, model):
    refused = command("search", model("plain"), "--backend", "cpu", "--set", "buckets=on", status=2)
    assert "every input has a single shape" in " ".join(refused.stderr.split())


def test_buckets_win_where_a_change_of_shape_loses_the_graph(search, layered, model):
    record = search(layered(), trials=2, path=model("open_batch"), shapes=RANGE).record
    outcome = record.outcome
    assert outcome.traffic.origin == "range"
    batches = [each.shapes["x"][0] for each in outcome.replayed]
    assert (len(batches), min(batches), round(np.median(batches))) == (32, 1, 8)
    assert batches != sorted(batches)
    assert outcome.settings["buckets"]
    assert not outcome.baselines["expert"].settings["buckets"]
    assert [point["x"][0] for point in outcome.buckets.ready] == [*outcome.buckets.sizes["batch"]]
    whole = outcome.calls["winner"].mean_ms
    assert whole == pytest.approx(outcome.latency_ms.value + TRANSFERS_MS, rel=0.02)
    assert whole < outcome.calls["exported"].mean_ms < outcome.calls["default"].mean_ms
    assert "As in another runtime" in page_of(record).sections["result"]


@pytest.mark.parametrize("error", [0.005, 0.5])
def test_graphs_that_go_wrong_when_kept_cost_the_buckets_alone(search, layered, model, error):
    backend = layered(kept_graphs_error=error)
    record = search(backend, trials=2, path=model("open_batch"), shapes=RANGE).record
    assert (record.outcome.buckets, record.outcome.settings["precision"]) == (None, "fp16")
    assert any(notice.startswith("No buckets are used") for notice in record.notices)


def test_buckets_that_are_asked_for_and_go_wrong_are_named(search, layered, model):
    options = {"path": model("open_batch"), "shapes": RANGE, "knobs": ["buckets=on"]}
    with pytest.raises(library.NoAccurateEngineError):
        search(layered(kept_graphs_error=0.5), trials=2, progress=(seen := Recorder()), **options)
    assert any(notice.endswith("without --set buckets=on.") for notice in seen.notices)


def test_a_crash_after_the_race_does_not_cost_the_search(search, layered, model):
    backend = layered(crashes_in_calls=True)
    record = search(backend, trials=2, path=model("open_batch"), shapes=RANGE).record
    assert backend.lines("crashed")
    assert record.outcome.calls.keys() == {"winner", "exported", "expert", "default"}


def test_a_resumed_search_keeps_its_traffic(search, layered, model):
    options = {"path": model("open_batch"), "shapes": RANGE}
    first = search(layered(), trials=2, **options).record.outcome.traffic
    progress = Recorder()
    assert search(layered(), trials=4, progress=progress, **options).record.outcome.traffic == first
    assert "Checking which dimensions may be padded" not in progress.stages


def test_the_busiest_buckets_get_profiles_where_those_are_faster(search, layered, model):
    backend = layered(bucket_profiles=3)
    record = search(backend, trials=12, path=model("open_batch"), shapes=RANGE).record
    winner, outcome = record.winner, record.outcome
    assert (winner.origin, winner) == ("profiles", record.trials[-1])
    whole, *own = record.build.profiles
    assert whole == record.request.shapes
    assert [each["x"].min for each in own] == [each["x"].max for each in own]
    calls = Counter(outcome.buckets.place(c.shapes).padded(c.shapes)["x"] for c in outcome.replayed)
    assert [calls[each["x"].opt] for each in own] == [count for _, count in calls.most_common(3)]
    assert outcome.gains["bucket_profiles"] > 1.03
    assert "3 buckets with a profile" in page_of(record).sections["trials"]


@pytest.mark.parametrize(
    ("trials", "knobs", "count"),
    [(2, [], 0), (2, ["bucket_profiles=on"], 3), (12, ["bucket_profiles=off"], 0), (6, [], 2)],
)
def test_profiles_take_only_their_share_of_the_limits(search, layered, model, trials, knobs, count):
    options = {"path": model("open_batch"), "shapes": RANGE, "knobs": knobs}
    record = search(layered(bucket_profiles=3), trials=trials, **options).record
    assert max(len(trial.recipe.profiles) for trial in record.trials) == count


def test_profiles_are_built_within_the_budget(search, layered, model):
    options = {"path": model("open_batch"), "shapes": RANGE}
    record = search(layered(bucket_profiles=3), budget=300, **options).record
    assert record.winner.origin == "profiles"
    assert record.effort.spent_s <= 300


def chosen(calls, cost, most=32, recurring=()):
    rows, columns = ({"x": (axis,)} for axis in (0, 1))
    paddings = (
        Padding("batch", rows, rows, sizes=(32,)),
        Padding("length", columns, columns, sizes=(128,)),
    )
    ranges = {"x": ShapeRange((1, 8), (8, 64), (32, 128))}
    unseen = [Served({"x": (b, n)}, 1 / 16) for b in (1, 4, 12, 32) for n in (16, 48, 80, 128)]
    sample, unsized = (
        tally([{"x": shape} for shape in calls]),
        Buckets(paddings, {}, {"x": (32, 128)}),
    )
    return choose_buckets(unsized, ranges, sample, unseen, recurring, cost, most)


def test_buckets_follow_the_traffic_and_the_cost():
    calls = [(batch, length) for batch in (1, 2, 3) for length in range(20, 33)]
    buckets = chosen(calls, lambda size: 1 + size / 50)
    assert {1, 2, 3, 32} <= set(buckets.sizes["batch"])
    assert {32, 128} <= set(buckets.sizes["length"])
    assert len(buckets.ready) == np.prod([len(each) for each in buckets.sizes.values()]) <= 32
    assert len(chosen(calls, lambda size: 1 + size / 50, most=4).ready) == 4
    # Where size costs nothing, one graph is enough.
    assert chosen(calls, lambda size: 1 + 0 * size).ready == ({"x": (32, 128)},)


def test_a_shape_that_recurs_is_a_bucket():
    buckets = chosen([(5, 77)], lambda size: 1 + 0 * size, recurring=[{"x": (5, 77)}])
    assert {"x": (5, 77)} in buckets.ready
