"""Locating, with a back end that really computes in FP16: our conversion, on ONNX's evaluator."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tacticopt.core.records.request import Request
from tacticopt.data.synthetic import make_inputs
from tacticopt.diagnose import locate
from tacticopt.diagnose.locate import Locator
from tacticopt.diagnose.subgraphs import SubgraphExtractor
from tacticopt.model.reading import read_model
from tacticopt.rewrites.precision.convert import convert_model
from tests import cases

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


class HalfPrecision:
    engine_file = "model.onnx"
    builds = 0

    def graph_form(self, source, settings, recipe):
        return None

    def build_engine(self, graph, source, settings, folder, timing_cache, recipe):
        self.builds += 1
        convert_model(graph, folder / self.engine_file, settings["precision"])

    def open(self, plan):
        evaluator = ReferenceEvaluator(onnx.load(plan.engine))
        names = [spec.name for spec in plan.outputs]
        return SimpleNamespace(
            run=lambda inputs: dict(zip(names, evaluator.run(names, inputs), strict=True)),
            close=lambda: None,
        )


@pytest.fixture
def find(tuned):
    def run(path):
        model, backend = read_model(path), HalfPrecision()
        outcome = replace(tuned.record.outcome, settings={"precision": "fp16"})
        record = replace(tuned.record, model=model, request=Request(), outcome=outcome)
        locator = Locator(
            SubgraphExtractor(path), record, backend, backend, (), lambda message: None
        )
        return locator.locate(make_inputs(model.inputs, {}), 1e-2), backend.builds

    return run


def test_the_overflowing_node_is_named(find, model):
    departure, builds = find(model("fp16_overflow"))
    assert (departure.tensor, departure.node, builds) == ("huge", "huge_node", 1)
    assert departure.finding.kind == "overflow"


def test_a_sound_model_has_no_departure(find, model):
    assert find(model("plain")) == (None, 1)


@pytest.mark.parametrize("position", [0, 37, 98])
def test_a_long_model_takes_few_builds(find, tmp_path, monkeypatch, position):
    monkeypatch.setattr(locate, "_EXPOSED", 12)
    factors = np.ones(100)
    factors[position : position + 2] = 6e4, 1 / 6e4
    nodes = [cases.node("Mul", [f"t{i}", f"k{i}"], f"t{i + 1}") for i in range(100)]
    weights = [cases.constant(f"k{i}", factor) for i, factor in enumerate(factors)]
    ends = [cases.value("t0", [64])], [cases.value("t100", [64])]
    onnx.save(cases.model(nodes, *ends, weights), tmp_path / "long.onnx")
    departure, builds = find(tmp_path / "long.onnx")
    assert departure.tensor == f"t{position + 1}"
    assert builds <= 2


def test_a_mask_that_fp16_clamps_is_no_departure(find, tmp_path):
    nodes = [cases.node("Add", ["x", "mask"], "masked"), cases.node("Softmax", ["masked"], "y")]
    mask = cases.constant("mask", np.triu(np.full((16, 16), np.finfo("f").min), 1))
    ends = ([cases.value(name, [16, 16])] for name in "xy")
    onnx.save(cases.model(nodes, *ends, [mask]), tmp_path / "masked.onnx")
    assert find(tmp_path / "masked.onnx") == (None, 1)
