from tacticopt.core.records.knobs import Capabilities, Knob
from tacticopt.core.records.record import Accuracy, OutputError, Trial
from tacticopt.core.records.request import Request
from tacticopt.tuning.strategy.proposal import History
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.stages.leads import combine_gains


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
