import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.records.profiles import choose_profile, layouts, profiles_of
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.resizing import has_shapes, points_to_check, set_at
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tacticopt.data.shapes.served import ShapeMix

TEXT = [TensorSpec(name, "int64", ("batch", "tokens")) for name in ("ids", "mask@0")]


def request_for(serve, specs=TEXT, dims=("tokens=16",)):
    mix = ShapeMix(serve, specs)
    ranges, _ = resolve_shapes(specs, ShapeOptions(dims=dims), (), mix.span)
    return Request(ranges, served=mix.within(ranges))


@pytest.mark.parametrize(
    "serve",
    [
        ["batch=1@6", "batch=8@3", "batch=32"],
        ["batch=32@10%", " batch = 8 @ 30 %", "batch=1@60%"],
        ["ids:1x16@.3", "mask@0:1x16@.3", "'ids':8X16@.3", "*:32x16@.1"],
        {"batch=1,tokens=16": 0.6, "batch=8": 0.3, "batch=32": 0.1},
    ],
)
def test_every_spelling_of_a_mix_is_one_request(serve):
    request = request_for(serve)
    assert request.shapes["mask@0"] == ShapeRange((1, 16), (1, 16), (32, 16))
    served = [(each.shapes["mask@0"][0], each.weight) for each in request.served]
    assert served == [(1, 0.6), (8, 0.3), (32, 0.1)]


@pytest.mark.parametrize(
    ("item", "message"),
    [
        ("batch=8@0", "not above zero"),
        ("batch=8@often", "not above zero"),
        ("batch=8@nan", "not above zero"),
        ("bach=8", "Did you mean"),
        ("batch=1:4:8", "a range"),
        ("8@3", "like batch=8@30"),
        ("", "sizes no open dimension"),
        ("tokens=99", "allow only 1x16"),
    ],
)
def test_a_bad_item_is_refused_with_its_cure(item, message):
    with pytest.raises(InputError, match=message):
        request_for([item])


def test_the_values_of_a_shape_input_can_be_served():
    specs = [TensorSpec("size", "int64", (2,), holds_shape=True)]
    request = request_for(["size:4x9", "size:8x3"], specs, dims=())
    assert request.shapes["size"] == ShapeRange((4, 3), (4, 3), (8, 9))
    assert set_at(request.served[0].shapes, specs, {"size": np.array([1, 1])})["size"][1] == 3


def test_every_layout_takes_every_shape_in_its_first_profile():
    request = request_for(
        ["batch=1@5", "batch=8@1", "batch=24@3"], dims=["tokens=16", "batch=1:4:32"]
    )
    names = layouts(request)
    assert set(names) == {
        "wide",
        "exact",
        "steps",
        "exact-1",
        "exact-2",
        *(f"wide@{n}" for n in "123"),
    }
    chosen = {}
    for name in names:
        profiles = profiles_of(request, {"profiles": name})
        assert (profiles[0]["ids"].min, profiles[0]["ids"].max) == ((1, 16), (32, 16))
        shapes = (dict.fromkeys(request.shapes, (batch, 16)) for batch in (1, 5, 8, 24, 32))
        chosen[name] = [choose_profile(profiles, each) for each in shapes]
    assert chosen["exact"] == [1, 0, 2, 3, 0]
    assert chosen["exact-2"] == [1, 0, 0, 2, 0]
    assert chosen["steps"] == [1, 2, 2, 3, 0]


def test_the_gate_sees_the_served_shapes_the_ends_and_one_between():
    request = request_for(["batch=2", "batch=8"], dims=["tokens=16", "batch=1:8:8"])
    assert [point["ids"][0] for point in points_to_check(request)] == [2, 8, 1, 4]


def test_a_real_set_is_cut_or_repeated_to_another_shape():
    real = {spec.name: np.array([[1, 2, 3], [4, 5, 6]]) for spec in TEXT}
    point = dict.fromkeys(real, (3, 2))
    resized = set_at(point, TEXT, real)
    assert resized["ids"].tolist() == [[1, 2], [4, 5], [1, 2]]
    assert [has_shapes(each, point, TEXT) for each in (real, resized)] == [False, True]
    assert set_at(point, TEXT, None)["mask@0"].tolist() == [[1, 1]] * 3


def test_a_model_of_fixed_shapes_has_none_to_serve():
    with pytest.raises(InputError, match="every shape of this model is fixed"):
        ShapeMix(["batch=4"], [TensorSpec("x", "float32", (1, 3))])
