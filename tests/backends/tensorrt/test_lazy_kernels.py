"""A graph of RTX's fallback kernels is captured again, once the shape's own may be compiled."""

from contextlib import closing

import numpy as np
import pytest

from tacticopt.backends.tensorrt.run import context
from tests.backends.engines import also_real


@also_real
@pytest.mark.parametrize(("strategy", "captures"), [("lazy", [1, 2, 2, 3, 3]), ("eager", [1] * 5)])
def test_a_shape_that_stays_is_captured_again(runtime, built, monkeypatch, strategy, captures):
    _, plan = built("open_batch", ["batch=1:4:64"], specialization=strategy)
    clock, graphs, capture = [0.0], [], context.ExecutionContext._capture
    monkeypatch.setattr(context, "time", type("Clock", (), {"monotonic": lambda: clock[0]}))
    monkeypatch.setattr(context, "_CALLS_BETWEEN_LOOKS", 4)
    monkeypatch.setattr(
        context.ExecutionContext,
        "_capture",
        lambda *given: graphs.append(capture(*given)) or graphs[-1],
    )
    inputs, found = {"x": np.random.default_rng(0).random((5, 16), "f")}, []
    with closing(runtime.open(plan)) as session:
        first = session.run(inputs)["y"]
        for clock[0] in (1, 6, 30, 61, 9999):
            for _ in range(8):
                np.testing.assert_allclose(session.run(inputs)["y"], first, atol=1e-2)
            found.append(len(graphs))
    assert all(graphs)
    assert found == captures
