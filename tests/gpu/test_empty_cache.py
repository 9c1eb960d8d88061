"""A decoder's first step, whose cache is empty, on a real engine."""

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt.data.resizing import set_at
from tests import cases, dynamic_shapes

pytestmark = pytest.mark.gpu


def test_an_engine_takes_an_empty_cache(tmp_path, sources):
    path, store = cases.write(dynamic_shapes.decoder, tmp_path), tmp_path / "store"
    dims = ["past=0:4:8", "new=1"]
    result = tacticopt.search(path, store=store, trials=2, dims=dims, tactic_sources=sources)
    assert result.backend != "cpu"
    assert result.record.evidence.resized_sets == 2
    session = onnxruntime.InferenceSession(path)
    with tacticopt.load(path, store) as engine:
        # A shape's second call captures a CUDA graph, and its third launches that graph.
        for past in (0, 0, 0, 1, 8, 0):
            point = {"x": (1, 1, 16), "cache": (1, past, 16), "mask": (1, past + 1)}
            inputs = set_at(point, engine.inputs, None)
            found = engine(inputs)
            for name, expected in zip(("y", "present"), session.run(None, inputs), strict=True):
                np.testing.assert_allclose(found[name], expected, atol=2e-2)
