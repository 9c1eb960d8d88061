"""A knob is credited only with what matched builds show."""

from dataclasses import replace

import numpy as np
import pytest

from tacticopt.core.records.recipe import Recipe
from tacticopt.report.html.effects import builds_of, knobs_of, twins_of
from tests.report.records import full_record, trial

RECORD = full_record()


def builds(*trials):
    outcome = replace(RECORD.outcome, trial=trials[0].number)
    return builds_of(replace(RECORD, trials=trials, outcome=outcome))


def effects(*trials):
    return {(e.knob, e.new): e for e in knobs_of(builds(*trials)).effects}


def grid(contexts, gain, rng):
    """Averaging changes the time fourfold, and `fuse` by the gain, under 1% of noise."""
    cells = [(averaging, fuse) for averaging in range(1, contexts + 1) for fuse in (False, True)]
    return [
        trial(
            number,
            4 ** (averaging / contexts) / gain**fuse * rng.lognormal(0, 0.01),
            settings={"averaging": averaging, "fuse": fuse},
        )
        for number, (averaging, fuse) in enumerate(cells)
    ]


@pytest.mark.parametrize(("gain", "verdict"), [(1.1, "faster"), (0.9, "slower")])
def test_an_effect_is_found_beside_a_larger_one(gain, verdict):
    effect = effects(*grid(5, gain, np.random.default_rng(0)))["fuse", True]
    assert (effect.pairs, effect.verdict) == (5, verdict)
    assert effect.speedup.value == pytest.approx(gain, rel=0.02)


def test_two_pairs_are_too_few_however_large_the_gap():
    assert effects(*grid(2, 3.0, np.random.default_rng(0)))["fuse", True].verdict is None


def test_an_idle_knob_is_seldom_credited():
    rng = np.random.default_rng(0)
    verdicts = [effects(*grid(3, 1.0, rng))["fuse", True].verdict for _ in range(200)]
    assert verdicts.count("faster") + verdicts.count("slower") <= 10


def test_knobs_that_changed_together_get_no_credit():
    both = trial(1, 0.5, settings={"precision": "int8", "averaging": 1})
    knobs = knobs_of(builds(trial(0, 1.0), both))
    assert [effect.knob for effect in knobs.effects] == ["cuda_graph"]
    assert (knobs.unmatched, knobs.unvaried) == (("precision", "averaging"), ("workspace",))


def test_the_same_two_engines_count_once():
    trials = [
        trial(
            2 * streams + fuse,
            0.5 if fuse else 1.0,
            settings={"streams": streams, "fuse": fuse},
            same_as=fuse if streams else None,
        )
        for streams in range(4)
        for fuse in (0, 1)
    ]
    found = effects(*trials)
    assert (found["fuse", 1].ratios, found["fuse", 1].verdict) == ((2.0,), None)
    assert (found["streams", 3].ratios, found["streams", 3].identical) == ((), 2)
    assert found["cuda_graph", True].pairs == 2


def test_identical_builds_share_settings_and_recipe_and_chose_their_own_tactics():
    groups = twins_of(
        builds(
            trial(0, 1.0),
            trial(1, 1.1),
            trial(2, 0.5, origin="replay"),
            trial(3, 0.5, recipe=Recipe(tactics={})),
            trial(4, 2.0, recipe=Recipe(fp32_nodes=("a",))),
        )
    )
    assert [list(group.times) for group in groups] == [[0, 1], [4]]
    assert groups[0].spread == pytest.approx(0.1)
