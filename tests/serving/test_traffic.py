"""A plan's requests are those of the entry's traffic."""

from collections import Counter
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import pytest

from tacticopt.backends.choice import BackendChoice
from tacticopt.cli.views.plan import advice_command
from tacticopt.core.records.request import Served
from tacticopt.core.records.serving import Advice, Goal, ServerConfig, requests_in
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.core.records.traffic import Traffic
from tacticopt.core.serial import from_json, to_json
from tacticopt.serving.job import EntryPlanning, PlanJob, PlanningResult
from tacticopt.serving.planner import Planned
from tacticopt.store.entry import Entry, write_plan
from tests import padded_models
from tests.conftest import remade
from tests.serving.plans import made_up_plan
from tests.store.targets import TARGET

RANGES = {"x": ShapeRange((1, 1), (1, 16), (256, 64))}


def calls_of(*calls):
    return tuple(Served({"x": (rows, length)}, weight) for rows, length, weight in calls)


SCATTERED = calls_of(*((1, length, 1 / 32) for length in range(1, 33)))
SKEWED = calls_of((1, 16, 0.98), (1, 32, 0.01), (1, 64, 0.01))


@pytest.fixture
def on_gpu(tuned):
    def add(traffic):
        outcome = replace(tuned.record.outcome, settings={"cuda_graph": True}, traffic=traffic)
        request = replace(tuned.record.request, shapes=RANGES)
        return tuned.add(target=TARGET, outcome=outcome, request=request)

    return add


def plan_of(entry, **changes):
    result = PlanningResult(Planned(made_up_plan(**changes), 1.0), 0)
    return EntryPlanning(entry, Goal(10), 1).run(lambda job: result)


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ((True, True), {(1, 8): 0.75, (1, 32): 0.25}),
        ((True, False), {(1, 32): 0.6, (1, 8): 0.4}),
        ((False, True), {(1, 32): 0.6, (8, 8): 0.2, (1, 8): 0.2}),
    ],
)
def test_a_request_is_a_row_of_a_batched_call_or_else_the_whole_call(options, expected):
    requests = requests_in(calls_of((8, 8, 0.2), (1, 32, 0.6), (1, 8, 0.2)), *options)
    found = {each.shapes["x"]: each.weight for each, _ in requests}
    assert (list(found), found) == (list(expected), pytest.approx(expected))


@pytest.mark.parametrize(
    ("traffic", "has_graphs", "largest"),
    [
        (None, True, 128),
        (Traffic("range", calls_of((2, 16, 0.5), (9, 16, 0.5))), True, 128),
        (Traffic("served", SKEWED), True, 42),
        (Traffic("inputs", SKEWED), False, 256),
        (Traffic("served", SCATTERED), True, 2),
        (Traffic("range", SCATTERED), False, 2),
    ],
)
def test_only_graphs_that_triton_gets_and_batches_that_form_are_planned_on(
    on_gpu, traffic, has_graphs, largest
):
    job = EntryPlanning(entry := on_gpu(traffic), Goal(10), 1).job
    assert (job.plan.settings["cuda_graph"], job.choices.batch_sizes[-1]) == (has_graphs, largest)
    assert any("the plan has none" in each for each in plan_of(entry).notices) != has_graphs


def test_scattered_shapes_are_named_as_what_holds_batches_back(on_gpu):
    entry = on_gpu(Traffic("inputs", SCATTERED))
    one_row = replace(made_up_plan().runs[-1], mean_batch=1.0)
    result = PlanningResult(Planned(replace(made_up_plan(), runs=(one_row,)), 1.0), 0)
    plan = EntryPlanning(entry, Goal(10), 1).run(lambda job: result)
    assert ("have 32 shapes" in plan.advice.reason, plan.advice.shapes) == (True, {})
    assert "a sample of 32 calls" in plan.notices[0]


def test_an_advised_search_keeps_the_served_lengths(tuned):
    request = replace(tuned.record.request, served=calls_of((1, 8, 0.75), (1, 32, 0.25)))
    entry = Entry(tuned.entry, remade(tuned.record, request=request))
    advice = Advice("Too small.", {"x": ShapeRange((1, 8), (16, 8), (32, 32))})
    assert "--serve x:16x8@0.75 --serve x:16x32@0.25" in advice_command(tuned.store, entry, advice)


def test_the_device_gets_the_served_rows_and_every_view_says_so(command, tmp_path, monkeypatch):
    path = padded_models.write("self_attention", tmp_path)
    served = ["--serve", "batch=1,sequence=8@3", "--serve", "batch=1,sequence=40@1"]
    options = ["--dim", "batch=1:2:4", "--dim", "sequence=8:8:40", "--backend", "cpu", "--json"]
    found = command("search", path, *served, *options, "--trials", 1).json
    entry, runtime = Entry.read(tmp_path / found["entry"]), BackendChoice("cpu").runtime()
    # A night's worker gets the job as JSON.
    job, seen = from_json(PlanJob, to_json(EntryPlanning(entry, Goal(10), 1).job)), Counter()

    def noting(run, inputs):
        seen[inputs["ids"].shape[1]] += len(inputs["ids"])
        return run(inputs)

    with ExitStack() as opened:
        testbed = job.testbed(runtime, opened)
        testbed.warm(1, range(1, 5))
        (session,) = testbed._sessions
        monkeypatch.setattr(session, "run", partial(noting, session.run))
        batches = len(testbed.serve(ServerConfig(4), [0.0] * 400).service_times)
    assert seen == {8: 300, 40: 100}
    assert batches == pytest.approx(400 * testbed.mix.batches(4).sum(), rel=0.1)

    write_plan(entry.folder, plan_of(entry, shapes=dict.fromkeys(testbed.request, (1, 8))))
    words = "2 shapes from ids:1x8 to ids:1x40, as in --serve"
    assert words in command("show", entry.folder).stdout
    command("report", entry.folder, "--output", "report.html")
    assert words in (tmp_path / "report.html").read_text()
    stored = command("show", entry.folder, "--json").json["plan"]
    shares = {each["shapes"]["ids"][1]: each["weight"] for each in stored["mix"]}
    assert (stored["origin"], shares) == ("served", pytest.approx({8: 0.75, 40: 0.25}))
