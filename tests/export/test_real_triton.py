"""Exports of TensorRT entries, served by a real Triton whose Python back end runs the model."""

from dataclasses import replace
from queue import SimpleQueue

import numpy as np
import onnxruntime
import pytest

from scripts.install_triton import FOLDER, why_unavailable
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.export.triton import export_triton
from tacticopt.store.entry import Entry
from tests.conftest import skip_outside_ci
from tests.serving.plans import planned
from tests.store.targets import TARGET

pytest.importorskip("tritonclient.grpc")
from tests.export import triton_server as triton


def test_triton_warms_up_batches_and_answers_as_exported(tuned, tmp_path, model, search, noisy):
    if reason := why_unavailable():
        pytest.skip(reason)
    if not FOLDER.exists():
        skip_outside_ci("needs Triton: python3 scripts/install_triton.py")
    outcome = replace(tuned.record.outcome, settings={"precision": "fp16", "cuda_graph": True})
    tokens, shapes = model("token_ids"), ShapeOptions(dims=["batch=1", "tokens=4:6:8"])
    found = search(noisy(version="10.16"), trials=1, path=tokens, shapes=shapes)
    entries = {
        # With so long a delay, only a full batch is run.
        "planned": planned(tuned.add(target=TARGET, outcome=outcome), queue_delay_ms=600_000.0),
        "tokens": Entry(found.entry, found.record),
    }
    repository = tmp_path / "repository"
    for name, entry in entries.items():
        export_triton([entry], repository, name, lambda notice: None)
        triton.use_python_back_end(repository / name, tokens if name == "tokens" else tuned.model)

    rows, answers = np.random.default_rng(0).normal(size=(8, 1, 16)).astype("f"), SimpleQueue()
    ids = entries["tokens"].timing_inputs()
    with triton.serving(repository) as client:
        assert sorted(triton.batches_of(repository / "planned")) == [1, 1, 4, 4]
        assert len(triton.batches_of(repository / "tokens")) == 1
        for index, row in enumerate(rows):
            client.async_infer(
                "planned",
                triton.request_of({"x": row}),
                lambda result, error, index=index: answers.put((index, error or result)),
            )
        results = dict(answers.get(timeout=triton.PATIENCE_S) for _ in rows)
        embedded = client.infer("tokens", triton.request_of(ids))
        config = client.get_model_config("planned").config

    assert triton.batches_of(repository / "planned")[4:] == [4, 4]
    assert [spec.batch_size for spec in config.optimization.cuda.graph_spec] == [1, 2, 3, 4]
    expected = onnxruntime.InferenceSession(str(tuned.model)).run(None, {"x": rows[:, 0]})[0]
    outputs = np.concatenate([results[index].as_numpy("y") for index in range(len(rows))])
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    wanted = onnxruntime.InferenceSession(str(tokens)).run(None, ids)[0]
    np.testing.assert_allclose(embedded.as_numpy(found.record.model.outputs[0].name), wanted)
