"""Every form gives the layer's own results, at any rank, stride, dilation, grouping and padding."""

import numpy as np
import onnx
import pytest

from tacticopt.core.records.request import Request
from tacticopt.model.node_names import origins_of
from tacticopt.rewrites.forms.applying import apply_forms, forms_of, nodes_taken, shaped_model
from tacticopt.rewrites.forms.registry import FORMS
from tests.rewrites.applying import assert_same
from tests.rewrites.forms.layers import KINDS, Draft

LAYERS_OF_A_KIND = 30


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each layer's file and node, and inputs that differ in every size that is dynamic."""
    folder, rng, found = tmp_path_factory.mktemp("layers"), np.random.default_rng(0), []
    for number, kind in enumerate(KINDS * LAYERS_OF_A_KIND):
        draft = kind(rng)
        dynamic = [(), (), (0,), (0, 2), (0, 2, 3, 4)][rng.integers(5)]
        path = folder / f"{kind.__name__}-{number}.onnx"
        onnx.save(draft.model(dynamic, int(rng.choice([11, 13, 17, 18]))), path)
        shapes = {
            tuple(size + more * (at in dynamic) for at, size in enumerate(draft.shape))
            for more in range(3)
        }
        inputs = [{"x": rng.standard_normal(shape).astype("f")} for shape in sorted(shapes)]
        found.append((path, shaped_model(path, Request()).graph.node("layer"), inputs))
    return found


@pytest.mark.parametrize("name", FORMS)
def test_a_form_keeps_the_results_and_names_the_nodes_that_it_replaces(name, corpus, tmp_path):
    offers = [
        (path, node, inputs, form)
        for path, node, inputs in corpus
        for form in forms_of(node)
        if form.startswith(f"{name}:")
    ]
    assert len(offers) >= 8, "add a kind of layer that has this form to layers.py"
    for path, node, inputs, form in offers[:: 1 + len(offers) // 50]:
        apply_forms(path, result := tmp_path / "formed.onnx", {"layer": form}, Request())
        onnx.checker.check_model(result, full_check=True)
        for each in inputs:
            assert_same(path, result, inputs=each)
        made = [n for n in onnx.load(result).graph.node if n.metadata_props]
        taken = {each.name for each in nodes_taken(node, form)}
        assert {origin for each in made for origin in origins_of(each)} == taken


def test_a_form_that_does_not_suit_its_node_is_left_out(corpus, tmp_path):
    path, _, _ = corpus[0]
    for forms in ({"layer": "phases:1"}, {"layer": "unheard_of:1"}, {"gone": "windows:1"}):
        apply_forms(path, result := tmp_path / "formed.onnx", forms, Request())
        assert [node.op_type for node in onnx.load(result).graph.node] == ["Conv"]


@pytest.mark.parametrize(("steps", "unrolled"), [(40, 4), (100, 1), (200, 0)])
def test_a_graphs_unrolled_steps_stay_few_enough_to_build(steps, unrolled, tmp_path):
    draft, source = Draft(np.random.default_rng(0), 2, [3]), "x"
    draft.shape[0] = steps
    for _ in range(6):
        states = draft.add("LSTM", source, *(draft.noise(1, 12, 3) for _ in "wr"), hidden_size=3)
        source = draft.add("Squeeze", states, draft.stored([1]))
    onnx.save(draft.model(), path := tmp_path / "stack.onnx")
    layers = [node for node in shaped_model(path, Request()).graph if node.op_type == "LSTM"]
    assert list(map(forms_of, layers)) == [["unrolled:1"]] * unrolled + [[]] * (6 - unrolled)
