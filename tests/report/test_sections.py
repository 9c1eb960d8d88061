"""Each section says what the record holds, and owns up to what it lacks."""

import math
import re
from dataclasses import replace

import matplotlib
import numpy as np
import pytest

from tacticopt.core.records.record import Accuracy, OutputError
from tacticopt.core.records.serving import format_rate
from tacticopt.core.records.timing import Layer, Race
from tacticopt.core.text import format_ms, printable
from tacticopt.measure.statistics import estimate
from tacticopt.report.html.page import render
from tacticopt.report.html.runners import caveats_of, layers_of, runners_of, steps_of
from tacticopt.report.html.subjects import ReportSubject
from tacticopt.report.summary import format_ratio
from tacticopt.store.entry import Entry
from tests.report.pages import Page, page_of
from tests.report.records import HOSTILE, VERSIONS, confirmation, full_record, trial
from tests.serving.plans import planned

RECORD = full_record()
# A warning from Matplotlib would reach the user's terminal.
pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")


def with_outcome(**changes):
    return replace(RECORD, outcome=replace(RECORD.outcome, **changes))


@pytest.fixture(scope="module")
def page():
    return page_of(RECORD, versions={"demo": VERSIONS})


def test_the_questions_come_in_their_order(page):
    order = ["result", "gain", "trust", "trials", "knobs", "layers", "use", "history"]
    assert list(filter(None, page.sections)) == order


def test_a_serving_plan_is_plotted_against_the_rate(tmp_path):
    entry = planned(Entry(tmp_path, RECORD), gpus=2, notices=(HOSTILE,))
    page = Page(render(ReportSubject("demo", entry)))
    for words in ("5,000 requests/s at a p99 of 7.500 ms", "requests a second", "2 GPUs", "limit"):
        assert words in page.sections["serving"]
    assert not page.tags["script"]


@pytest.mark.parametrize("name", ["default", "expert"])
def test_the_result_has_each_speed_up_with_its_interval(page, name):
    ratio = RECORD.outcome.baselines[name].speedup
    said = f"the {name} baseline {ratio.value:.2f}x {ratio.low:.2f} to {ratio.high:.2f} Faster than"
    assert said in page.sections["result"]


def test_each_gain_gets_the_interval_of_its_two_engines(page):
    steps = steps_of(RECORD.outcome)
    assert [step.after_ms for step in steps] == pytest.approx([2.0, 1.0, 0.8], rel=0.005)
    for step, truth in zip(steps, (1.25, 2.0, 1.25), strict=True):
        assert step.interval.low < truth < step.interval.high < 1.02 * step.interval.low
        assert f"{step.cause} {format_ratio(step.interval)} faster" in page.sections["gain"]


@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("result", "2 caveats"),
        ("gain", "1 node kept in FP32 softmax 1 node not quantized stem"),
        ("gain", "1 tactic pinned Layer Tactic conv hmma"),
        ("gain", "x:1x16 75.0% 0.5000 x:8x16 25.0% 1.700"),
        ("trust", "The GPU was throttled."),
        ("trust", "checked on made-up inputs"),
        ("trust", "2 rounds: 1 run again, 1 kept. Their loads are shaded"),
        ("trust", "Disturbed rounds in load 3: 2"),
        ("trust", "GPU clock (MHz)"),
        ("trust", "3 1580 3201 45 190 0 2 heat"),
        ("trust", "1 beyond the scale"),
        ("trust", "0, 5 no setting differs from the winner's 2 4.0%"),
        ("trials", "6 of 10 trials passed"),
        ("trials", "l2 error 0.2 on 'y', above 0.01"),
        ("trials", "'y' has NaN"),
        ("trials", "workspace=1KiB No room"),
        ("trials", "averaging=16 too big"),
        ("knobs", "cuda_graph: off → on 9 pairs 1.25x (1.25 to 1.25) faster"),
        ("knobs", "pairs that a verdict needs: precision"),
        ("knobs", "never alone between two timed builds: workspace."),
        ("layers", "conv + relu hmma 75.0% 0.6000 fp16 gemm wide_tile"),
        ("layers", "2 of 3 groups of layers changed against the expert"),
        ("layers", "expert: fp16 narrow_tile winner: fp16 wide_tile 0.2500 0.1500 -0.1000"),
        ("layers", "Another tactic: 1 group, -0.1000 ms"),
        ("layers", "conv, relu expert: fp16 sgemm in 2 layers winner: fp16 hmma 0.7000 0.6000"),
        (
            "history",
            "2026-01-03 02:00 UTC this entry a new engine for the same model 0.8000 -20.0%",
        ),
        ("history", "a changed model 0.8400 +5.0%"),
    ],
)
def test_it_says(page, section, words):
    assert words in page.sections[section]


def test_loads_that_lie_far_apart_are_a_caveat():
    race, lane = RECORD.outcome.confirmation, RECORD.outcome.lane
    uneven = replace(race.lanes[lane], figures=(0.8,) * 7 + (1.2,))
    record = with_outcome(confirmation=replace(race, lanes=race.lanes | {lane: uneven}))
    (*_, last) = caveats_of(record, runners_of(record.outcome)[0])
    assert "slowest load took 50% longer" in last


def test_a_changed_tactic_comes_before_larger_changes():
    layers = {
        "trial 0 graph": (Layer("copy", 0.5), Layer("a", 0.1, tactic="x"), Layer("b", 0.1)),
        "trial 9 graph": (Layer("fold", 0.3), Layer("a", 0.1, tactic="y"), Layer("b", 0.2)),
    }
    outcome = with_outcome(layers=layers).outcome
    changed = layers_of(outcome, runners_of(outcome)).changed
    assert [(kind, pair.nodes) for kind, (pair,) in changed.items()] == [
        ("Another tactic", ("a",)),
        ("Only in the winner", ("fold",)),
        ("Only in the baseline", ("copy",)),
    ]


def test_every_trial_that_ran_is_a_point_in_both_charts(page):
    marked = re.findall(r"Trial (\d+): ", page.sections["trials"])
    assert [marked.count(str(number)) for number in range(10)] == [2, 2, 2, 2, 1, 2, 2, 2, 2, 2]


def test_it_is_small_and_refers_to_nothing_but_itself(page):
    ids = page.attributes["id"]
    targets = [*page.attributes["href"], *re.findall(r"url\((.*?)\)", page.source)]
    assert len(set(ids)) == len(ids)
    assert set(targets) - {f"#{name}" for name in ids} == {"data:,"}
    assert not page.attributes["src"]
    assert page.tags["svg"] == 9
    assert len(page.source) < 200_000


def test_hostile_names_are_text_in_tables_and_charts(page):
    odd = page_of(full_record(HOSTILE), versions={"demo": VERSIONS})
    assert set(odd.tags) == set(page.tags)
    assert set(odd.attributes) <= set(page.attributes)
    for section in ("result", "gain", "trust", "trials", "knobs", "use"):
        assert printable(HOSTILE) in odd.sections[section], section
    assert f"Trial 6: passed, 0.9000 ms, -fuse{printable(HOSTILE)}=on" in odd.sections["trials"]


def test_dollars_in_a_chart_are_no_formula_whatever_the_matplotlibrc():
    odd = {"-$\\x$<i>名": "on"}
    own = [t for t in RECORD.trials if t.screening_ms]
    trials = (*own, *(replace(t, number=10 + t.number, settings=t.settings | odd) for t in own))
    with matplotlib.rc_context({"text.usetex": True, "svg.fonttype": "path"}):
        source = page_of(replace(RECORD, trials=trials)).source
    assert ">-$\\x$&lt;i&gt;名: default → on</text>" in source


OLD_RACE = replace(RECORD.outcome.confirmation, disturbances=())
NO_TACTICS = {lane: (Layer("all", 0.0),) for lane in RECORD.outcome.layers}
ONE_LOAD = confirmation(loads=1)
UNBOUNDED = estimate(ONE_LOAD.lanes["trial 9 graph"].figures)
EXACT = Accuracy(0.0, (OutputError("y", "l2", 0.0),))
LACKS = {
    "older": (
        with_outcome(layers={}, served_ms=(), confirmation=OLD_RACE),
        ["does not say in which loads", "x:1x16 75.0% x:8x16"],
    ),
    "no telemetry or tactics": (
        with_outcome(confirmation=Race(OLD_RACE.lanes), layers=NO_TACTICS),
        ["no telemetry", "does not name its tactics", "0 of 1 group"],
    ),
    "one trial": (
        replace(with_outcome(baselines={}, gains={}), trials=(trial(9, 0.8, 0.0),), accuracy=EXACT),
        ["1 of 1 trial passed", "l2 error 0 The tolerance is 0"],
    ),
    "one load, a newer cause": (
        with_outcome(confirmation=ONE_LOAD, latency_ms=UNBOUNDED, gains={"magic": 0.9}),
        ["to inf", "magic 0.90x"],
    ),
    "far apart": (
        replace(
            RECORD,
            trials=(
                trial(0, 900.0, 1e30, settings={"averaging": 1}),
                trial(1, 1, math.inf),
                trial(2, 1),
                trial(9, 0.8, 1e-12),
            ),
        ),
        ["1e+30", "∞"],
    ),
}


@pytest.mark.parametrize("lack", LACKS)
def test_a_lacking_record_gets_a_whole_report(lack):
    record, phrases = LACKS[lack]
    page = page_of(record, versions={"demo": VERSIONS[:1]})
    assert [phrase for phrase in phrases if phrase not in page.text] == []
    assert "history" not in page.sections
    assert ("layers" in page.sections) == bool(record.outcome.layers)
    assert not re.search(r"\bNone\b|too few to say", page.text)
    assert "empty" not in page.attributes["class"]
    assert not re.search(r"\bnan\b", page.source)


def test_the_result_says_what_won_with_its_p99_and_throughput(page):
    samples = np.array(RECORD.outcome.confirmation.lanes["trial 9 graph"].samples)
    result = page.sections["result"]
    assert "Trial 9 won. It differs from the default build in precision=fp16, averaging=8" in result
    assert f"(p99) {format_ms(np.percentile(samples, 99))} ms" in result
    assert f"Throughput {format_rate(1000 / samples.mean())} calls/s" in result


def test_a_messages_backticks_become_code_and_nothing_else_does():
    page = page_of(replace(RECORD, notices=("Run `tacticopt <b>doctor` or <i>wait.",)))
    assert "Run <code>tacticopt &lt;b&gt;doctor</code> or &lt;i&gt;wait." in page.source
    assert "`" not in page.text


def test_each_rewrite_has_its_gain_or_says_why_not():
    knobs = ("fold_stem", "tanh_gelu", "merge_convs", "prune_tokens")
    off = dict.fromkeys(knobs, False)
    on = off | dict.fromkeys(knobs[:3], True)
    built = [
        (0.8, on),
        (0.96, on | {"fold_stem": False}),
        (0.76, on | {"tanh_gelu": False}),
        (1, off),
    ]
    trials = tuple(trial(9 + n, ms, settings=own) for n, (ms, own) in enumerate(built))
    gain = page_of(replace(RECORD, trials=trials), rewrites=dict.fromkeys(knobs, "Does")).sections[
        "gain"
    ]
    assert "fold_stem Does yes 1.20x 1 pair tanh_gelu Does yes 0.95x 1 pair" in gain
    assert "merge_convs Does yes never switched alone" in gain
    assert "prune_tokens" not in gain
