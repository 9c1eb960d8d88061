"""Exporters' spellings and real faults, with real TensorRT on a real GPU."""

from dataclasses import dataclass
from pathlib import Path

import pytest

import tacticopt as library
from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.preparation import prepare_and_inspect
from tacticopt.core.records.progress import Progress
from tacticopt.request.resolve import Options
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.workers.executors import DevicePool, LocalExecutor
from tests import spellings
from tests.backends.sources import source_of
from tests.gpu.checks import check_build

pytestmark = pytest.mark.gpu

STRAY_WRITE = b"""
.version 6.0
.target sm_50
.address_size 64
.visible .entry stray() {
    .reg .u64 nowhere;
    mov.u64 nowhere, 8;
    st.volatile.global.u64 [nowhere], nowhere;
    ret;
}
\0"""


# The others make the same network as one of these or of the awkward cases, once they are parsed.
WORTH_RUNNING = (
    spellings.padding_mask,
    spellings.counted_loop,
    spellings.elementwise_loop,
    spellings.local_functions,
    spellings.float_shape_arithmetic,
    spellings.computed_size_input,
    spellings.unused_input,
)


@pytest.mark.parametrize("case", spellings.ALL)
def test_a_spelling_is_parsed(case, builder, tmp_path):
    if case.__name__ in spellings.NOT_ON_TENSORRT:
        pytest.skip("TensorRT cannot parse it")
    assert prepare_and_inspect(builder, spellings.source_of(case, builder, tmp_path)) == []


def test_a_missing_operator_is_refused_with_its_node(builder, runtime, model, tmp_path):
    lacking = {"unknown_operator": "'y_node', operator Mystery"}
    if runtime.library.is_rtx:
        lacking["nonzero_output"] = "'indices_node', operator NonZero"
    for name, words in lacking.items():
        with pytest.raises(library.InputError, match=words):
            prepare_and_inspect(builder, source_of(model(name), builder, tmp_path))


@pytest.mark.parametrize("case", WORTH_RUNNING)
def test_a_spelling_runs_right_in_fp16(case, builder, tmp_path, runtime, sources):
    source = spellings.source_of(case, builder, tmp_path, tactic_sources=sources)
    settings = {"precision": "fp16", "cuda_graph": True}
    check_build(builder, runtime, source, settings, tmp_path)


@dataclass(frozen=True)
class PoisonedOnce(BackendChoice):
    """Before the first engine is loaded, a kernel writes to an address that is nobody's."""

    marker: str = ""

    def runtime(self):
        real = super().runtime()
        open_plan = real.open

        def poison_and_open(plan):
            from cuda.bindings import driver as cuda

            if not Path(self.marker).exists():
                with real.driver.activate():
                    _, module = cuda.cuModuleLoadData(STRAY_WRITE)
                    _, kernel = cuda.cuModuleGetFunction(module, b"stray")
                    cuda.cuLaunchKernel(kernel, 1, 1, 1, 1, 1, 1, 0, 0, 0, 0)
                    Path(self.marker).write_text(cuda.cuCtxSynchronize()[0].name)
            return open_plan(plan)

        real.open = poison_and_open
        return real


def test_a_poisoned_context_costs_one_trial(model, tmp_path, runtime, sources):
    backend = PoisonedOnce(runtime.target.backend, marker=str(tmp_path / "marker"))
    pool, store = DevicePool([LocalExecutor(backend)]), Store(tmp_path / "store")
    task = Task.of(model("plain"), Options(tactic_sources=sources), pool, store)
    record = Search(task, pool, store, Budget(Limits(trials=2)), Progress()).run().record
    assert (tmp_path / "marker").read_text() == "CUDA_ERROR_ILLEGAL_ADDRESS"
    # RTX loads several candidates at once, and each may have come before the marker.
    failed = [trial for trial in record.trials if trial.status == "failed"]
    assert 1 <= len(failed) <= (2 if runtime.library.is_rtx else 1)
    assert record.accuracy.passed
    assert set(record.outcome.baselines) == {"default", "expert"}
