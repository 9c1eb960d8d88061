import shlex

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacticopt import InputError
from tacticopt.core.records.tensors import ShapeRange, format_shape
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tests.data.specs import fixed, ranges, spec

IMAGE = [spec("image", "N", 3, 224, 224)]
TEXT = [spec("ids", "batch", "tokens"), spec("mask", "batch", "tokens")]


names = st.text("abc_/:.0", min_size=1, max_size=8)


@given(
    st.dictionaries(names, st.lists(st.integers(1, 4096), max_size=5).map(tuple), max_size=3),
    st.sampled_from(["", "'", '"']),
    st.sampled_from(["x", "X", " x "]),
)
def test_shapes_read_back_however_they_are_spelled(shapes, quote, times):
    items = (f"{quote}{n}{quote}:{format_shape(s).replace('x', times)}" for n, s in shapes.items())
    assert parse_shapes(", ".join(items)) == shapes


@given(st.text("ab:x,=*'-1 0²", max_size=14))
def test_any_text_gives_shapes_or_our_error(text):
    for options in ({"shapes": text}, {"dims": [text]}):
        try:
            found = ranges([spec("a", "b", 1)], **options)
        except InputError:
            continue
        assert min(found["a"].min) >= 0


def test_dims():
    assert parse_dims(["a=4", "b=1:2:3"]) == parse_dims({"a": 4, "b": (1, 2, 3)})
    assert parse_dims(["a=4"]) == {"a": (4, 4, 4)}


def test_a_dynamic_batch_is_one_with_a_notice():
    found, (notice,) = resolve_shapes(IMAGE, ShapeOptions())
    assert found == {"image": fixed(1, 3, 224, 224)}
    assert "--dim N=8" in notice


def test_a_fixed_model_needs_no_ranges_and_accepts_its_own_shape():
    assert resolve_shapes([spec("x", 2, 3)], ShapeOptions("x:2x3")) == ({}, [])


@pytest.mark.parametrize(
    "inputs",
    [
        TEXT,
        [spec("a b:0", None, 3, None, None)],
        [spec("audio", None)],
        [spec("x", "sequence", 1, 64)],
        [spec("square", "n", "n")],
    ],
)
def test_other_dynamic_dimensions_are_refused_with_an_option_that_works(inputs):
    with pytest.raises(InputError) as raised:
        ranges(inputs)
    words = shlex.split(raised.value.cure.partition("run: ")[2])
    options = {"shapes": words[1]} if words[0] == "--shapes" else {"dims": words[1::2]}
    assert set(ranges(inputs, **options)) == {spec.name for spec in inputs}


def test_a_named_dimension_is_shared_between_inputs():
    expected = ShapeRange((1, 16), (8, 16), (32, 16))
    assert ranges(TEXT, dims=["batch=1:8:32", "tokens=16"]) == {"ids": expected, "mask": expected}
    assert ranges(TEXT, shapes="ids:2x16")["mask"] == fixed(2, 16)


def test_omitted_corners_follow_trtexec():
    low, high = "*:1x8", "*:4x64"
    assert ranges(TEXT, min_shapes=low, max_shapes=high)["ids"] == ShapeRange(
        (1, 8), (4, 64), (4, 64)
    )
    assert ranges(TEXT, opt_shapes=low, max_shapes=high)["ids"] == ShapeRange(
        (1, 8), (1, 8), (4, 64)
    )
    assert ranges(TEXT, shapes="ids:2x9,*:2x8") == {"ids": fixed(2, 9), "mask": fixed(2, 8)}


def test_sample_inputs_give_the_range():
    samples = [dict.fromkeys(("ids", "mask"), np.zeros(shape)) for shape in ((2, 9), (1, 30))]
    assert ranges(TEXT, samples)["ids"] == ShapeRange((1, 9), (1, 30), (2, 30))


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"shapes": "imgae:1x3x224x224"}, "Did you mean 'image'"),
        ({"shapes": "image:1x3x256x256"}, r"declared as \[N, 3, 224, 224\]"),
        ({"shapes": "image:3x224x224"}, "declared as"),
        ({"shapes": "image:0x3x224x224"}, "1 or more"),
        ({"shapes": "1x3x224x224"}, "input:1x3x224x224"),
        ({"min_shapes": "image:9x3x224x224", "max_shapes": "image:4x3x224x224"}, "out of order"),
        ({"dims": ["n=4"]}, "Did you mean 'N'"),
        ({"dims": ["N=4:2:8"]}, "out of order"),
        ({"dims": ["N=4"], "shapes": "image:2x3x224x224"}, "contradicts"),
    ],
)
def test_mistakes_are_named(options, words):
    with pytest.raises(InputError, match=words):
        ranges(IMAGE, **options)
