"""Attention simplification and the sequence-first layout."""

import numpy as np
import onnx
import pytest

from tests.networks import save
from tests.rewrites.applying import checked, request_for, rewritten
from tests.rewrites.examples import BATCH, TOKENS, WIDTH, encoder

SIMPLIFIED = ("fold_constants", "simplify_attention")


def with_an_empty_row(rng):
    mask = np.ones((BATCH, TOKENS), np.int64)
    mask[0, 2:] = mask[1] = 0
    return {"x": rng.normal(size=(BATCH, TOKENS, WIDTH)).astype("f"), "mask": mask}


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
def test_a_mask_that_hides_nothing_goes_with_its_guard(tmp_path, rng, exporter):
    counts = checked(tmp_path, encoder(rng, "empty", exporter), *SIMPLIFIED, dims=["batch=3"])
    assert counts.keys().isdisjoint({"IsNaN", "Where"})
    assert (counts["Transpose"], counts["Reshape"]) == (2 * 4, 2 * 4)


@pytest.mark.parametrize("exporter", ["torchscript", "dynamo"])
@pytest.mark.parametrize(
    ("more", "converted"),
    [((), 0), (("sequence_first",), 2), (("fold_scales", "prune_tokens", "sequence_first"), 1)],
)
def test_a_wholly_masked_row_keeps_its_result(tmp_path, rng, exporter, more, converted):
    model, inputs = encoder(rng, "given", exporter), with_an_empty_row(rng)
    counts = checked(tmp_path, model, *SIMPLIFIED, *more, inputs=inputs, dims=["batch=3"])
    assert (counts["IsNaN"], counts["Split"]) == (2, converted)


def test_the_layout_changes_once_on_the_way_in_and_once_on_the_way_out(tmp_path, rng):
    path = save(encoder(rng, None), tmp_path)
    request = request_for(path, dims=["batch=3"])
    graph = onnx.load(rewritten(path, *SIMPLIFIED, "sequence_first", request=request)).graph
    makers = {name: node.op_type for node in graph.node for name in node.output}
    transposed = [makers.get(n.input[0], "input") for n in graph.node if n.op_type == "Transpose"]
    # The others lay out the heads.
    between_blocks = [maker for maker in transposed if maker not in ("Reshape", "MatMul")]
    assert sorted(between_blocks) == ["Add", "LayerNormalization", "input"]


def test_a_key_that_is_an_output_keeps_its_bias(tmp_path, rng):
    model = encoder(rng, None, shows_key=True)
    assert checked(tmp_path, model, *SIMPLIFIED, "sequence_first", dims=["batch=3"])["Split"] == 1


def test_a_range_of_batches_gets_fused_qkv_instead(tmp_path, rng):
    knobs = (*SIMPLIFIED, "sequence_first", "merge_projections")
    counts = checked(tmp_path, encoder(rng, exporter="dynamo"), *knobs, dims=["batch=1:3:4"])
    assert (counts["Split"], counts["MatMul"]) == (2, 2 * 6)
