"""Attention simplification and the sequence-first layout."""

import numpy as np
import onnx
import pytest

from tests import cases
from tests.networks import save
from tests.rewrites import examples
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


@pytest.mark.parametrize(("heads", "rank"), [(1, 3), (examples.HEADS, 4)])
def test_the_guard_follows_the_projection_only_if_all_heads_share_the_mask(
    tmp_path, rng, heads, rank
):
    g, mask = examples.Graph(rng), np.zeros((3, heads, examples.TOKENS, examples.TOKENS), "f")
    mask[1, 0, 2] = -np.inf
    inputs = {"x": rng.normal(size=(3, examples.TOKENS, examples.WIDTH)).astype("f"), "mask": mask}
    declared = [cases.value(name, array.shape) for name, array in inputs.items()]
    model = g.model(declared, (examples.sdpa(g, "x", "mask")[0], 3))
    checked(tmp_path, model, *SIMPLIFIED, inputs=inputs)
    graph = onnx.load(rewritten(save(model, tmp_path), *SIMPLIFIED)).graph
    (guarded,) = (node.input[0] for node in graph.node if node.op_type == "IsNaN")
    (declared,) = (each for each in graph.value_info if each.name == guarded)
    assert len(declared.type.tensor_type.shape.dim) == rank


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
