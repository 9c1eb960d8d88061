"""An engine that does not load: the cure follows from what TensorRT logged."""

from contextlib import closing

import numpy as np
import pytest

from tacticopt import BackendError, MachineError
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.core.records.recipe import Recipe
from tests.fakes import tensorrt
from tests.fakes.noisy import NoisyRuntime

COMPILER = "Error Code 1: Myelin (cuDNN graph compilation failed.)"
MEMORY = "Requested amount of GPU memory (8589934592 bytes) could not be allocated."


@pytest.mark.parametrize(
    ("logged", "cure"),
    [
        ([COMPILER], "another precision"),
        (["one", "two", "three", COMPILER], "another precision"),
        ([MEMORY], "nvidia-smi"),
        (["NVRTC Compilation failure", "Error Code 2: OutOfMemory"], "nvidia-smi"),
        (["Assertion failed"], "--verbose"),
        ([], "--verbose"),
    ],
)
def test_each_cause_has_its_own_cure(runtime, built, monkeypatch, logged, cure):
    _, plan = built("plain")
    library = runtime.library

    def refuse(*arguments):
        for line in logged:
            library.logger.log(library.trt.ILogger.Severity.ERROR, line)

    monkeypatch.setattr(tensorrt.ICudaEngine, "create_execution_context", refuse)
    with pytest.raises(BackendError) as caught:
        runtime.open(plan)
    assert cure in caught.value.cure
    assert ("memory" in caught.value.cure) == (cure == "nvidia-smi")
    assert all(line in caught.value.cause for line in logged[-1:])


@pytest.mark.parametrize(("reason", "is_marked"), [(COMPILER, True), (MEMORY, False)])
def test_a_trial_says_that_its_engine_did_not_load(noisy, search, monkeypatch, reason, is_marked):
    load = NoisyRuntime.open

    def load_all_but_fp16(runtime, plan):
        if plan.settings["precision"] == "fp16":
            raise BackendError(reason)
        return load(runtime, plan)

    monkeypatch.setattr(NoisyRuntime, "open", load_all_but_fp16)
    first, *others = search(noisy(), trials=2).record.trials
    assert (first.status, first.failure, first.failed_to_load) == ("failed", reason, is_marked)
    assert not any(trial.failed_to_load for trial in others if trial.status != "failed")


def test_a_runtime_that_cannot_start_has_the_builders_cure(runtime, built, monkeypatch):
    _, plan = built("plain")

    def null(*arguments):
        raise TypeError("pybind11::init(): factory function returned nullptr")

    monkeypatch.setattr(tensorrt, "Runtime", null)
    with pytest.raises(MachineError, match=r"(?s)cannot start on this GPU.*pip install"):
        runtime.open(plan)


def test_a_profile_is_asked_for_its_own_formats_and_may_be_refused(runtime, built, monkeypatch):
    source, plan = built("open_batch", ["batch=1:4:8"])
    recipe = Recipe(profiles=({"x": (2, 16)}, {"x": (3, 16)}))
    builder = TensorRTBuilder(runtime.library, runtime.driver)
    prepare_and_build(builder, source, plan.settings, plan.engine.parent, recipe=recipe)

    def refuse(*arguments):
        raise RuntimeError("Error in set optimization profile async.")

    with closing(runtime.open(plan)) as session:
        session.run({"x": np.ones((2, 16), "f")})
        assert runtime.library.trt.formats_asked == {0, 1}
        monkeypatch.setattr(tensorrt.IExecutionContext, "set_optimization_profile_async", refuse)
        with pytest.raises(BackendError, match="cannot use optimization profile 2"):
            session.run({"x": np.ones((3, 16), "f")})
