"""A range that the model cannot run is refused, and the range in the cure runs."""

import numpy as np
import pytest

import tacticopt
from tacticopt import InputError
from tacticopt.data.shapes.resolve import ShapeOptions
from tacticopt.store.entry import Entry
from tests import cases, dynamic_shapes
from tests.spelled import noise, spelled
from tests.tuning.asking import ask

pytestmark = pytest.mark.usefixtures("reference_in_process")


def baked(folder):
    graph = "(float[n,2,4] x) => (float[n,8] y) { y = Reshape(x, shape) }"
    return spelled(folder, graph, shape=[1, 8])


def baked_length(folder):
    return spelled(folder, "(float[1,n] x) => (float[2,5] y) { y = Reshape(x, to) }", to=[2, 5])


def broadcast(folder):
    return spelled(folder, "(float[n,4] x) => (float[8,4] y) { y = Add(x, b) }", b=noise(8, 4))


def positions(folder):
    graph = """(int64[b,n] ids) => (float[b,n,4] y) { s = Shape(ids) n = Gather(s, one)
        r = Range(zero, n, one) p = Gather(table, r) e = Gather(table, ids) y = Add(e, p) }"""
    return spelled(folder, graph, table=noise(20, 4), zero=0, one=1)


def counted_positions(folder):
    """As in RoBERTa, padding takes no position."""
    graph = """(int64[b,n] ids, int64[b,n] mask) => (float[b,n,4] y) {
        r = CumSum(mask, one) p = Gather(table, r) e = Gather(table, ids) y = Add(e, p) }"""
    return spelled(folder, graph, table=noise(20, 4), one=1)


def convolution(folder):
    graph = "(float[1,1,n] x) => (float[1,1,m] y) { y = Conv(x, w) }"
    return spelled(folder, graph, w=noise(1, 1, 7))


def unet(folder, ceil_mode=0):
    graph = f"""(float[b,1,h,w] x) => (float[b,2,h,w] y) {{
        small = MaxPool<kernel_shape=[8,8], strides=[8,8], ceil_mode={ceil_mode}>(x)
        large = Resize(small, , scales) y = Concat<axis=1>(x, large) }}"""
    return spelled(folder, graph, scales=[1.0, 1.0, 8.0, 8.0])


def rounding_up(folder):
    """Also runs just below each multiple of 8, which is of no use to a range."""
    graph = """(float[1,1,n] x) => (float[1,2,m] y) {
        half = MaxPool<kernel_shape=[2], strides=[2], ceil_mode=1>(x)
        small = MaxPool<kernel_shape=[4], strides=[4]>(half)
        large = Resize(small, , scales) y = Concat<axis=1>(half, large) }"""
    return spelled(folder, graph, scales=[1.0, 1.0, 4.0])


def merged_patches(folder):
    graph = """(float[1,1,n] x) => (float[m,2] y)
        { p = MaxPool<kernel_shape=[16], strides=[16]>(x) y = Reshape(p, pairs) }"""
    return spelled(folder, graph, pairs=[-1, 2])


def decoder(folder):
    return cases.write(lambda rng: dynamic_shapes.decoder(rng, total="total"), folder)


@pytest.mark.parametrize(
    ("model", "asked", "runs"),
    [
        (baked, "n=1:1:8", "n=1"),
        (baked, "n=1:4:8", "n=1"),
        (baked_length, "n=4:16:64", "n=10"),
        (broadcast, "n=1:8:8", "n=8"),
        (broadcast, "n=1:8:16", "n=8"),
        (positions, "b=1:2:4 n=1:8:64", "b=1:2:4 n=1:8:20"),
        (positions, "b=1:2:4 n=1:32:64", "b=1:2:4 n=1:20:20"),
        (counted_positions, "b=1:2:4 n=1:8:64", "b=1:2:4 n=1:8:19"),
        (convolution, "n=1:4:64", "n=7:7:64"),
        (unet, "b=1:1:2 h=8:16:60 w=13:16:64", "b=1:1:2 h=8:16:56 w=16:16:64"),
        (unet, "b=1 h=30:50:100 w=16", "b=1 h=32:56:96 w=16"),
        (rounding_up, "n=10:50:100", "n=16:56:96"),
        (decoder, "new=1 past=2:4:8 total=2:5:9", "new=1 past=2:4:8 total=3:5:9"),
    ],
)
def test_the_refusal_gives_a_range_that_runs(model, asked, runs, tmp_path):
    path = model(tmp_path)
    with pytest.raises(InputError, match="does not run at") as raised:
        ask(path, options(asked))
    assert raised.value.cure.endswith(f"This range runs: {options(runs)}")
    ask(path, options(runs))


def options(dims):
    return " ".join(f"--dim {each}" for each in dims.split())


@pytest.mark.parametrize("rows", [1, 8])
def test_real_inputs_change_nothing(rows, tmp_path):
    with pytest.raises(InputError, match=r"This range runs: --dim n=1$"):
        ask(baked(tmp_path), "--dim n=1:1:8", {"x": noise(rows, 2, 4)})


def test_padded_inputs_do_not_vouch_for_a_length_that_no_full_sequence_runs(tmp_path):
    padded = {"ids": np.ones((2, 8), np.int64), "mask": np.eye(2, 8, dtype=np.int64)}
    with pytest.raises(InputError, match=r"--dim n=1:8:19$"):
        ask(counted_positions(tmp_path), options("b=1:2:4 n=1:8:64"), padded)
    ask(counted_positions(tmp_path), options("b=1:2:4 n=1:8:19"), padded)


@pytest.mark.parametrize(
    ("model", "asked", "steps"),
    [
        (unet, "b=1:2:4 h=16:32:128 w=8:8:16", [1, 8, 8]),
        (lambda folder: unet(folder, 1), "b=1 h=16:32:128 w=16", [1, 8, 1]),
        (merged_patches, "n=32:64:320", [32]),
    ],
)
def test_a_range_of_multiples_is_kept_with_its_step(model, asked, steps, tmp_path):
    found, notices = ask(model(tmp_path), options(asked))
    assert [each.step for each in found.values()] == steps
    assert len(notices) == sum(step > 1 for step in steps)
    assert f"in steps of {max(steps)}" in notices[0]


def test_an_engine_names_the_step_when_it_fails_between(tmp_path):
    where = {"backend": "cpu", "store": tmp_path / "store"}
    result = tacticopt.search(rounding_up(tmp_path), dims="n=16:32:64", trials=1, **where)
    assert any("in steps of 8" in notice for notice in result.record.notices)
    with tacticopt.load(result.entry, **where) as engine:
        assert engine({"x": noise(1, 1, 23)})["y"].shape == (1, 2, 12)
        with pytest.raises(InputError, match="resize it to 24"):
            engine({"x": noise(1, 1, 20)})


def test_a_served_shape_between_the_multiples_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"(?s)at x:1x1x20x16.*in steps of 8"):
        ask(unet(tmp_path), options("b=1 h=8:16:64 w=16") + " --serve h=20")


@pytest.mark.parametrize(
    "asked", ["new=1 past=0:4:40 total=1:5:41", "new=1:2:4 past=0:4:40 total=1:6:44"]
)
def test_dimensions_that_are_tied_are_no_fault(asked, tmp_path):
    found, notices = ask(decoder(tmp_path), options(asked))
    assert ({each.step for each in found.values()}, notices) == ({1}, [])


def test_ends_that_the_given_sets_never_combine_are_no_fault(tmp_path):
    def step(new, past):
        mask = np.ones((1, new + past), np.int64)
        return {"x": noise(1, new, 16), "cache": noise(1, past, 16), "mask": mask}

    _, notices = ask(decoder(tmp_path), inputs=[step(8, 0), step(1, 8), step(1, 9)])
    assert all("No valid inputs could be made" in notice for notice in notices)
    assert len(notices) == 2


@pytest.mark.parametrize("sizes", ["1:16:32", "1:4:16"])
def test_an_index_that_resizing_made_invalid_is_mended(sizes, search, layered, tmp_path):
    graph = """(float[1,n,4] x, int64[1] at) => (float[1,1,4] y)
        { h = MatMul(x, w) y = Gather<axis=1>(h, at) }"""
    path, inputs = spelled(tmp_path, graph, w=noise(4, 4)), {"x": noise(1, 16, 4), "at": [12]}
    shapes = ShapeOptions(dims=[f"n={sizes}"])
    entry = Entry.read(search(layered(), trials=1, path=path, inputs=inputs, shapes=shapes).entry)
    assert entry.record.evidence.resized_sets == 2
    timed = entry.timing_inputs()
    assert timed["at"] < timed["x"].shape[1] == int(sizes.split(":")[1])


def test_a_search_and_convert_refuse_alike(search, layered, command, tmp_path):
    path = positions(tmp_path)
    with pytest.raises(InputError, match="--dim n=1:8:20"):
        search(layered(), path=path, shapes=ShapeOptions(dims=["b=1", "n=1:8:64"]))
    words = ("convert", path, "-o", "a.onnx", *options("b=1 n=1:8:64").split())
    assert "--dim n=1:8:20" in command(*words, status=2).stderr
