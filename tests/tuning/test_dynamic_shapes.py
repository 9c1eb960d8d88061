"""Advice on shapes runs when it is followed, and an empty cache goes through a whole search."""

import shlex

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.cli.commands.search import search
from tacticopt.data.resizing import set_at
from tacticopt.model.reading import read_model
from tacticopt.request import shape_advice
from tacticopt.request.resolve import Options, resolve_or_advise
from tests import cases, dynamic_shapes
from tests.backends.sources import source_of

FROM_THE_GRAPH = [
    dynamic_shapes.decoder,
    dynamic_shapes.optimum_decoder,
    dynamic_shapes.nameless_decoder,
    dynamic_shapes.channels_last,
    dynamic_shapes.signal,
    dynamic_shapes.volume,
    dynamic_shapes.skip_connection,
]


def follow_advice(path, *words):
    """Add the advised options to `words`, and run the model at the shapes that they give."""
    model = read_model(path)

    def resolved(*more):
        typed = search.make_context("search", [str(path), *words, *more]).params
        options = Options.from_keywords({k: v for k, v in typed.items() if v is not None})
        return resolve_or_advise(options, model, CpuBuilder(1), path)

    with pytest.raises(tacticopt.InputError) as raised:
        resolved()
    shapes = resolved(*shlex.split(raised.value.cure.partition(": ")[2])).request.shapes
    inputs = set_at({name: each.opt for name, each in shapes.items()}, model.inputs, None)
    assert onnxruntime.InferenceSession(path).run(None, inputs)[0].size
    return raised.value, shapes


@pytest.mark.parametrize("case", FROM_THE_GRAPH)
def test_advice_from_the_graph_alone_runs(case, tmp_path, monkeypatch):
    monkeypatch.setattr(shape_advice, "_LARGEST_CHECKED_MODEL", 0)
    error, _ = follow_advice(cases.write(case, tmp_path))
    assert "not checked" in error.cause


@pytest.mark.parametrize(
    "case",
    [dynamic_shapes.flattened, dynamic_shapes.short_position_table, cases.shape_tensor_input],
)
def test_sizes_that_no_layer_states_are_found_by_running(case, tmp_path):
    error, _ = follow_advice(cases.write(case, tmp_path))
    assert "guess" not in error.cause


def test_advice_keeps_the_options_that_were_given(tmp_path, monkeypatch):
    monkeypatch.setattr(shape_advice, "_LARGEST_CHECKED_MODEL", 0)
    path = cases.write(dynamic_shapes.nameless_decoder, tmp_path)
    _, shapes = follow_advice(path, "--shapes", "x:1x3x16,cache:1x5x16")
    assert shapes["mask"].opt == (1, 8)


def test_advice_follows_a_given_range_and_corrects_a_wrong_name(tmp_path):
    path = cases.write(dynamic_shapes.optimum_decoder, tmp_path)
    _, shapes = follow_advice(path, "--dim", "sequence_length=1:4:8")
    assert str(shapes["mask"]) == "1x65 to 1x72"


def test_an_empty_cache_is_searched_and_loaded(tmp_path):
    path = cases.write(dynamic_shapes.decoder, tmp_path)
    specs = read_model(path).inputs
    steps = [{"x": (1, 1, 16), "cache": (1, n, 16), "mask": (1, n + 1)} for n in (0, 4)]
    sets = [set_at(point, specs, None) for point in steps]
    for index, arrays in enumerate(sets):
        np.savez(tmp_path / f"{index}.npz", **arrays)
    options = {"backend": "cpu", "store": tmp_path / "store"}
    serve = ["past=0@1", "past=6@3"]
    result = tacticopt.search(path, trials=1, inputs=tmp_path, serve=serve, **options)
    assert str(result.record.request.shapes["mask"]) == "1x1 to 1x7"
    with tacticopt.load(path, **options) as engine:
        outputs = engine(sets[0])
    np.testing.assert_allclose(outputs["y"], outputs["present"], rtol=1e-5)


def test_tensorrt_builds_a_range_that_starts_at_zero(rtx, tmp_path):
    builder, path = TensorRTBuilder(rtx, None), cases.write(dynamic_shapes.decoder, tmp_path)
    source = source_of(path, builder, tmp_path, dims=["past=0:4:8", "new=1"])
    prepare_and_build(builder, source, {"precision": "fp16"}, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size
