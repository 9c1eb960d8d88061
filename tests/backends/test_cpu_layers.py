"""The CPU's layer profile, whose memory grows with the nodes times the launches."""

from contextlib import closing

import numpy as np
import pytest

from tacticopt.backends.cpu import runtime
from tacticopt.backends.protocol import EngineFiles
from tests import cases
from tests.networks import save


@pytest.mark.parametrize(("nodes", "launches"), [(10, [3, 100]), (100, [3, 50]), (2000, [3])])
def test_a_long_graph_is_profiled_in_fewer_launches(tmp_path, monkeypatch, nodes, launches):
    chain = [cases.node("Sin", [f"t{n}"], f"t{n + 1}") for n in range(nodes)]
    model = cases.model(chain, [cases.value("t0", [4])], [cases.value(f"t{nodes}", [4])])
    plan = EngineFiles(save(model, tmp_path), None, {}, ())
    with closing(runtime.CpuRuntime().open(plan)) as session:
        session.prepare({"t0": np.ones(4, np.float32)})
        asked, time = [], session.time
        monkeypatch.setattr(session, "time", lambda count: asked.append(count) or time(count))
        assert len(session.layers(100)) == nodes
    assert asked == launches
