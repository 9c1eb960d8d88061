"""Fixtures of engines on a stand-in for TensorRT and CUDA."""

import pytest

from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import Library
from tacticopt.backends.tensorrt.run.runtime import TensorRTRuntime
from tests.backends.sources import source_of
from tests.fakes.driver import HostDriver
from tests.fakes.tensorrt import StandIn

# For the cases that ask nothing of the stand-in but what TensorRT-RTX does too.
also_real = pytest.mark.parametrize(
    "runtime", ["stand-in", pytest.param("real", marks=pytest.mark.gpu)], indirect=True
)


@pytest.fixture
def runtime(request):
    if getattr(request, "param", None) == "real":
        if choose_backend("auto") != "tensorrt-rtx":
            pytest.skip("needs TensorRT-RTX")
        yield BackendChoice("tensorrt-rtx").runtime()
        return
    rtx = request.getfixturevalue("rtx")
    driver = HostDriver()
    yield TensorRTRuntime(Library("tensorrt-rtx", StandIn(rtx.trt, driver)), driver)
    assert driver.open_resources == 0


@pytest.fixture
def built(runtime, model, tmp_path):
    def build(name, dims=(), shapes=None, **settings):
        builder = TensorRTBuilder(runtime.library, runtime.driver)
        source = source_of(model(name), builder, tmp_path, dims, shapes)
        settings = {"precision": "tf32", "cuda_graph": True, **settings}
        prepare_and_build(builder, source, settings, tmp_path)
        engine, cache = tmp_path / "model.engine", tmp_path / "runtime.cache"
        return source, EngineFiles(engine, cache, settings, source.model.outputs)

    return build
