"""Real TensorRT on a real GPU, with whichever flavour is installed."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

import tacticopt as library
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.data.synthetic import make_inputs
from tests import cases
from tests.backends.sources import source_of
from tests.data.pictures.files import class_folders, classifier
from tests.gpu.checks import DRIVERS, NOT_ON_RTX, check_build
from tests.gpu.reference import reference

pytestmark = pytest.mark.gpu


def test_search_then_load_with_either_driver(tacticopt, model, tmp_path, sources):
    path = model("open_batch")
    command = ["search", path, "--trials", 3, "--dim", "batch=1:4:8", "--cuda", DRIVERS[-1]]
    command += [f"--tactic-sources={sources}"] if sources else []
    found = tacticopt(*command, "--json").json
    assert found["status"] == "tuned"
    assert found["backend"] != "cpu"
    assert set(found["baselines"]) == {"default", "expert"}
    assert tacticopt(*command, "--json").json["status"] == "cached"

    batches = [
        np.random.default_rng(n).normal(size=(n, 16)).astype("f") for n in (4, 4, 4, 1, 8, 8)
    ]
    for cuda in DRIVERS:
        with library.load(path, tmp_path / "engines", cuda=cuda) as engine:
            outputs = [engine({"x": x}) for x in batches]
            with ThreadPoolExecutor(3) as threads:
                outputs += threads.map(lambda x, engine=engine: engine({"x": x}), batches)
        for x, output in zip(batches * 2, outputs, strict=True):
            np.testing.assert_allclose(output["y"], reference(path, {"x": x})["y"], atol=2e-2)


def test_timing_caches_merge_and_junk_is_refused(builder, model, tmp_path, runtime, sources):
    if runtime.library.is_rtx:
        pytest.skip("TensorRT-RTX has no timing cache")
    caches = []
    for name in ("plain", "unnamed_dims"):
        source = source_of(model(name), builder, tmp_path, tactic_sources=sources)
        prepare_and_build(builder, source, {"precision": "fp16"}, tmp_path)
        caches.append((tmp_path / runtime.cache_file).read_bytes())
    merged = builder.merge_caches(caches)
    assert max(map(len, caches)) < len(merged) < sum(map(len, caches))
    assert len(builder.merge_caches([merged, *caches])) == len(merged)
    for junk in (b"my notes", merged[: len(merged) // 2]):
        with pytest.raises(library.BackendError, match="damaged"):
            builder.merge_caches([junk])


@pytest.mark.parametrize("name", [case.__name__ for case in cases.VALID])
def test_an_awkward_model_runs_right_as_the_expert_builds_it(
    name, builder, model, tmp_path, runtime, sources
):
    if runtime.library.is_rtx and name in NOT_ON_RTX:
        pytest.skip("TensorRT-RTX lacks the operator")
    source = source_of(model(name), builder, tmp_path, tactic_sources=sources)
    knob = builder.offer(source.model, source.request).knob("precision")
    # One overflows on purpose, and the others have thresholds that FP16 may fairly cross.
    is_delicate = name in ("fp16_overflow", *NOT_ON_RTX)
    settings = {"precision": "fp32" if is_delicate else knob.expert, "cuda_graph": True}
    check_build(builder, runtime, source, settings, tmp_path)


def test_an_engine_without_branches_is_captured(builder, model, tmp_path, runtime, sources):
    source = source_of(model("plain"), builder, tmp_path, tactic_sources=sources)
    settings = {"precision": "fp16", "cuda_graph": True}
    prepare_and_build(builder, source, settings, tmp_path)
    plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
    with closing(runtime.open(plan)) as session:
        assert session.prepare(make_inputs(source.model.inputs, source.request.shapes)[0])


@pytest.mark.parametrize("name", ["plain", "open_batch"])
def test_contexts_of_one_engine_run_side_by_side(builder, runtime, sources, model, tmp_path, name):
    source = source_of(model(name), builder, tmp_path, tactic_sources=sources)
    settings = {"precision": "fp16", "cuda_graph": True}
    prepare_and_build(builder, source, settings, tmp_path)
    sets = make_inputs(source.model.inputs, source.request.shapes)

    def keep_running(context, inputs):
        with closing(context):
            return {context.run(inputs)["y"].tobytes() for _ in range(300)}

    plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
    with closing(runtime.open(plan)) as session, ThreadPoolExecutor(len(sets)) as threads:
        found = list(threads.map(keep_running, [session.new_context() for _ in sets], sets))
        assert found == [{session.run(inputs)["y"].tobytes()} for inputs in sets]


@pytest.mark.parametrize("cuda", DRIVERS)
def test_a_folder_of_pictures_is_judged_by_top1(tmp_path, sources, cuda):
    folder = class_folders(tmp_path / "val", (100, 100, 100))
    model = classifier(tmp_path, batch=8, side=128)
    options = {"preprocess": "unit", "gates": "top1", "tactic_sources": sources, "cuda": cuda}
    record = library.search(model, inputs=folder, trials=2, store=tmp_path, **options).record
    assert [trial.accuracy.task.candidate for trial in record.trials] == [1, 1]
    assert (record.task.candidate, record.task.samples + record.accuracy.task.samples) == (1, 300)
