from importlib.metadata import distributions

import pytest

from tacticopt.backends.choice import BackendChoice, choose_backend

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
