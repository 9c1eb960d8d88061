from contextlib import closing
from dataclasses import replace
from importlib.metadata import distributions

import pytest

from tacticopt.accuracy.gate import Gate
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.data.synthetic import make_inputs
from tacticopt.quantization.calibration import calibrate
from tests.backends.sources import source_of
from tests.gpu.reference import reference

# So that TensorRT 8 can be tested where cuBLAS and cuDNN are not installed.
NO_LIBRARIES = "-CUBLAS,-CUBLAS_LT,-CUDNN"


@pytest.fixture(scope="session")
def runtime():
    return BackendChoice(choose_backend("auto")).runtime()


@pytest.fixture(scope="session")
def sources(runtime):
    return NO_LIBRARIES if runtime.library.library_sources else None


@pytest.fixture(scope="session")
def builder(runtime):
    return BackendChoice(runtime.target.backend).builder(runtime)


@pytest.fixture
def needs_attention(sources):
    """A function that skips the test where attention cannot be built."""

    def check():
        if sources and not any(distributions(name="nvidia-cublas-cu11")):
            pytest.skip("TensorRT 8 needs cuBLAS for attention, whatever the tactic sources")

    return check


@pytest.fixture
def built(builder, runtime, sources, tmp_path):
    """Builds and runs an engine, and returns what the build told, its accuracy and its layers."""

    def build(path, settings, recipe, sets=None, timing_cache=b"", **features):
        source = source_of(path, builder, tmp_path, tactic_sources=sources, features=features)
        if sets:
            ranges = calibrate(path, sets).write(tmp_path / "calibration.json")
            source = replace(source, calibration=ranges)
        told = prepare_and_build(builder, source, settings, tmp_path, timing_cache, recipe)
        sets = sets or make_inputs(source.model.inputs, source.request.shapes)
        plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
        with closing(runtime.open(plan)) as session:
            outputs = [session.run(arrays) for arrays in sets]
            session.prepare(sets[0])
            layers = session.layers(3)
        expected = [reference(path, arrays) for arrays in sets]
        return told, Gate(source.model.outputs, {}, 1e-2).judge(expected, outputs), layers

    return build


@pytest.fixture
def _classic(runtime):
    if runtime.library.is_rtx:
        pytest.skip("TensorRT-RTX has no tactics to choose, weak typing or INT8 convolutions")
