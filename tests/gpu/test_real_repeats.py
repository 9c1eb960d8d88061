"""Sound engines give the same answers in every way of launching them, with either driver."""

import pytest

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.repeating import Repeater
from tacticopt.data.synthetic import make_inputs
from tests import cases
from tests.backends.sources import source_of
from tests.gpu.checks import DRIVERS, NOT_ON_RTX

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("name", [case.__name__ for case in cases.VALID])
def test_answers_repeat_to_the_bit(builder, runtime, sources, model, tmp_path, name):
    if runtime.library.is_rtx and name in NOT_ON_RTX:
        pytest.skip("TensorRT-RTX has no outputs whose shapes depend on the data")
    source = source_of(model(name), builder, tmp_path, tactic_sources=sources)
    settings = builder.reference_settings(source.model) | {"cuda_graph": True}
    prepare_and_build(builder, source, settings, tmp_path)
    plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
    sets = dict(enumerate(make_inputs(source.model.inputs, source.request.shapes)))
    for cuda in DRIVERS:
        repeater = Repeater(BackendChoice(runtime.target.backend, cuda=cuda).runtime(), plan, sets)
        repeater.run(seconds=60)
        assert repeater.calls >= 320
        assert repeater.disagreements.widest is None
