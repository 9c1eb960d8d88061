"""Made-up inputs are plausible, and can show an overflow or an underflow."""

from dataclasses import replace

import numpy as np
import onnx.parser
import pytest
from onnx.reference import ReferenceEvaluator

from tacticopt.accuracy.gate import Gate
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.core.serial import from_json, to_json
from tacticopt.data.synthetic import make_inputs
from tacticopt.model.reading import read_model
from tests.cases import constant
from tests.fragile import BASIS
from tests.networks import save
from tests.rewrites.lowered import converted

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")

INTEGERS = {"i0": 0, "i1": 1, "i2": 2, "i4": 4, "i50": 50, "last": [-1], "places": range(50)}
INTEGERS |= {"rate": 8000, "pair": [1, 2, 1, 1]}
FLOATS = {"k255": 255, "k1000": 1000, "pcm": 2**-15, "bias": np.ones(80), "w": np.eye(80)}
FLOATS |= {"zero": 0, "one": 1, "lowest": -np.inf, "penalty": -1e4}
FLOATS |= {"cosines": BASIS.real, "state": np.ones((1, 4, 80)), "recurrence": np.ones((1, 4, 1))}


@pytest.fixture
def written(tmp_path):
    def write(inputs, body, output="float y"):
        proto = onnx.parser.parse_model(f"""<ir_version: 9, opset_import: ["" : 17]>
            main ({inputs}) => ({output}) {{ {body.replace(";", " ")} }}""")
        read = {name for node in proto.graph.node for name in node.input}
        for values, dtype in ((FLOATS, np.float32), (INTEGERS, np.int64)):
            proto.graph.initializer.extend(
                constant(n, values[n], dtype) for n in read & set(values)
            )
        return save(proto, tmp_path)

    return write


@pytest.fixture
def made_up(written):
    def make(inputs, body="y = Identity(x)", **shapes):
        ranges = {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}
        return make_inputs(read_model(written(inputs, body)).inputs, ranges)

    return make


FRAMES = "s = Shape(x); t = Gather(s, i1); all = Range(i0, t, i1);"
COLUMN = "c = Unsqueeze(n, last);"
# The frames are 50 rows of 80 numbers, so that the longest axis is the wrong one.
LENGTHS = {
    "counted frames": ("int64", f"{FRAMES} {COLUMN} y = Less(all, c)", 50),
    "turned about": ("int32", f"{FRAMES} m = Cast<to=7>(n); y = GreaterOrEqual(m, all)", 50),
    "a float": ("float", f"{FRAMES} f = Cast<to=1>(all); y = Less(f, n)", 50),
    "stored places": ("int64", f"{COLUMN} y = Less(places, c)", 50),
    "a fixed range": ("int64", "all = Range(i0, i50, i1); y = Less(all, n)", 50),
    "in samples": ("int64", f"{FRAMES} m = Div(n, i4); k = Add(m, i1); y = Less(all, k)", 200),
    "places in samples": ("int64", f"{FRAMES} at = Mul(all, i4); y = Less(at, n)", 200),
    "a difference": ("int64", f"{FRAMES} d = Sub(n, all); y = Clip(d, i0, i1)", 50),
    "summed ones": (
        "float",
        "s = Shape(x); o = ConstantOfShape<value=float[1]{1}>(s); all = CumSum(o, i1);"
        "y = LessOrEqual(all, n)",
        50,
    ),
    "behind a layer": (
        "int64",
        "h = MatMul(x, w); s = Shape(h); t = Gather(s, i1); all = Range(i0, t, i1);"
        "y = Less(all, n)",
        50,
    ),
    "subsampled": (
        "int64",
        "s = Shape(x); t = Gather(s, i1); u = Div(t, i2); all = Range(i0, u, i1); m = Div(n, i2);"
        "y = Less(all, m)",
        50,
    ),
    "a share": (
        "float",
        f"{FRAMES} f = Cast<to=1>(all); g = Cast<to=1>(t); m = Mul(n, g); y = Less(f, m)",
        1,
    ),
    "a recurrent layer's": (
        "int32",
        "t = Transpose<perm=[1,0,2]>(x); y = RNN<hidden_size=4>(t, state, recurrence, , n)",
        50,
    ),
}


@pytest.mark.parametrize("name", LENGTHS)
def test_a_length_covers_most_frames_whatever_its_name(made_up, name):
    dtype, body, full = LENGTHS[name]
    sets = made_up(f"float[B,T,80] x, {dtype}[B] n", body, x=(3, 50, 80), n=(3,))
    lengths = np.array([arrays["n"] for arrays in sets])
    assert lengths[0, 0] == lengths.max() == full
    assert 0.65 * full < lengths.min() < full


def test_the_longest_is_whole_where_the_graph_takes_it_for_the_number_of_frames(made_up):
    body = f"t = ReduceMax<keepdims=0>(n); all = Range(i0, t, i1); {COLUMN} y = Less(all, c)"
    sets = made_up("float[B,T,80] x, int64[B] n", body, x=(3, 50, 80), n=(3,))
    assert [arrays["n"].max() for arrays in sets] == [50] * 3


def test_a_place_that_is_looked_up_stays_inside(made_up):
    body = f"{FRAMES} m = LessOrEqual(all, n); y = Gather<axis=1>(x, n)"
    sets = made_up("float[1,T,80] x, int64[1] n", body, x=(1, 50, 80))
    assert all(30 < arrays["n"][0] < 50 for arrays in sets)


@pytest.mark.parametrize(("name", "wanted"), [("length", 49), ("t", 1)])
def test_a_name_takes_no_index_outside_its_table(made_up, name, wanted):
    body = f"y = Gather<axis=1>(x, {name})"
    assert made_up(f"float[1,T,8] x, int64[1] {name}", body, x=(1, 50, 8))[0][name] == wanted


def test_each_length_goes_with_its_namesake(made_up):
    given = "float[1,90,8] x, int64[1,12] text, int64[1] x_lens, int32[1] textLength"
    (arrays, *_) = made_up(given)
    assert (arrays["x_lens"], arrays["textLength"]) == (90, 12)


PICTURE = "float[1,3,32,48] x"
DESCRIPTIONS = {
    "int64[1,2] orig_target_sizes": ("", [32, 48]),
    "float[1,2] im_shape": ("", [32, 48]),
    "float[1,3] im_info": ("", [32, 48, 1]),
    "float[1,2] scale_factor": ("", [1, 1]),
    "float[1] length_scale": ("", [1]),
    "int32 image_width": ("", [48]),
    "int64 sr": ("", [16000]),
    "int64[1] timestep": ("", [981]),
    "float[1] timestep": ("z = Sin(timestep);", [981]),
    "float[1] t": ("a = Mul(t, k1000); z = Sin(a);", [0.981]),
    "int64[1,4] position_ids": ("", [0, 1, 2, 3]),
    "int64[1,2] a": ("f = Cast<to=1>(a); g = Reshape(f, pair); z = Mul(x, g);", [32, 48]),
    "float[1,2] b": ("z = Div(x, b);", [1, 1]),
    "int64 c": ("z = Equal(c, rate);", [8000]),
    "int64[1,3] d": ("f = Cast<to=1>(d); z = Cos(f);", [0, 1, 2]),
    "int64[1] max_length": ("", [1]),
}


@pytest.mark.parametrize("given", DESCRIPTIONS)
def test_what_describes_another_input_is_plausible(made_up, given):
    body, wanted = DESCRIPTIONS[given]
    (arrays, *_) = made_up(f"{PICTURE}, {given}", f"{body} y = Identity(x)")
    assert arrays[given.split()[1]].ravel().tolist() == pytest.approx(wanted)


@pytest.mark.parametrize(
    ("given", "body", "low", "high"),
    [
        (PICTURE, "y = Div(x, k255)", 0, 255),
        ("int16[1,4096] x", "f = Cast<to=1>(x); y = Mul(f, pcm)", -32768, 32767),
        ("float[1,40,40,2] x, float[1,1,8,8] p", "y = GridSample(p, x)", -1, 1),
    ],
)
def test_values_fill_the_range_that_the_graph_expects(made_up, given, body, low, high):
    values = np.array([arrays["x"] for arrays in made_up(given, body)], float)
    assert low <= values.min() < low + (high - low) / 4
    assert high - (high - low) / 4 < values.max() <= high


def test_what_goes_under_a_logarithm_is_positive(made_up):
    assert all((each["x"] >= 0).all() for each in made_up("float[4,80] x", "y = Log(x)"))


SQUARE = "a = MatMul(x, cosines); y = Mul(a, a)"
SPOILED = {
    "by a tone": ("float[4,1024] x", SQUARE),
    "by quiet": ("float[4,80] x", "a = MatMul(x, w); b = Mul(a, a); y = Mul(b, a)"),
    "by a tone, in a large batch": ("float[1030,1024] x", SQUARE),
    "by quiet, in a large batch": ("float[3,350000] x", "b = Mul(x, x); y = Mul(b, x)"),
}


@pytest.mark.parametrize("name", SPOILED)
def test_the_sets_show_what_unit_noise_does_not(written, name):
    path = written(*SPOILED[name], "float[?,?] y")
    info, models = read_model(path), (onnx.load(path), converted(path))

    def passes(sets):
        sides = ([{"y": ReferenceEvaluator(m).run(None, s)[0]} for s in sets] for m in models)
        return Gate(info.outputs, {}, 0.01).judge(*sides).passed

    assert passes(make_inputs(info.inputs, {}, 1))
    assert not passes(make_inputs(info.inputs, {}))


def test_a_large_batch_that_cannot_be_too_quiet_is_one_set(made_up):
    (arrays,) = made_up("float[3,5000,80] x", "h = MatMul(x, w); y = Add(h, bias)")
    assert arrays["x"].std(axis=(1, 2)).round().tolist() == [1, 1, 6]


def test_a_role_is_stored_and_a_description_without_one_is_still_equal(written):
    (spec,) = read_model(written(PICTURE, "y = Div(x, k255)")).inputs
    assert from_json(TensorSpec, to_json(spec)).role == spec.role is not None
    assert replace(spec, role=None) == spec


def test_maps_have_peaks_that_rounding_does_not_move(made_up):
    for arrays in made_up("float[1,64,2000] x", "a = Relu(x); y = ArgMax<axis=2>(a)"):
        second, first = np.sort(arrays["x"])[0, :, -2:].T
        assert (first > 1.1 * second).all()


# Each with the value that hides nothing.
MASKS = {
    "filled": ("bool", "mask", "y = Where(mask, lowest, x)", 0),
    "filled like the frames": (
        "bool",
        "gaps",
        "s = Shape(x); z = ConstantOfShape(s); y = Where(gaps, z, x)",
        0,
    ),
    "a bias": ("bool", "pad_mask", "b = Where(pad_mask, zero, lowest); y = Add(x, b)", 1),
    "negated": ("bool", "non_pad", "n = Not(non_pad); y = Where(n, zero, x)", 1),
    "compared": ("int64", "mask", "n = Equal(mask, i1); y = Where(n, zero, x)", 0),
    "turned over": ("float", "paddings", "k = Sub(one, paddings); y = Mul(x, k)", 0),
    "a penalty": ("float", "mask", "p = Mul(mask, penalty); y = Add(x, p)", 0),
    "BERT's": ("float", "mask", "k = Sub(one, mask); p = Mul(k, penalty); y = Add(x, p)", 1),
}


@pytest.mark.parametrize("spelling", MASKS)
def test_a_mask_keeps_half_of_the_frames_or_more_whichever_value_hides(spelling, made_up):
    dtype, name, body, keeps = MASKS[spelling]
    sets = made_up(f"float[2,8,80] x, {dtype}[2,8,1] {name}", body)
    assert [(each[name] == keeps).mean() for each in sets] == [1, 0.75, 0.5]


@pytest.mark.parametrize(
    ("name", "shares", "expected"),
    [("s", "Sigmoid", [32, 48]), ("sizes", "Relu", [32, 48]), ("scale", "Sigmoid", [1, 1])],
)
def test_a_float_pair_that_scales_boxes_is_the_pictures_size(name, shares, expected, made_up):
    body = f"b = {shares}(x); t = Concat<axis=1>({name}, {name}); y = Mul(b, t)"
    first = made_up(f"float[1,3,32,48] picture, float[1,4] x, float[1,2] {name}", body)[0]
    assert first[name].tolist() == [expected]
