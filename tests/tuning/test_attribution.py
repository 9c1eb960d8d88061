"""The steps from the default baseline to the winner, on trials whose true factors are known."""

import math

import pytest

from tacticopt.core.records.knobs import Capabilities, Knob
from tacticopt.core.records.record import PLAIN, Trial
from tacticopt.core.records.request import Request
from tacticopt.rewrites.registry import REWRITES
from tacticopt.tuning.finals import gains_of, steps_to
from tacticopt.tuning.strategy.space import Contender, Space

FACTORS = {"fp16": 2.0, "int8": 3.0, "fold_stem": 1.25, "tanh_gelu": 1.1, "level": 1.05}
KNOBS = (
    Knob("precision", "", ("fp32", "fp16", "int8"), "fp32"),
    Knob("level", "", (False, True), False),
    *(spec.as_knob() for spec in REWRITES if spec.knob in FACTORS),
)
SPACE = Space(Capabilities(KNOBS, "precision"), Request())


def trial(number, changes):
    words = changes.split()
    settings = {knob.name: knob.name in words for knob in KNOBS}
    settings["precision"] = next((word for word in words if word in ("fp16", "int8")), "fp32")
    ms = 10 / math.prod(FACTORS[word] for word in words)
    return Trial(number, settings, "passed", "opening", screening_ms={PLAIN: ms})


@pytest.mark.parametrize(
    ("built", "expected"),
    [
        ("fp16, fp16 level", {"precision": 2, "build_settings": 1.05}),
        ("fold_stem", {"rewrites": 1.25}),
        (
            "fp16, fp16 fold_stem, fp16 fold_stem level",
            {"precision": 2, "rewrites": 1.25, "build_settings": 1.05},
        ),
        (
            "fp16, fp16 level, fp16 fold_stem level",
            {"precision": 2, "build_settings": 1.05, "rewrites": 1.25},
        ),
        # 8 bits are only ever built on the rewritten graph.
        ("fp16, fp16 fold_stem, int8 fold_stem", {"precision": 3, "rewrites": 1.25}),
        (
            "fp16, fp16 fold_stem, fp16 fold_stem level, fp16 fold_stem level tanh_gelu",
            {"precision": 2, "rewrites": 1.25 * 1.1, "build_settings": 1.05},
        ),
        ("fp16, fp16 fold_stem level", {"precision": 2, "rewrites_and_settings": 1.25 * 1.05}),
        ("fp16 fold_stem", {"precision_and_rewrites": 2.5}),
    ],
)
def test_each_cause_gets_its_own_factor_or_names_its_company(built, expected):
    trials = [trial(number, changes) for number, changes in enumerate(["", *built.split(",")])]
    winner = Contender(trials[-1], PLAIN)
    steps = steps_to(SPACE, winner, trials)
    speedups = {step: each.screening_ms / winner.screening_ms for step, each in steps.items()}
    assert gains_of(speedups) == pytest.approx(expected)
