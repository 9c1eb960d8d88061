"""Every graph rewrite that is offered, on real TensorRT."""

from contextlib import closing

import numpy as np
import pytest

from tacticopt.accuracy.gate import Gate
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.protocol import EngineFiles
from tacticopt.data.synthetic import make_inputs
from tests import cases
from tests.backends.sources import source_of
from tests.gpu.reference import reference
from tests.rewrites import examples

pytestmark = pytest.mark.gpu


CONVOLUTIONAL = (examples.detector, examples.bottleneck)


@pytest.mark.parametrize("case", [*CONVOLUTIONAL, examples.encoder, examples.dynamo_encoder])
def test_all_rewrites_together_are_accurate_in_fp16(
    builder, runtime, sources, needs_attention, tmp_path, case
):
    path, is_encoder = cases.write(case, tmp_path), case not in CONVOLUTIONAL
    if is_encoder:
        needs_attention()
    source = source_of(path, builder, tmp_path, ["batch=3"] * is_encoder, tactic_sources=sources)
    knobs = builder.offer(source.model, source.request).knobs
    settings = {"precision": "fp16"} | {k.name: k.leads[0] for k in knobs if k.is_bundled}
    prepare_and_build(builder, source, settings, tmp_path)
    sets = make_inputs(source.model.inputs, source.request.shapes)
    if is_encoder:
        # Fused attention must leave a wholly masked row to the model's guard.
        sets[0]["mask"] = np.array([[1] * 5, [0] * 5, [1, 1, 0, 0, 0]])
    plan = EngineFiles(tmp_path / runtime.engine_file, None, settings, source.model.outputs)
    with closing(runtime.open(plan)) as session:
        outputs = [session.run(arrays) for arrays in sets]
    expected = [reference(path, arrays) for arrays in sets]
    accuracy = Gate(source.model.outputs, {}, 1e-2).judge(expected, outputs)
    assert accuracy.passed, accuracy
