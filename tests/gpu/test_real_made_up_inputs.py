"""Searched with no inputs, an FP16 engine is right on those that it will really see."""

import numpy as np
import onnx
import pytest

import tacticopt as library
from tacticopt.rewrites.precision.convert import convert_model
from tests import fragile
from tests.gpu.reference import reference
from tests.networks import save
from tests.rewrites.lowered import types_of

pytestmark = pytest.mark.gpu

CASES = fragile.POWERS | fragile.INDICES | fragile.GRIDS


@pytest.mark.parametrize(
    "name", ["convolutions", "quiet", "rows and columns", "class ids", "shifted", "by hand"]
)
def test_an_engine_is_right_on_realistic_inputs_and_has_fp16_layers(name, tmp_path, sources):
    case, store = CASES[name], tmp_path / "store"
    path = save(case.model(), tmp_path)
    result = library.search(path, store=store, precision="fp16", trials=4, tactic_sources=sources)
    with library.load(result.entry) as engine:
        (got,) = engine(case.inputs).values()
    (wanted,) = reference(path, case.inputs).values()
    record = result.record
    layers = record.outcome.layers.get(record.outcome.lane, ())
    print(name, record.accuracy, record.winner.recipe, [(e.name, e.precision) for e in layers])
    if name in fragile.INDICES:
        assert np.abs(got - wanted).max() < 0.02
    else:
        assert np.linalg.norm(got - wanted) < 1e-2 * np.linalg.norm(wanted)
    assert record.evidence.made_up_inputs
    assert result.settings["precision"] == "fp16"
    # The graph is asked, since a fused kernel that casts its own operands is listed as FP32.
    convert_model(path, lowered := tmp_path / "low.onnx", "fp16", record.winner.recipe.fp32_nodes)
    assert types_of(onnx.load(lowered))["layer"] == onnx.TensorProto.FLOAT16
