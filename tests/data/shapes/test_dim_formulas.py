"""Dimensions of size 0, and dimensions whose names are arithmetic."""

from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tacticopt import InputError
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.data.resizing import points_to_check, set_at
from tacticopt.data.shapes.dimensions import parse_formula
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes
from tacticopt.data.shapes.served import ShapeMix
from tests.data.specs import fixed, ranges, spec

DECODER = [spec("x", 1, "new"), spec("cache", 1, "past"), spec("mask", 1, "past + new")]
STEP = [spec("cache", 1, "past"), spec("mask", 1, "past + 1")]


def lengths(low, best, high):
    return ShapeRange((1, low), (1, best), (1, high))


@pytest.mark.parametrize(
    ("name", "size"),
    [
        ("a + b", 16),
        ("a-b", 2),
        ("2*a", 18),
        ("a//2", 4),
        ("(((a - 1)//2)) + 1", 5),
        ("floor(a/2 - 1/2) + 1", 5),
        ("CeilToInt(IntTrueDiv(a, 2))", 5),
        ("Max(1, a - 20)", 1),
        ("a**2 % b", 4),
        ("in + p2o.Dim.0", 3),
    ],
)
def test_a_formula_is_worked_out(name, size):
    inputs = [spec("x", 1, "a", "b", "in", "p2o.Dim.0"), spec("y", 1, name)]
    assert ranges(inputs, shapes="x:1x9x7x1x2")["y"] == fixed(1, size)


@pytest.mark.parametrize(
    "name", ["batch", "batch size", "batch-size", "a.b", "3", "2x", "a[0]", "open('a')", "a or b"]
)
def test_other_names_are_plain(name):
    assert parse_formula(name, ["a", "b", name]) is None


@given(st.text("ab_019 +-*/%().,Max", max_size=16))
def test_any_name_gives_sizes_or_our_error(name):
    with suppress(InputError):
        found = ranges([spec("x", 1, "a", "b"), spec("y", 1, name)], shapes="x:1x3x0")
        assert min(found["y"].min) >= 0


def test_a_range_follows_its_names_and_may_start_at_zero():
    found = ranges(DECODER, dims=["past=0:8:16", "new=1:2:4"])
    assert (found["cache"], found["mask"]) == (lengths(0, 8, 16), lengths(1, 10, 20))
    assert ranges(STEP, min_shapes="cache:1x0", max_shapes="cache:1x8")["mask"] == lengths(1, 9, 9)


def test_a_formula_is_solved_for_its_name():
    assert ranges(STEP, dims=["past + 1=1:5:9"])["cache"] == lengths(0, 4, 8)
    assert ranges([spec("x", 1, "2*n")], dims=["n=4"]) == {"x": fixed(1, 8)}
    assert ranges([spec("x", "batch", 2), spec("y", "2*batch", 2)])["y"] == fixed(2, 2)


def test_a_given_size_wins_over_the_name():
    assert ranges(STEP, dims=["past=4", "past + 1=7"])["mask"] == fixed(1, 7)
    sample = {"cache": np.zeros((1, 4)), "mask": np.zeros((1, 7))}
    assert ranges(STEP, [sample], dims=["past=4"])["mask"] == fixed(1, 7)


def test_a_formula_follows_an_option_beyond_the_samples():
    sample = {"cache": np.zeros((1, 4)), "mask": np.zeros((1, 5))}
    assert ranges(STEP, [sample], dims=["past=0:4:8"])["mask"] == lengths(1, 5, 9)


def test_a_formula_with_no_result_is_refused():
    with pytest.raises(InputError, match="'a - 5' is -2 at a=3"):
        ranges([spec("x", 1, "a", "a - 5")], dims=["a=3"])


def test_every_served_and_checked_shape_keeps_the_sum():
    mix = ShapeMix(["past=0,new=4@1", "past=15,new=1@9", "past=3@1"], DECODER)
    found, _ = resolve_shapes(DECODER, ShapeOptions(), (), mix.span)
    points = points_to_check(Request(found, served=mix.within(found)), DECODER)
    assert len(points) == 6
    assert all(p["mask"][1] == p["cache"][1] + p["x"][1] for p in points)


def test_a_set_is_resized_to_and_from_an_empty_cache():
    empty = set_at({"cache": (1, 0)}, STEP[:1], {"cache": np.ones((1, 4), "f")})
    assert empty["cache"].shape == (1, 0)
    assert set_at({"cache": (1, 3)}, STEP[:1], empty)["cache"].all()
