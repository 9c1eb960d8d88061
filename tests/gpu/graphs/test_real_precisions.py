"""Awkward nodes at a lower precision, in the kernels that TensorRT really picks."""

from contextlib import closing

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.protocol import EngineFiles
from tests.backends.sources import source_of
from tests.networks import save
from tests.rewrites.lowered import ANGLES, EXTREME, MASKS, SCORES, VARIANCES, X, network
from tests.rewrites.operators import NODES, inputs_for, one_node

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore::RuntimeWarning")]

ATTENTION = f"{SCORES} {MASKS['product']}; p = Softmax(a); m = MatMul(p, h)"
# What lies between the two projections, a factor for the floats, and the integers.
GUARDED = {
    "constant": (EXTREME["across a layer"], 1, range(8)),
    "mask": (ATTENTION, 1, [1] * 5 + [0] * 3),
    "angle": (f"{ANGLES['MatMul']}; s = Sin(a); m = Mul(h, s)", 1, range(4001, 4009)),
    "variance": (f"g = Neg(h); {VARIANCES['Mul']}; m = Mul(o, ones)", 1000, range(8)),
}


@pytest.fixture
def error_in_fp16(builder, runtime, sources, tmp_path):
    def run(proto, inputs):
        source = source_of(save(proto, tmp_path), builder, tmp_path, tactic_sources=sources)
        prepare_and_inspect(builder, source)
        # Not the expert's settings, which keep the plain flag on a weakly typed TensorRT.
        settings = {"precision": "fp16", "workspace": "64MiB"}
        prepare_and_build(builder, source, settings, tmp_path)
        plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
        with closing(runtime.open(plan)) as session:
            got = session.run(inputs)["y"]
        (wanted,) = ReferenceEvaluator(onnx.load(source.path)).run(["y"], inputs)
        return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)

    return run


@pytest.mark.parametrize("name", GUARDED)
def test_a_guarded_node_keeps_its_effect(error_in_fp16, needs_attention, name):
    if name == "mask":
        needs_attention()
    body, factor, integers = GUARDED[name]
    inputs = {"x": X * factor, "n": np.array([integers], np.int64)}
    assert error_in_fp16(network(body), inputs) < 1e-2


@pytest.mark.parametrize("name", ["Gemm", "grouped heads", "rotary", "layer"])
def test_a_decomposed_operator_computes_the_same(error_in_fp16, needs_attention, name):
    if name == "grouped heads":
        needs_attention()
    proto = one_node(*NODES[name])
    assert error_in_fp16(proto, inputs_for(proto)) < 1e-2
