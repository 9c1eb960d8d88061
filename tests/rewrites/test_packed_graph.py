"""The graph of a packed engine gives the model's own answers, on fewer rows."""

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.backends.preparation import pack_and_build, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.core.arrays.packing import Packer, places
from tacticopt.core.records.buckets import Buckets, Padding
from tacticopt.core.records.packing import PACKED_ROWS, SPANS, TEXTS, Packing
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.tensors import TokenMask
from tacticopt.rewrites.applying import describe_model
from tacticopt.rewrites.packing.layouts import ROWS, TOKENS, reshaped
from tacticopt.rewrites.pipeline import packed_graph
from tests import encoders, padded_models
from tests.backends.sources import source_of

VARIANTS = [
    *({"mask": name} for name in ("added", "filled", "kept", "biased", "causal", "clamped")),
    *({"pooling": name} for name in ("mean", "maximum", "zeroed")),
    {"positions": "counted"},
    {"given": "padding", "pooling": "mean"},
    {"given": "token", "pooling": "mean", "positions": "counted"},
    {"merges_heads": True, "mask": "biased"},
    {"merges_heads": True, "mask": "clamped"},
]
REWRITES = ("fold_constants", "simplify_attention", "prune_tokens", "merge_projections")


def assert_packs(source, graph, calls):
    """Returns the packed graph."""
    packed = packed_graph(source, graph)
    for inputs in calls:
        found = encoders.answer(packed, Packer(source.model.mask).admit(inputs)[0])
        np.testing.assert_allclose(found, encoders.answer(source.path, inputs), atol=2e-5)
    return onnx.load(packed).graph


def rows_of_products(graph, inputs):
    """The first size of each attention's weights, when the graph runs on these inputs."""
    names = [node.output[0] for node in graph.node if node.op_type == "Softmax"]
    graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    model = onnx.helper.make_model(
        graph, ir_version=8, opset_imports=[onnx.helper.make_opsetid("", 17)]
    )
    session = encoders.onnxruntime.InferenceSession(model.SerializeToString())
    return {
        each.size // encoders.HEADS // encoders.TOKENS**2 for each in session.run(names, inputs)
    }


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize("variant", VARIANTS, ids=str)
def test_any_mask_keeps_its_answers_on_fewer_rows(tmp_path, variant, is_fixed):
    path = encoders.write(tmp_path, is_fixed=is_fixed, **variant)
    source = source_of(path, CpuBuilder(1), tmp_path, () if is_fixed else encoders.DIMS)
    sizes = [(encoders.ROWS, encoders.TOKENS), *([] if is_fixed else [(1, 2), (8, 40), (3, 7)])]
    kind = variant.get("given", "mask")
    calls = [encoders.call(*each, 0, kind, is_odd) for each in sizes for is_odd in (False, True)]
    graph = assert_packs(source, path, calls)
    inputs = Packer(source.model.mask).admit(calls[0])[0]
    assert rows_of_products(graph, inputs) == {len(inputs[TEXTS])}
    assert len(inputs[TEXTS]) <= encoders.ROWS / 2


@pytest.mark.parametrize("mask", ["added", "biased"])
def test_the_rewritten_graph_is_packed_and_keeps_its_fused_attention(rtx, tmp_path, mask):
    builder = TensorRTBuilder(rtx, None)
    source = source_of(encoders.write(tmp_path, mask, is_fixed=True), builder, tmp_path)
    chosen = dict.fromkeys((*REWRITES, "sequence_first"), True)
    graph = prepare_graph(builder, source, chosen | {"precision": "tf32"})
    packed = assert_packs(source, graph, [encoders.call(), encoders.call(is_odd=True)])
    assert [1, 2, 0] in ([*a.ints] for node in packed.node for a in node.attribute)
    own = {TEXTS: (2, encoders.TOKENS), SPANS: (encoders.ROWS, 3)}
    parts = chosen | {"precision": "fp16"}, tmp_path, b"", Recipe(profiles=(own,))
    pack_and_build(builder, source, *parts, Packing(source.model.mask, None, 0.5))
    assert b"_gemm_mha" in (tmp_path / "packed-model.engine").read_bytes()


@pytest.mark.parametrize("is_fixed", [False, True])
@pytest.mark.parametrize(("pooling", "rank"), [("tokens", 3), ("tags", 2), ("first", None)])
def test_the_outputs_for_each_token_are_known(tmp_path, pooling, rank, is_fixed):
    mask = describe_model(encoders.write(tmp_path, pooling=pooling, is_fixed=is_fixed)).mask
    assert (mask.name, mask.inputs, mask.outputs.get("y")) == ("mask", ("ids", "mask"), rank)


def test_as_many_features_as_tokens_do_not_make_an_output_one_of_tokens(tmp_path, monkeypatch):
    monkeypatch.setattr(encoders, "TOKENS", encoders.WIDTH)
    assert describe_model(encoders.write(tmp_path, is_fixed=True)).mask.outputs == {}


@pytest.mark.parametrize("name", ["mean", "pad_token", "masked_mean", "decoder"])
def test_other_models_are_not_offered_packing(tmp_path, name):
    mask = describe_model(padded_models.write(name, tmp_path)).mask
    assert not (mask and mask.can_pack)


@settings(max_examples=60)
@given(st.lists(st.integers(1, 16), min_size=1, max_size=40))
def test_each_text_has_its_own_places_and_no_two_rows_could_be_one(lengths):
    found = places(lengths, 16)
    texts, spans = found[TEXTS], found[SPANS]
    assert spans[:, 2].tolist() == lengths
    assert np.count_nonzero(texts) == sum(lengths)
    for number, (row, start, length) in enumerate(spans, 1):
        assert (texts[row, start : start + length] == number).all()
    assert len(texts) == 1 or np.sort(np.count_nonzero(texts, axis=1))[:2].sum() > 16


def test_texts_fill_the_wider_rows_of_their_bucket_but_an_odd_row_stays_alone():
    length, rows = {"mask": (1,)}, {TEXTS: (0,)}
    paddings = (
        Padding("sequence", length, length | {TEXTS: (1,)}, masks={"mask": 1}, sizes=(16,)),
        Padding(PACKED_ROWS, rows, rows, sizes=(1, 3, 4)),
    )
    buckets = Buckets(paddings, {}, {"mask": (4, 16), TEXTS: (4, 16), SPANS: (4, 3)})
    packer, mask = Packer(TokenMask("mask"), buckets), np.ones((4, 4), "i8")
    assert packer.admit({"mask": mask})[0][TEXTS].shape == (1, 16)
    mask[0, 0] = 0
    inputs, placement = packer.admit({"mask": mask})
    assert (inputs[TEXTS].shape, inputs[SPANS][:, 2].tolist()) == ((3, 16), [16, 4, 4, 4])
    assert placement.inputs == {"mask": ((1, 0, 12),)}
    mask[0] = 0
    assert packer.admit({"mask": mask})[0][TEXTS].shape == (4, 4)


def test_a_reshape_may_merge_the_rows_but_not_cut_them():
    layout, counts = ((ROWS,), (TOKENS,), (32,)), {ROWS: 4, TOKENS: 8}
    assert reshaped(layout, (32, 2, 1, 16), counts) == ((ROWS, TOKENS), (2,), (), (16,))
    assert reshaped(layout, (4, 16, 16), counts) == ((ROWS,), (TOKENS, 2), (16,))
    assert reshaped(layout, (8, 4, 32), counts) is None
