"""The optimum that --inputs of several shapes give, and the one shape that `bench` times."""

from itertools import permutations

import numpy as np
import pytest

from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.shapes.resolve import ShapeOptions, point_within, resolve_shapes

TEXT = [TensorSpec(name, "int64", ("batch", "tokens")) for name in ("ids", "mask")]
DECODER = [
    TensorSpec("past", "float32", ("batch", "n")),
    TensorSpec("mask", "int64", ("batch", "n + 1")),
]


def resolved(shapes, **options):
    samples = [dict.fromkeys(("ids", "mask"), np.zeros(shape)) for shape in shapes]
    return resolve_shapes(TEXT, ShapeOptions(**options), samples)


@pytest.mark.parametrize(
    ("shapes", "typical"),
    [
        ([(1, 4), (1, 32), (1, 32), (1, 500)], (1, 32)),
        ([(1, 8), (1, 9), (1, 40), (1, 41), (1, 500)], (1, 40)),
        ([(1, 32), (1, 32), (1, 64), (1, 128)], (1, 32)),
        # A last batch that is not full.
        ([(32, 16), (5, 16)], (32, 16)),
        # A set that exists, and not the median of each dimension, which would be 8x64.
        ([(8, 4), (1, 64), (16, 128)], (1, 64)),
        ([(4, 8), (8, 4), (4, 8)], (4, 8)),
    ],
)
def test_the_optimum_is_the_typical_set_in_any_order(shapes, typical):
    assert {resolved(order)[0]["ids"].opt for order in permutations(shapes)} == {typical}


def test_a_stated_dimension_has_no_say_in_what_is_typical():
    ranges, (notice,) = resolved([(100, 10), (1, 20), (1, 30)], dims=["batch=1:8:32"])
    assert ranges["ids"] == ShapeRange((1, 10), (8, 20), (32, 30))
    assert "typical" in notice
    assert notice.endswith(": --dim batch=1:8:32 --dim tokens=10:20:30")


def test_a_shape_tensor_takes_the_typical_values():
    spec = TensorSpec("size", "int64", (2,), holds_shape=True)
    samples = [{"size": np.array(values)} for values in ((1, 2), (9, 9), (4, 6))]
    ranges, _ = resolve_shapes([spec], ShapeOptions(), samples)
    assert ranges["size"] == ShapeRange((1, 2), (4, 6), (9, 9))


@pytest.mark.parametrize(
    ("options", "past", "mask"),
    [
        ({}, (2, 16), (2, 17)),
        ({"dims": ["batch=4"]}, (4, 16), (4, 17)),
        ({"dims": ["n=1:7:9"]}, (2, 7), (2, 8)),
        ({"shapes": "mask:1x5"}, (1, 4), (1, 5)),
    ],
)
def test_sizes_that_are_not_given_follow_or_stay_at_the_optimum(options, past, mask):
    ranges, _ = resolve_shapes(DECODER, ShapeOptions(dims=["batch=1:2:8", "n=0:16:64"]))
    assert point_within(DECODER, ShapeOptions(**options), ranges) == {"past": past, "mask": mask}
