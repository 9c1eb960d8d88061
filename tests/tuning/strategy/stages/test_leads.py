from tacticopt.backends.tensorrt.knobs import L2_TILING_LIMIT, TILING
from tacticopt.core.records.knobs import Capabilities, Knob
from tacticopt.core.records.record import Accuracy, OutputError, Trial
from tacticopt.core.records.request import Request
from tacticopt.tuning.strategy.proposal import History
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.stages.leads import Leads, combine_gains
from tacticopt.tuning.strategy.stages.sampling import explore


def test_leads_that_gained_side_by_side_are_combined_on_the_leader():
    switches = [
        Knob(name, "", (False, True), False, leads=(True,)) for name in ("good", "better", "bad")
    ]
    space = Space(Capabilities((Knob("type", "", ("a", "b"), "a"), *switches), "type"), Request())
    accuracy = Accuracy(1.0, (OutputError("y", "l2", 0.0),))
    times = [({}, 1.0), ({"good": True}, 0.97), ({"bad": True}, 1.1), ({"type": "b"}, 0.9)]
    times += [({"type": "b", "better": True}, 0.8)]
    trials = [
        Trial(n, space.start | change, "passed", "", screening_ms={"plain": ms}, accuracy=accuracy)
        for n, (change, ms) in enumerate(times)
    ]
    combined = combine_gains(History(space, trials, {}, 9))
    assert combined == {"type": "b", "good": True, "better": True, "bad": False}


def tiling_history(**allowed):
    knobs = Knob("type", "", ("a",), "a"), TILING, L2_TILING_LIMIT
    space = Space(Capabilities(knobs, "type", builds_vary=True), Request(knobs=allowed))
    passed = {
        "screening_ms": {"plain": 1.0},
        "accuracy": Accuracy(1.0, (OutputError("y", "l2", 0.0),)),
    }
    return History(space, [Trial(0, space.start, "passed", "", **passed)], {}, 9)


def test_optuna_never_limits_the_l2_cache_without_tiling():
    history = tiling_history()
    choices = {"type": ["a"], "tiling": ["none", "fast"], "l2_tiling_limit": ["4MiB"]}
    drawn = (explore(history, choices, [], seed) for seed in range(12))
    pairs = {(each["tiling"], each["l2_tiling_limit"]) for each in drawn}
    assert pairs == {("none", "default"), ("fast", "4MiB")}


def test_a_limit_that_is_asked_for_turns_tiling_on_unless_that_is_ruled_out():
    assert tiling_history(l2_tiling_limit=("4MiB",)).space.start["tiling"] == "moderate"
    assert (
        tiling_history(l2_tiling_limit=("4MiB",), tiling=("none",)).space.start["tiling"] == "none"
    )
    leads = Leads().propose(tiling_history(l2_tiling_limit=("4MiB", "default")), None)
    assert [p.settings["tiling"] for p in leads if p.settings["l2_tiling_limit"] == "4MiB"] == [
        "moderate"
    ]
