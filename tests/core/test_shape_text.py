"""Whatever is printed about shapes gives the same shapes when it is pasted into a shell."""

import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacticopt import InputError
from tacticopt.core.arrays.checks import check_shapes
from tacticopt.core.records.commands import point_options, range_options, shape_options
from tacticopt.core.records.tensors import ShapeRange, TensorSpec, format_shape
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes

RANGE = ShapeRange((1, 16), (2, 32), (4, 64))
names = st.text("ab0:,=' \"$;(", min_size=1, max_size=5).filter(lambda n: not {*"'\""} <= {*n})


def pasted(specs, text):
    words = shlex.split(text)
    pairs = [
        (flag[2:].replace("-", "_"), value)
        for flag, value in zip(words[::2], words[1::2], strict=True)
    ]
    dims = [value for key, value in pairs if key == "dim"]
    options = ShapeOptions(dims=dims, **{key: value for key, value in pairs if key != "dim"})
    return resolve_shapes(specs, options)[0]


def text_inputs(*dims):
    return [TensorSpec(name, "int64", dims) for name in ("ids", "mask")]


def refusal(specs, shape, **others):
    arrays = {spec.name: np.zeros(others.get(spec.name, shape)) for spec in specs}
    with pytest.raises(InputError) as raised:
        check_shapes(arrays, specs, {spec.name: RANGE for spec in specs})
    return raised.value.cure


@given(names, names)
def test_any_name_survives_the_shell(name, dimension):
    specs = [TensorSpec(name, "float32", ("batch", dimension)), *text_inputs("batch", dimension)]
    ranges = {spec.name: RANGE for spec in specs}
    assert pasted(specs, shape_options(ranges)) == ranges
    assert pasted(specs, range_options(specs, ranges)) == ranges


def test_names_do_not_run_into_sizes():
    assert format_shape(("batch", 3, None, "max")) == "[batch, 3, ?, max]"
    assert format_shape((1, 3)) == "1x3"


def test_many_inputs_are_spelled_by_their_dimensions():
    specs = [TensorSpec(f"past.{n}", "float32", ("batch", "past")) for n in range(5)]
    point = {spec.name: (1, 7) for spec in specs}
    assert point_options(specs, point) == "--dim batch=1 --dim past=7"
    assert point_options(specs, {"past.0": (1, 7)}) == "--shapes past.0:1x7"


@pytest.mark.parametrize("dims", [("batch", "tokens"), (None, None)])
def test_a_refusal_gives_the_options_that_would_take_the_input(dims):
    options = refusal(text_inputs(*dims), (5, 15)).partition("options: ")[2]
    wider = ShapeRange((1, 15), (2, 32), (5, 64))
    assert pasted(text_inputs(*dims), options) == {"ids": wider, "mask": wider}


def test_no_range_is_offered_for_what_the_model_cannot_take():
    assert refusal(text_inputs("batch", "tokens"), (2, 32, 1)) == "Change the array."
    fixed = [TensorSpec("ids", "int64", ("batch", 32))]
    assert refusal(fixed, (2, 99)) == "Change the array."
