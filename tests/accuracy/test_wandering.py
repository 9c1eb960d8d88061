"""Two answers to one input set may differ by rounding, and by no more."""

from types import SimpleNamespace

import numpy as np
import pytest

from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.core.records.record import Accuracy, OutputError, wanders
from tacticopt.core.records.tensors import TensorSpec

REFERENCE = np.random.default_rng(0).normal(size=(4, 100))


def judged(errors, gate="l2", tolerance=0.01, operators=(), backend="tensorrt"):
    outputs = (TensorSpec("y", "float32", (4, 100)),)
    model = SimpleNamespace(outputs=outputs, operators=operators)
    repeats = RepeatGate(model, SimpleNamespace(backend=backend))
    accuracy = Accuracy(tolerance, (OutputError("y", gate, 0.0),))
    answers = [{"y": REFERENCE * (1 + error)} for error in errors]
    return repeats.judge(accuracy, {"y": REFERENCE}, answers, ("first", "later"))


@pytest.mark.parametrize(
    ("errors", "options", "expected"),
    [
        ((0.008, -0.009), {}, False),
        ((0.008, 0.012), {}, True),
        ((0.2, 0.0005), {}, True),
        ((0.0005, 0.005), {"tolerance": 0.001}, True),
        # A wide tolerance is for rounding, and no licence for a race.
        ((0.0005, 0.2), {"tolerance": 0.3}, True),
        # Merely inaccurate, which other stages may repair.
        ((0.03, 0.031), {}, False),
        ((0.03, -0.04), {"gate": "top1"}, False),
        ((0.03, 0.2), {"gate": "top1"}, True),
        ((0.0005, 0.2), {"gate": "abs", "tolerance": 5.0}, True),
        ((0.1, 0.9), {"gate": "own:gate", "operators": ("RandomNormalLike",)}, False),
        ((0.0005, 0.2), {"operators": ("RandomNormalLike",)}, True),
        ((0.0, 1.4), {"operators": ("RandomNormalLike",), "backend": "cpu"}, False),
    ],
)
def test_what_counts_as_wandering(errors, options, expected):
    accuracy = judged(errors, **options)
    assert (wanders(accuracy), accuracy.passed) == (expected, not expected)


def test_a_nan_on_one_call_is_named_with_its_launch():
    assert "an error of 0.001 first, but later it has" in str(judged((0.001, np.nan)))
