import numpy as np
import onnx
import pytest

from tacticopt.reference.ort_session import open_session
from tacticopt.rewrites.cutouts import LAYER, Cutter
from tacticopt.rewrites.forms.applying import forms_of, timed_graph
from tests.rewrites.forms.layers import KINDS, Draft


def cutout_of(draft, folder, dynamic=()):
    onnx.save(draft.model(dynamic), path := folder / "model.onnx")
    graph = timed_graph(path, {"x": tuple(draft.shape)})
    layer = graph.node("layer")
    return Cutter(graph).around(layer, forms_of(layer) or ["aligned:8"])


def block(seed=0, size=6, kernel=3, activation="Relu"):
    """Two convolutions on each side of the layer, which has a SiLU and a skip connection."""
    draft = Draft(np.random.default_rng(seed), 4, [size, size])
    draft.shape[0] = 2

    def convolve(source, name=None):
        return draft.convolve(source, 1, 4, [kernel] * 2, name, pads=[kernel // 2] * 4)

    skip = convolve("x")
    result = convolve(draft.add(activation, convolve(skip, "before")), "layer")
    result = draft.add("Add", draft.add("Mul", result, draft.add("Sigmoid", result)), skip)
    convolve(convolve(result, "after"))
    for node in draft.nodes:
        del node.input[2:]
    return draft


def test_a_cutout_reaches_the_nearest_product_on_each_side(tmp_path):
    operators = [node.op_type for node in cutout_of(block(), tmp_path).nodes]
    assert operators == ["Conv", "Relu", "Conv", "Sigmoid", "Mul", "Add", "Conv"]


def test_its_maps_come_from_stand_ins_and_go_to_them(tmp_path):
    cutout_of(block(), tmp_path).save(path := tmp_path / "cutout.onnx")
    session = open_session(path)
    assert [each.shape for each in session.get_inputs()] == [[2, 8, 6, 6]]
    assert [each.shape for each in session.get_outputs()] == [[2, 4, 2, 2]]


def test_a_signature_goes_by_shapes_and_not_by_weights_activations_or_dynamic_sizes(tmp_path):
    first = cutout_of(block(), tmp_path).signature
    assert cutout_of(block(seed=1), tmp_path, dynamic=(0, 2)).signature == first
    assert cutout_of(block(activation="Tanh"), tmp_path).signature == first
    assert cutout_of(block(size=7), tmp_path).signature != first
    assert cutout_of(block(kernel=1), tmp_path).signature != first


@pytest.mark.parametrize("kind", dict.fromkeys(KINDS))
def test_a_cutout_is_a_valid_model_whose_layer_has_the_same_forms(kind, tmp_path):
    rng = np.random.default_rng(0)
    for _ in range(4):
        cutout = cutout_of(kind(rng), tmp_path)
        cutout.save(path := tmp_path / "cutout.onnx")
        onnx.checker.check_model(path, full_check=True)
        assert forms_of(timed_graph(path, {}).node(LAYER)) == forms_of(cutout.layer)
