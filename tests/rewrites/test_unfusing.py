"""Barriers and traces, on ONNX Runtime and in real builds of TensorRT-RTX."""

import re

import numpy as np
import onnx
import pytest

from tacticopt.backends.preparation import prepare_and_build, prepare_graph
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.model.trace_points import TracePoints
from tacticopt.reference.outputs import compute_reference
from tacticopt.rewrites.unfusing import add_barriers
from tests.backends.sources import source_of
from tests.cases import model, node, value, weight
from tests.networks import attention_block, save

BARRIER = Recipe(barriers=("middle_node",))


def chained(batch=4, opset=17):
    """A projection whose only reader is another convolution."""
    rng = np.random.default_rng(0)
    nodes = [node("Conv", ["x", "w0"], "sum"), node("Add", ["sum", "x"], "skipped")]
    nodes += [node("Conv", ["skipped", "w1"], "middle"), node("Conv", ["middle", "w2"], "y")]
    weights = [weight(rng, f"w{at}", (256, 256, 1, 1)) for at in range(3)]
    built = model(nodes, *([value(name, [batch, 256, 7, 7])] for name in "xy"), weights)
    built.opset_import[0].version = opset
    return built


@pytest.fixture
def convolutions(rtx, tmp_path):
    """How many of them an FP16 engine runs."""

    def count(path, recipe, dims=()):
        builder, lines = TensorRTBuilder(rtx, None), []
        source = source_of(path, builder, tmp_path, dims)
        with rtx.listening(lines.append):
            prepare_and_build(builder, source, {"precision": "fp16"}, tmp_path, recipe=recipe)
        layers = "\n".join(lines).rpartition("\nLayers:")[2]
        return len(re.findall("LayerType: (?!kgen|shape_call)", layers))

    return count


@pytest.mark.parametrize(("batch", "opset"), [(4, 17), (1, 17), ("batch", 17), (4, 9)])
def test_a_barrier_keeps_rtx_from_merging_two_layers(convolutions, tmp_path, batch, opset):
    path, dims = save(chained(batch, opset), tmp_path), ["batch=1:2:4"] * (batch == "batch")
    assert [convolutions(path, recipe, dims) for recipe in (NO_RECIPE, BARRIER)] == [2, 3]


@pytest.mark.parametrize(("batch", "opset"), [(1, 17), ("batch", 10), (1, 9)])
def test_a_barrier_changes_no_value_and_no_output(tmp_path, batch, opset):
    path, unfused = save(chained(batch, opset), tmp_path), tmp_path / "unfused.onnx"
    add_barriers(path, unfused, BARRIER.barriers)
    assert onnx.load(unfused).graph.node[-1].input[0] != "middle"
    sets = [{"x": np.random.default_rng(0).random((1, 256, 7, 7), np.float32)}]
    before, after = (compute_reference(each, sets, False) for each in (path, unfused))
    np.testing.assert_equal(after, before)


def test_two_linear_layers_in_a_row_are_the_first_suspect(tmp_path):
    points = TracePoints(save(chained(), tmp_path))
    assert list(points.fusions(points.tensors).items()) == [
        ("two linear layers in a row", ("middle_node",)),
        ("a Conv with the Add behind it", ("sum_node",)),
    ]


def test_rtx_builds_a_trace_that_leaves_attention_whole(rtx, tmp_path):
    path, builder = save(attention_block(), tmp_path), TensorRTBuilder(rtx, None)
    source, points = source_of(path, builder, tmp_path), TracePoints(path)
    recipe, settings = Recipe(traced=tuple(points.tensors)), {"precision": "fp16"}
    assert prepare_and_build(builder, source, settings, tmp_path, recipe=recipe).seconds
    graph = onnx.load(prepare_graph(builder, source, settings, recipe)).graph
    assert [each.name for each in graph.output] == [*points.outputs, *points.tensors]
    blocks = points.blocks({*points.tensors, *points.outputs}).values()
    assert sum("the attention" in block.name for block in blocks) == 1
