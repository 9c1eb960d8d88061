"""What every rewrite in the registry must do, on every example that has its pattern."""

import tracemalloc

import numpy as np
import onnx
import pytest

from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Request
from tacticopt.model import ir_model
from tacticopt.model.node_names import origins_of, read_with_node_names
from tacticopt.rewrites.applying import applied_rewrites, describe_model
from tacticopt.rewrites.canonical.sweep import canonicalize
from tacticopt.rewrites.pipeline import model_for
from tacticopt.rewrites.registry import REWRITES
from tests import cases
from tests.cases import node, value, weight
from tests.networks import residual_network
from tests.rewrites import examples
from tests.rewrites.applying import assert_same, request_for, rewritten

each_rewrite = pytest.mark.parametrize("spec", REWRITES, ids=lambda spec: spec.knob)
CASES = [*examples.ALL, *cases.VALID]


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    """Each example's file, with its request and its description."""
    paths = [cases.write(case, tmp_path_factory.mktemp("example")) for case in CASES]
    return [(p, request_for(p, cases.SHAPES.get(p.stem)), describe_model(p)) for p in paths]


@each_rewrite
def test_a_rewrite_keeps_the_outputs_the_interface_and_the_origins(spec, corpus):
    matching = [each for each in corpus if each[2].rewrites[spec.knob]]
    assert matching, "add a model with this pattern to examples.py"
    for path, request, before in matching:
        result = rewritten(path, spec.knob, request=request)
        onnx.checker.check_model(result, full_check=True)
        assert_same(path, result, request, 1e-5 if spec.exact else 2e-3)
        after = describe_model(result)
        for old, new in ((before.inputs, after.inputs), (before.outputs, after.outputs)):
            assert [(s.name, s.dtype) for s in old] == [(s.name, s.dtype) for s in new]
        nodes = onnx.load(result, load_external_data=False).graph.node
        assert len({each.name for each in nodes}) == len(nodes)
        given = {each.name for each in read_with_node_names(path).graph.node}
        assert {name for each in nodes for name in origins_of(each)} <= given


def test_all_rewrites_together_keep_the_outputs_of_any_model_and_each_has_work(corpus):
    applied = set()
    for path, request, _ in corpus:
        result = rewritten(path, *(spec.knob for spec in REWRITES), request=request)
        assert_same(path, result, request, 2e-3)
        applied.update(applied_rewrites(result))
    assert applied == {spec.knob for spec in REWRITES}


@each_rewrite
def test_matching_reads_no_external_weight(spec, monkeypatch, tmp_path):
    monkeypatch.setattr(ir_model._ExternalTensor, "numpy", lambda _: pytest.fail("It was read."))
    monkeypatch.setattr(ir_model, "is_small", lambda tensor: len(tensor.dims) < 2)
    for case in examples.ALL:
        path = tmp_path / f"{case.__name__}.onnx"
        onnx.save(case(np.random.default_rng(0)), path, save_as_external_data=True)
        model = ir_model.to_ir(read_with_node_names(path), tmp_path)
        if spec.needs_canonical:
            canonicalize(model, has_weights=False)
        assert spec.load().matches(model) == describe_model(path).rewrites[spec.knob]


@pytest.mark.parametrize("layout", ["inline", "external", "linked"])
def test_variants_share_one_copy_of_the_unchanged_weights(layout, tmp_path):
    network, rng = residual_network(), np.random.default_rng(0)
    tables = [weight(rng, f"table{n}", (24, 1 << 14)) for n in range(8)]
    network.graph.initializer.extend(tables)
    network.graph.node.extend(node("MatMul", ["logits", t.name], f"y{t.name}") for t in tables)
    network.graph.output.extend(value(f"y{table.name}", [4, 1 << 14]) for table in tables)
    size, path = sum(len(table.raw_data) for table in tables), tmp_path / "model.onnx"
    onnx.save(network, path, save_as_external_data=layout != "inline", location="weights")
    if layout == "linked":
        (tmp_path / "weights").symlink_to((tmp_path / "weights").rename(tmp_path / "blob"))
    (scratch := tmp_path / "scratch").mkdir()
    source = BuildInput(path, describe_model(path), Request(), (), scratch)

    def written_by(precision, *knobs, kept=()):
        before = {file: file.stat().st_ino for file in scratch.glob("*/*")}
        settings = {"precision": precision, **dict.fromkeys(knobs, True)}
        model_for(source, settings, Recipe(kept), True, {})
        files = (file for file in scratch.glob("*/*") if before.get(file) != file.stat().st_ino)
        return sum(file.stat().st_size for file in files) / size

    tracemalloc.start()
    try:
        assert written_by("tf32", "drop_aliases", "fold_stem") == pytest.approx(1, abs=0.01)
        assert layout == "inline" or tracemalloc.get_traced_memory()[1] < size / 2
    finally:
        tracemalloc.stop()
    assert written_by("tf32", "fold_stem") < 0.01
    assert written_by("fp16", "fold_stem") == pytest.approx(0.5, abs=0.01)
    assert written_by("fp16", "drop_aliases", kept=("stem_node",)) < 0.01


def test_a_node_stays_fp32_under_its_own_name_after_a_rewrite_has_merged_it(model, tmp_path):
    path = model("attention")
    source = BuildInput(path, describe_model(path), Request(), (), tmp_path)

    def fused_weight(*kept):
        settings = {"precision": "fp16", "merge_projections": True}
        graph = onnx.load(model_for(source, settings, Recipe(kept), True, {})).graph
        assert "v.product_node" not in [each.name for each in graph.node]
        (fused,) = (tensor for tensor in graph.initializer if tensor.dims == [16, 48])
        return fused.data_type

    assert (fused_weight(), fused_weight("v.product_node")) == (cases.FLOAT16, cases.FLOAT)
