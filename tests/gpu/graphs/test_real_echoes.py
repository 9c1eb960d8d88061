"""An input that is also an output, in a real engine."""

import numpy as np
import pytest

from tacticopt.core.records.formats import engine_names
from tacticopt.core.records.recipe import NO_RECIPE
from tacticopt.model.reading import read_model
from tests import cases
from tests.networks import save

pytestmark = pytest.mark.gpu


def test_the_input_keeps_its_name_and_comes_back(built, builder, runtime, tmp_path):
    x, state, y = (cases.value(name, [2, 4]) for name in ("x", "state", "y"))
    nodes = [cases.node("Add", ["x", "state"], "y")]
    path = save(cases.model(nodes, [x, state], [y, state]), tmp_path)
    _, accuracy, _ = built(path, builder.reference_settings(read_model(path)), NO_RECIPE)
    assert [output.output for output in accuracy.outputs] == ["y", "state"]
    np.testing.assert_allclose(accuracy.worst.error, 0, atol=1e-6)

    plan, library = tmp_path / runtime.engine_file, runtime.library
    with runtime.driver.activate():
        loader = library.trt.Runtime(library.logger)
        engine = loader.deserialize_cuda_engine(plan.read_bytes())
        names = set(map(engine.get_tensor_name, range(engine.num_io_tensors)))
        del engine, loader
    assert names == {"x", "state", "y", "state__passthrough"}
    assert engine_names(read_model(path), plan) == {"state": ("state", "state__passthrough")}
