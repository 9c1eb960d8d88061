"""How examples and shape options become a call. None of this needs PyTorch."""

import numpy as np
import pytest

import tacticopt
from tacticopt.frontends.examples import Parameters, read_examples, traced_shapes
from tests.frontends.conftest import DEFAULTS

X, CLASSES = np.zeros((2, 3), "f"), np.array([0, 1])
ONE, TWO = Parameters.of(lambda x: x), Parameters.of(lambda a, b: a)
TEXT = Parameters.of(lambda ids=None, mask=None, labels=None, **more: ids)


@pytest.mark.parametrize(
    ("parameters", "source", "names", "count", "has_labels"),
    [
        (ONE, X, ["x"], 1, False),
        (ONE, (X,), ["x"], 1, False),
        (ONE, [X, X, X], ["x"], 3, False),
        (ONE, [(X, CLASSES)] * 2, ["x"], 2, True),
        (ONE, lambda: iter([[X, X]] * 2), ["x"], 2, True),
        (ONE, ([X, {"k": X}],), ["x_0", "x_1_k"], 1, False),
        (TWO, (X, CLASSES), ["a", "b"], 1, False),
        (TWO, [X, X], ["a", "b"], 1, False),
        (TWO, [(X, CLASSES)] * 3, ["a", "b"], 3, False),
        (TWO, [((X, X), CLASSES)], ["a", "b"], 1, True),
        (TEXT, {"mask": X, "ids": X, "flag": True}, ["ids", "mask"], 1, False),
        (TEXT, {"ids": X, "labels": CLASSES}, ["ids"], 1, True),
        (TEXT, [({"ids": X}, CLASSES)], ["ids"], 1, True),
        (TEXT, [(X, X)], ["ids", "mask"], 1, False),
        (TEXT, [(X, CLASSES)], ["ids"], 1, True),
        (Parameters.of(lambda x, lengths=None: x), [(X, CLASSES)], ["x", "lengths"], 1, False),
    ],
)
def test_inputs_get_the_names_of_forward(parameters, source, names, count, has_labels):
    examples, batches = read_examples(source, parameters)
    assert list(examples[0].tensors) == names
    assert [isinstance(batch, tuple) for batch in batches] == [has_labels] * count


@pytest.mark.parametrize(
    ("parameters", "source", "message"),
    [
        (ONE, (X, X), "has 2 arguments"),
        (ONE, {"y": X}, "no argument 'y'"),
        (TWO, X, "lacks the argument 'b'"),
        (ONE, [], "yield nothing"),
        (ONE, iter([]), "yield nothing"),
        (ONE, 3, "are not examples"),
        (ONE, (1,), "holds no tensor"),
        (TWO, (X, object()), "of type object"),
        (TWO, [(X, 1), (X, 2)], "more than one way"),
    ],
)
def test_a_bad_example_is_explained(parameters, source, message):
    with pytest.raises(tacticopt.InputError, match=message):
        read_examples(source, parameters)


def traced(*examples, **keywords):
    found = traced_shapes(examples, DEFAULTS | keywords)
    return {n: (shape, {a.axis: a.name for a in axes}) for n, (shape, axes) in found.items()}


@pytest.mark.parametrize(
    ("keywords", "shape", "axes"),
    [
        ({}, (1, 3, 8, 8), {}),
        ({"dims": {"batch": (1, 1, 4)}}, (2, 3, 8, 8), {0: "batch"}),
        ({"dims": "height=8:16:32,width=8"}, (1, 3, 16, 8), {2: "height", 3: "width"}),
        ({"dims": {"bands": (1, 3, 5)}}, (1, 3, 8, 8), {1: "bands"}),
        ({"serve": {"batch=4": 1, "batch=8": 2}}, (4, 3, 8, 8), {0: "batch"}),
        ({"serve": ["x:1x3x8x8@1", "x:1x3x8x9@1"]}, (1, 3, 8, 8), {3: "x_3"}),
        ({"shapes": "x:4x3x8x8"}, (4, 3, 8, 8), {}),
        (
            {"min_shapes": "*:1x3x8x8", "max_shapes": {"x": (4, 3, 8, 8)}},
            (4, 3, 8, 8),
            {0: "batch"},
        ),
    ],
)
def test_the_options_dynamic_axes(keywords, shape, axes):
    assert traced({"x": (1, 3, 8, 8)}, **keywords) == {"x": (shape, axes)}


def test_a_name_opens_the_inputs_that_share_its_size():
    found = traced({"ids": (2, 5), "mask": (2, 5), "table": (7, 4)}, dims="batch=2,sequence=5")
    both = {0: "batch", 1: "sequence"}
    assert [axes for _, axes in found.values()] == [both, both, {}]


def test_examples_of_several_sizes_open_that_axis():
    assert traced({"x": (2, 5)}, {"x": (2, 9)}) == {"x": ((2, 5), {1: "x_1"})}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"dims": {"side": 8}}, "not clear which axis 'side'"),
        ({"dims": {"batch": 1, "n": 1}}, "both mean axis 0"),
        ({"shapes": "image:1x3x8x8"}, "no input 'image'"),
        ({"shapes": "x:1x3"}, "does not fit the example"),
    ],
)
def test_an_unclear_option_is_refused(keywords, message):
    with pytest.raises(tacticopt.InputError, match=message):
        traced({"x": (1, 3, 8, 8)}, **keywords)
