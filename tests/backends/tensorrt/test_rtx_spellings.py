"""Graphs that TensorRT-RTX refuses or fuses only in some of their spellings."""

import numpy as np
import pytest

from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.core.records.recipe import Recipe
from tacticopt.rewrites.forms.applying import forms_of, shaped_model
from tacticopt.rewrites.forms.registry import FORMS
from tests.backends.sources import source_of
from tests.cases import BOOL, value
from tests.networks import save
from tests.rewrites.examples import Graph
from tests.rewrites.forms.layers import layer_with

FUSED = b"_gemm_mha"


@pytest.fixture
def g():
    return Graph(np.random.default_rng(0))


@pytest.fixture
def plan_of(rtx, tmp_path):
    """Built without rewrites, as a baseline is. With `formed`, each Softmax gets its first form."""

    def build(model, formed=False):
        builder = TensorRTBuilder(rtx, None)
        source = source_of(save(model, tmp_path), builder, tmp_path)
        prepare_and_inspect(builder, source)
        nodes = shaped_model(source.path, source.request).graph if formed else ()
        recipe = Recipe(forms={n.name: forms_of(n)[0] for n in nodes if n.op_type == "Softmax"})
        prepare_and_build(builder, source, {"precision": "fp16"}, tmp_path, recipe=recipe)
        return (tmp_path / "model.engine").read_bytes()

    return build


REFUSED = {
    "no kernel": lambda g: g("Gather", "x", g("Squeeze", g("NonZero", [1, 0, 1]), [0])),
    "no such operator": lambda g: g("Mul", "x", g("Det", g.random(4, 2, 2))),
    "computed axes": lambda g: g("ReduceSum", "x", g("Neg", [1])),
    "capitals": lambda g: g("Einsum", "x", "x", equation="Ic,Jc->IJ"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_a_baseline_builds_what_only_its_spelling_kept_from_building(name, plan_of, g):
    assert plan_of(g.model([value("x", [3, 4])], (REFUSED[name](g), 2)))


def attention(g, key_size, value_size, mask=None):
    sizes = {"q": key_size, "k": key_size, "v": value_size}
    scores = g("Mul", g("MatMul", "q", g("Transpose", "k", perm=[0, 1, 3, 2])), 0.3)
    result = g("MatMul", g("Softmax", g("Add", scores, mask) if mask else scores, axis=-1), "v")
    inputs = [value(name, [2, 4, 48, size]) for name, size in sizes.items()]
    return g.model([*inputs, *[value("keep", [2, 1, 1, 48], BOOL)] * bool(mask)], (result, 4))


@pytest.mark.parametrize("sizes", [(8, 8), (16, 32)])
def test_padded_heads_are_fused(sizes, plan_of, g):
    model = attention(g, *sizes)
    assert FUSED not in plan_of(model)
    assert FUSED in plan_of(model, formed=True)


def test_attention_is_fused_with_a_floor_under_its_masked_scores(plan_of, g):
    assert FUSED in plan_of(attention(g, 32, 32, g("Where", "keep", 0.0, -1e30)))


@pytest.mark.parametrize("name", FORMS)
def test_each_form_builds(name, rtx, tmp_path):
    (path, form), builder = layer_with(name, tmp_path), TensorRTBuilder(rtx, None)
    source, recipe = source_of(path, builder, tmp_path), Recipe(forms={"layer": form})
    prepare_and_build(builder, source, {"precision": "fp16"}, tmp_path, recipe=recipe)
    assert (tmp_path / "model.engine").stat().st_size
