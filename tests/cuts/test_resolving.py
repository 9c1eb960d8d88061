"""From `--from` and `--outputs` to a part with its inputs and shapes."""

import shlex

import numpy as np
import onnx
import pytest

from tacticopt import InputError
from tacticopt.core.records.commands import cut_options
from tacticopt.core.records.options import as_keywords
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.cuts.resolving import parse_names
from tacticopt.model.reading import read_model
from tests.cases import FLOAT, node, value
from tests.cuts import models
from tests.data.pictures.files import class_folders

RNG = np.random.default_rng(0)
SETS = [{"x": RNG.normal(size=(n, 40)).astype("f"), "gain": np.ones(1, "f")} for n in (2, 3, 5)]


def names(specs):
    return [spec.name for spec in specs]


def test_the_part_takes_what_the_model_computes_from_real_inputs(saved, cut):
    path = saved(models.chain)
    part = cut(path, from_="c,a", outputs="y", inputs=SETS)
    assert (names(part.model.inputs), names(part.model.outputs)) == (["gain", "a", "c"], ["y"])
    assert part.request.shapes["c"] == ShapeRange((2, 40), (3, 40), (5, 40))
    for given, batch in zip(SETS, part.resolved.dataset, strict=True):
        found = models.run(part.path, batch.inputs)["y"]
        np.testing.assert_allclose(found, models.run(path, given)["y"], atol=1e-5)
    assert [each.name for each in onnx.load(part.path).graph.initializer] == ["w3"]


def test_the_models_own_shape_options_size_the_part(saved, cut):
    path = saved(models.chain)
    wide = {"min_shapes": "x:1x40", "opt_shapes": "x:4x40", "max_shapes": "x:9x40"}
    for options in (wide, {"dims": "batch=1:4:9"}):
        part = cut(path, from_="c", outputs="side", **options)
        assert part.request.shapes == {"c": ShapeRange((1, 40), (4, 40), (9, 40))}
    # Made-up inputs go through the model too, and so through its Relu.
    assert part.resolved.dataset is None
    assert [batch.inputs["c"].min() for batch in part.resolved.made_up] == [0, 0, 0]


def test_a_size_that_chance_decides_gets_room_and_the_same_key_again(saved, cut, tmp_path):
    path, sets = saved(models.voice), [{"x": np.zeros(40, "f")}] * 3
    part = cut(path, from_="latents", inputs=sets)
    assert part.model.inputs[0].dims == ("by_data_1", 32)
    batches = [batch.inputs["latents"] for batch in part.resolved.dataset]
    sizes, accepted = sorted(map(len, batches)), part.request.shapes["latents"]
    assert (accepted.min[0], accepted.max[0]) == (sizes[0] // 2, 2 * sizes[-1])
    assert "--dim by_data_1=" in part.resolved.notices[-1]
    next(part.path.parent.glob("shapes-*")).write_text("[[")
    again = cut(path, from_="latents", inputs=sets)
    assert again.request == part.request
    np.testing.assert_array_equal(next(iter(again.resolved.dataset)).inputs["latents"], batches[0])
    narrow = cut(path, from_="latents", inputs=sets, dims="by_data_1=1:2:3")
    with pytest.raises(InputError, match=r"makes 'latents' \d+x32, and the engine is for 1x32 to"):
        list(narrow.resolved.dataset)


def test_one_sample_does_not_fix_a_size_that_depends_on_values(saved, cut):
    model = onnx.load(path := saved(models.thresholded))
    model.graph.node.extend([node("Cast", ["z"], "places", to=FLOAT), node("Sin", ["places"], "s")])
    model.graph.output[0].CopyFrom(value("s", [2, "n"]))
    onnx.save(model, path)
    count = models.run(path, SETS[0])["s"].shape[1]
    accepted = cut(path, from_="places", inputs=SETS[:1]).request.shapes["places"]
    assert accepted == ShapeRange((2, count // 2), (2, count), (2, 2 * count))


@pytest.mark.parametrize("by", ["NonZero", "Unique"])
def test_a_count_of_selected_values_is_no_size_of_the_models(saved, cut, by):
    part = cut(saved(models.selected, by), from_="kept", dims="n=8")
    assert part.model.inputs[0].dims == ("by_data_1", 16)
    sizes = part.request.shapes["kept"]
    assert sizes.min[0] < sizes.max[0]


def test_a_star_in_the_shapes_is_for_the_models_inputs(saved, cut):
    part = cut(saved(models.detector), from_="map", shapes="*:1x3x32x32")
    assert part.model.inputs[0].dims == (1, 5, 4, 4)


def test_the_inputs_may_be_the_parts_own(saved, cut):
    given = {"c": np.ones((3, 40), "f")}
    part = cut(saved(models.chain), from_="c", outputs="side", inputs=[given])
    np.testing.assert_array_equal(next(iter(part.resolved.dataset)).inputs["c"], given["c"])
    with pytest.raises(InputError, match="Choose from: x, gain"):
        cut(saved(models.chain), from_="c", outputs="side", inputs=[{"wrong": given["c"]}])


def test_an_input_that_the_kept_outputs_do_not_need_is_dropped(saved, cut):
    part = cut(saved(models.chain), outputs="side", inputs=iter(SETS))
    assert [list(batch.inputs) for batch in part.resolved.dataset] == [["x"]] * 3


def test_pictures_are_preprocessed_for_the_whole_model_and_keep_their_labels(saved, cut, tmp_path):
    class_folders(tmp_path / "val", [2, 2])
    path, given = saved(models.detector), {"inputs": tmp_path / "val", "preprocess": "unit"}
    batches = list(cut(path, from_="map", outputs="unit", **given).resolved.dataset)
    assert {batch.inputs["map"].shape for batch in batches} == {(1, 5, 4, 4)}
    assert sorted(batch.labels["class"].item() for batch in batches) == [0, 0, 1, 1]
    assert cut(path, outputs="unit", input_types="uint8", **given).request.input_types["image"]
    with pytest.raises(InputError, match="with --from the engine takes inner tensors"):
        cut(path, from_="map", input_types="uint8", **given)


def test_a_branch_keeps_what_it_reads_from_outside(saved, cut):
    path = saved(models.branching)
    with pytest.raises(InputError, match=r"(?s)also reads 'a'.*--from 'a,b'"):
        cut(path, from_="b")
    with pytest.raises(InputError, match="inside a branch"):
        cut(path, outputs="by_Add")
    part, x = cut(path, from_="a"), RNG.normal(size=(2, 4)).astype("f")
    given = {"x": x, "a": 2 * x, "flag": np.array(False)}
    np.testing.assert_allclose(models.run(part.path, given)["y"], models.run(path, given)["y"])


def test_outputs_that_no_engine_returns_can_be_left_out(saved, cut):
    assert names(cut(saved(models.with_strings), outputs="y").model.outputs) == ["y"]
    with pytest.raises(InputError, match="'words' has the type string"):
        cut(saved(models.with_strings), outputs="words")
    with pytest.raises(InputError, match="with --outputs"):
        read_model(saved(models.with_strings))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"outputs": "sid"}, "no tensor 'sid'.*nearest names are 'side'"),
        ({"outputs": "c_node"}, "a node, which makes 'c'"),
        ({"from_": "w1"}, "'w1' is a constant"),
        ({"outputs": " , "}, "--outputs names no tensor"),
        ({"from_": []}, "--from names no tensor"),
        ({"from_": "c"}, "also reads 'a'.*--from 'a,c'"),
        ({"from_": "a,c", "outputs": "side"}, "do not need 'a'.*--from 'c'"),
        ({"from_": "c", "outputs": "b,side"}, "'b' does not come after.*--outputs 'side'"),
        ({"outputs": "x"}, "'x' does not come after"),
        ({"outputs": "c", "shapes": "q:1x40"}, "no input 'q'"),
        ({"from_": "c", "outputs": "side", "shapes": "x:1x41"}, "'x' is declared as"),
        ({"outputs": "c", "gates": "y=abs"}, "--gate names 'y', which --outputs leaves out"),
        ({"outputs": "c", "gates": "top1"}, "ends at inner tensors.*TENSOR=top1"),
    ],
)
def test_a_cut_that_cannot_be_is_refused_with_its_cure(saved, cut, options, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        cut(saved(models.chain), **options)


def test_a_task_gate_takes_the_models_own_outputs_or_a_named_tensor(saved, cut):
    path = saved(models.chain)
    assert cut(path, outputs="side", gates="top1").request.gates == {"side": "top1"}
    assert cut(path, outputs="c", gates="c=top1").request.gates == {"c": "top1"}


@pytest.mark.parametrize("name", ["a,b", "scope/a:0", "it's", 'a "b"', " a", "$(x) `y`", "--force"])
def test_any_name_survives_the_printed_options(saved, cut, name):
    flag, value = shlex.split(printed := cut_options((), [name, "c"]))
    assert parse_names(flag, value) == (name, "c")
    part = cut(saved(models.chain, (name, "other")), outputs=value)
    assert names(part.model.outputs) == [name, "c"]
    assert as_keywords(printed).startswith("outputs=")


def test_a_name_with_a_comma_is_told_to_be_quoted(saved, cut):
    with pytest.raises(InputError, match='double quotes in its value: "p,q"'):
        cut(saved(models.chain, ("p,q", "b")), outputs="p,q")
