"""What the tests on a real GPU share."""

import re
from contextlib import closing
from importlib.util import find_spec

import pytest

import tacticopt as library
from tacticopt.accuracy.gate import Gate
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.data.synthetic import make_inputs
from tests.gpu.reference import reference

DRIVERS = ["bindings", "pycuda"] if find_spec("pycuda") else ["bindings"]
NOT_ON_RTX = {"nonzero_output", "nms_output"}


def check_build(builder, runtime, source, settings, folder):
    try:
        prepare_and_build(builder, source, settings, folder)
    except library.BackendError as error:
        if source.request.tactic_sources and re.search("ForeignNode|cuBLAS", error.cause):
            pytest.skip("TensorRT 8 needs a working cuBLAS for this graph")
        raise

    inputs = make_inputs(source.model.inputs, source.request.shapes)
    plan = EngineFiles(folder / runtime.engine_file, None, settings, source.model.outputs)
    with closing(runtime.open(plan)) as session:
        outputs = [session.run(arrays) for arrays in inputs]
        session.prepare(inputs[0])
        assert min(session.time(3) + session.time_queued(3)) > 0
        assert sum(layer.ms for layer in session.layers(3)) > 0
    expected = [reference(source.path, arrays) for arrays in inputs]
    accuracy = Gate(source.model.outputs, {}, 1e-2).judge(expected, outputs)
    assert accuracy.passed, accuracy
    assert [a.dtype for a in outputs[0].values()] == [a.dtype for a in expected[0].values()]
