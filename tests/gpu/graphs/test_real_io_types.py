"""Engines that take uint8 or FP16 and return FP16, on real TensorRT."""

from contextlib import closing

import numpy as np
import pytest

import tacticopt
from tacticopt.backends.matching import stored_plan
from tests.gpu.reference import reference
from tests.networks import residual_network, save
from tests.tuning.pixels import imagenet, pixels

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("kind", "precision", "tolerance"),
    [("uint8", "fp16", 0.01), ("fp16", "fp16", 0.01), ("uint8", "int8+fp16", 0.1)],
)
def test_baselines_and_winner_have_the_interface(
    tmp_path, runtime, sources, kind, precision, tolerance
):
    path = save(residual_network("batch"), tmp_path)
    result = tacticopt.search(
        path,
        store=tmp_path / "store",
        trials=4,
        dims="batch=1:4:8",
        inputs={"image": imagenet(pixels(32))},
        input_types=kind,
        output_types="fp16",
        preprocess="imagenet" if kind == "uint8" else None,
        precision=precision,
        tolerance=tolerance,
        knobs={"fold_stem": True},
        tactic_sources=sources,
    )
    # The default baseline has FP16 outputs without the FP16 flag.
    assert set(result.record.outcome.baselines) == {"default", "expert"}
    assert result.settings["fold_stem"]
    with closing(runtime.open(stored_plan(result.entry, result.record))) as session:
        (taken,), _ = session.interface()
    with tacticopt.load(result.entry) as engine:
        assert (taken.dtype, taken.dims[1:]) == (engine.inputs[0].dtype, engine.inputs[0].dims[1:])
        for batch in (1, 4, 4, 8):
            floats = imagenet(given := pixels(batch))
            logits = engine({"image": given if kind == "uint8" else floats})["logits"]
            expected = reference(path, {"image": floats})["logits"]
            assert logits.dtype == np.float16
            assert np.linalg.norm(logits - expected) < 2 * tolerance * np.linalg.norm(expected)
