"""What every metric in the registry must do."""

import math

import numpy as np
import pytest

from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.core.records.options import OPTIONS
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import ArrayDataset, Batch
from tacticopt.data.readers import registry
from tests.accuracy.outputs import yolo

SPECS = [TensorSpec("y", "float32", (8, 40))]
BATCHES = np.random.default_rng(0).normal(size=(3, 8, 40)).astype("f")
each_metric = pytest.mark.parametrize("kind", METRICS)


def batches_for(kind):
    return np.stack([yolo(seed) for seed in range(3)]) if kind == "boxes" else BATCHES


def error(kind, candidates):
    metric = METRICS[kind](SPECS, 1e-2)
    for expected, found in zip(batches_for(kind), candidates, strict=True):
        sides = {"y": expected.copy(), "other": expected}, {"y": found.copy(), "other": -expected}
        metric.update(*sides, None)
        np.testing.assert_equal([side["y"] for side in sides], [expected, found])
    (result,) = metric.result()
    assert (result.output, metric.result()) == ("y", (result,))
    return result.error


@each_metric
def test_the_reference_and_its_rounding_pass(kind):
    assert error(kind, batches_for(kind)) == pytest.approx(0, abs=1e-9)
    assert error(kind, batches_for(kind).astype("e").astype("f")) < 1e-2


@each_metric
@pytest.mark.parametrize("place", range(len(BATCHES)))
def test_one_wrong_batch_fails_wherever_it_comes(kind, place):
    candidates = batches_for(kind).copy()
    candidates[place] *= -1
    assert error(kind, candidates) > 1e-2


@each_metric
def test_a_new_nan_or_another_width_can_pass_no_tolerance(kind):
    candidates = batches_for(kind).copy()
    candidates[1, 0, 3] = np.nan
    assert error(kind, candidates) == error(kind, batches_for(kind)[..., :-1]) == math.inf


@each_metric
def test_the_help_lists_it(kind):
    assert kind in next(option.help for option in OPTIONS if option.keyword == "gates")


def test_a_registered_metric_gets_a_registered_datasets_labels(search, noisy, monkeypatch):
    class LabelSum:
        def __init__(self, outputs, tolerance):
            self.total = 0.0

        def update(self, reference, candidate, labels):
            self.total += labels["class"].sum()

        def result(self):
            return (OutputError("y", "labels", self.total / 1e4),)

    def read(source, specs, ranges):
        batch = Batch({"x": np.ones((8, 16), "f")}, {"class": np.arange(8)})
        return ArrayDataset(lambda: [batch], specs) if source == "labelled" else None

    monkeypatch.setitem(METRICS, "labels", LabelSum)
    monkeypatch.setattr(registry, "READERS", (read, *registry.READERS))
    record = search(noisy(), trials=1, inputs="labelled", gates=["labels"]).record
    assert record.accuracy.worst == OutputError("y", "labels", 28 / 1e4)
