"""Each exporter's spelling, on the processor and through the real TensorRT-RTX."""

import shutil
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import helper

import tacticopt
from tacticopt.backends.preparation import prepare_and_build, prepare_and_inspect
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.model.reading import read_model
from tacticopt.rewrites.precision.convert import convert_model
from tacticopt.store.entry import Entry
from tests import cases, spellings
from tests.backends.sources import source_of
from tests.cases import INT64, constant, node, value


@pytest.mark.usefixtures("quick_searches")
@pytest.mark.parametrize("case", spellings.ALL)
def test_it_is_searched_and_loads_without_its_files(case, tmp_path):
    (folder := tmp_path / "cache" / "models").mkdir(parents=True)
    path, options = spellings.write(case, folder), spellings.OPTIONS.get(case.__name__, {})
    result = tacticopt.search(path, store=tmp_path / "store", backend="cpu", trials=1, **options)
    shutil.rmtree(folder.parent)
    assert result.record.evidence.reference.startswith("ONNX Runtime")
    with tacticopt.load(result.entry) as engine:
        for inputs, expected in zip(*Entry.read(result.entry).checked_sets(), strict=True):
            # Made-up inputs that give NaN or nothing but zeros would check nothing.
            assert np.isfinite(expected["y"]).all()
            assert expected["y"].any()
            np.testing.assert_allclose(engine(inputs)["y"], expected["y"], rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "case", [c for c in spellings.ALL if c.__name__ not in spellings.NOT_ON_TENSORRT]
)
def test_rtx_builds_it_and_fp16_is_another_engine(case, rtx, tmp_path):
    builder, plans = TensorRTBuilder(rtx, None), set()
    source = spellings.source_of(case, builder, tmp_path)
    prepare_and_inspect(builder, source)
    for precision in ("tf32", "fp16"):
        prepare_and_build(builder, source, {"precision": precision}, tmp_path)
        plans.add((tmp_path / "model.engine").read_bytes())
    assert len(plans) == 2


@pytest.mark.slow
def test_a_model_of_the_onnx_package_gives_its_published_output(rtx, tmp_path):
    """SqueezeNet at IR 3 and opset 9, whose weights are computed by ConstantOfShape."""
    path = Path(onnx.__file__).parent / "backend/test/data/light/light_squeezenet.onnx"
    result = tacticopt.search(path, store=tmp_path, backend="cpu", trials=1, budget=1)
    published = onnx.load_tensor(path.with_name("light_squeezenet_output_0.pb"))
    with tacticopt.load(result.entry) as engine:
        (output,) = engine(Entry.read(result.entry).timing_inputs()).values()
    np.testing.assert_allclose(output, onnx.numpy_helper.to_array(published), rtol=1e-3)
    builder = TensorRTBuilder(rtx, None)
    assert prepare_and_inspect(builder, source_of(path, builder, tmp_path)) == []


@pytest.mark.parametrize("name", ["table_in_halves", "tied_table", "offset_ids", "local_functions"])
def test_ids_span_the_whole_of_their_table(name, tmp_path):
    info = read_model(spellings.write(getattr(spellings, name), tmp_path))
    assert (info.inputs[0].table_rows, info.precision) == (40, "fp32")


@pytest.mark.parametrize(
    ("nodes", "count"),
    [
        ([node("Mul", ["ids", "three"], "index")], 14),
        ([node("Add", ["ids", "three"], "a"), node("Mul", ["three", "a"], "index")], 11),
        # Negative ids wrapped around, as tf2onnx writes it.
        ([node("Add", ["ids", "forty"], "a"), node("Mod", ["a", "forty"], "index")], 40),
        # An offset that only a run can tell.
        ([node("Size", ["ids"], "a"), node("Add", ["ids", "a"], "index")], 1),
    ],
)
def test_ids_stay_inside_their_table_after_arithmetic(nodes, count, tmp_path):
    stored = [constant("three", 3, np.int64), constant("forty", 40, np.int64)]
    proto = cases.model(
        [*nodes, node("Gather", ["table", "index"], "y")],
        [value("ids", [2, 4], INT64)],
        [value("y", [2, 4])],
        [*stored, constant("table", np.arange(40))],
    )
    onnx.save(proto, tmp_path / "m.onnx")
    assert read_model(tmp_path / "m.onnx").inputs[0].table_rows == count


def test_nodes_are_sorted_by_what_their_branches_read_too(tmp_path):
    proto = cases.if_branches(np.random.default_rng(0))
    onnx.save(proto, tmp_path / "sorted.onnx")
    proto.graph.node.reverse()
    onnx.save(proto, tmp_path / "reversed.onnx")
    convert_model(tmp_path / "reversed.onnx", tmp_path / "half.onnx", "fp16")
    onnx.checker.check_model(tmp_path / "half.onnx", full_check=True)
    assert (
        len({read_model(tmp_path / f"{n}.onnx").graph_sha256 for n in ("sorted", "reversed")}) == 1
    )


def test_weights_that_share_a_file_and_state_no_length_are_read_apart(tmp_path):
    proto = cases.fp16_overflow(np.random.default_rng(0))
    onnx.save(proto, tmp_path / "inline.onnx")
    (tmp_path / "all.data").write_bytes(cases.detach_weights(proto, "all.data"))
    for tensor in proto.graph.initializer:
        assert tensor.external_data.pop().key == "length"
    (tmp_path / "apart.onnx").write_bytes(proto.SerializeToString())
    converted = []
    for name in ("inline", "apart"):
        convert_model(tmp_path / f"{name}.onnx", tmp_path / "half.onnx", "fp16")
        converted.append(onnx.load(tmp_path / "half.onnx").graph)
    assert converted[0] == converted[1]


def nested(depth):
    def level(remaining):
        name = f"y{remaining}"
        leaf = helper.make_graph(
            [node("Relu", ["x"], f"e{name}")], "e", [], [value(f"e{name}", [4])]
        )
        if not remaining:
            return helper.make_graph([node("Neg", ["x"], name)], "t", [], [value(name, [4])])
        branch = node("If", ["flag"], name, else_branch=leaf)
        graph = helper.make_graph([branch], "t", [], [value(name, [4])])
        # In place, since copying a message has the same limit as parsing one.
        graph.node[0].attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH)
        return graph

    proto = cases.model([], [], [])
    graph = proto.graph
    for remaining in range(depth, -1, -1):
        graph.CopyFrom(level(remaining))
        graph = graph.node[0].attribute[-1].g if remaining else None
    proto.graph.input.extend([value("x", [4]), value("flag", [], cases.BOOL)])
    return proto.SerializeToString()


def test_branches_nest_thirty_deep_and_no_further(tmp_path):
    (path := tmp_path / "m.onnx").write_bytes(nested(30))
    assert tacticopt.search(path, store=tmp_path, backend="cpu", trials=1).record.accuracy.passed
    for depth in (31, 200):
        path.write_bytes(nested(depth))
        with pytest.raises(tacticopt.InputError, match="more than 30 deep"):
            read_model(path)
