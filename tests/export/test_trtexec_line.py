"""The trtexec line builds the winner, or says what does."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.trtexec import command_for_graph, graph_export_command, trtexec_for
from tacticopt.core.records.recipe import Recipe, Tactic
from tacticopt.export.graph import export_graph
from tests.backends.sources import source_of
from tests.cases import value
from tests.conftest import remade
from tests.networks import save
from tests.rewrites.examples import Graph
from tests.store.targets import TARGET


@pytest.fixture
def won(tuned):
    def record(version="10.16.1", settings=(), model=(), **trial):
        own = tuned.record
        return remade(
            own,
            target=replace(TARGET, version=version),
            model=replace(own.model, **dict(model)),
            outcome=replace(own.outcome, settings={"precision": "fp16", **dict(settings)}),
            trials=(replace(own.winner, **{"graph_sha256": own.model.file_sha256, **trial}),),
        )

    return record


def for_graph(record):
    return command_for_graph(record, Path("winner.onnx"), (), ())


def test_the_model_as_given_is_built_with_its_buckets_profiles(won):
    record = won(recipe=Recipe(profiles=({"x": (2, 16)},)))
    found = trtexec_for(record)
    assert found.builds_winner
    assert "--profile=1 --minShapes=x:2x16 --optShapes=x:2x16 --maxShapes=x:2x16" in found.command
    assert graph_export_command(record, "demo") is None


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"settings": {"fold_stem": True}}, "fold_stem"),
        ({"settings": {"strongly_typed": True}}, "its casts to fp16"),
        ({"version": "11.1.0"}, "its casts to fp16"),
        ({"settings": {"precision": "int8+fp16"}}, "its Q/DQ pairs"),
        ({"recipe": Recipe(forms={"a": "product"})}, "1 layer in another form"),
        ({"recipe": Recipe(barriers=("a",))}, "1 node not fused"),
        ({"recipe": Recipe(fp32_nodes=("a",))}, "1 node in FP32"),
        ({"graph_sha256": "another"}, "decomposed, folded or guarded"),
        ({"version": "8.6.1", "model": {"has_shorthands": True}}, "would misread"),
        ({"version": "8.6.1", "model": {"refused_spellings": ("local functions",)}}, "functions"),
        ({"model": {"refused_spellings": ("opset",)}}, "its opset"),
    ],
    ids=str,
)
def test_a_changed_graph_is_built_only_from_its_export(won, given, words):
    record = won(**given)
    found = trtexec_for(record, "demo")
    assert not found.builds_winner
    assert found.notes[0].startswith("This line does not build the winner")
    assert words in found.notes[0]
    assert found.notes[1].startswith("Only the exported graph does")
    assert graph_export_command(record, "demo") in found.notes[1]
    assert for_graph(record).builds_winner


@pytest.mark.parametrize(
    ("given", "words"),
    [
        ({"settings": {"packing": True}}, "its packed engine"),
        ({"recipe": Recipe(tactics={"a": Tactic("0x1", "")})}, "1 tactic pinned. Its timing cache"),
        ({"version": "8.6.1", "recipe": Recipe(profiles=({"x": (2, 16)},))}, "profiles for x:2x16"),
    ],
    ids=str,
)
def test_what_no_line_builds_is_said_by_both(won, given, words):
    for found in (trtexec_for(won(**given)), for_graph(won(**given))):
        assert not found.builds_winner
        assert found.notes[0].startswith("No line builds all of the winner")
        assert words in " ".join(found.notes)


def test_an_entry_without_a_hash_promises_nothing(won):
    found = trtexec_for(won(graph_sha256=None))
    assert (found.builds_winner, "no hash" in found.notes[0]) == (False, True)


def test_direct_io_comes_with_the_formats_that_it_holds_for(won):
    record = won(settings={"direct_io": True})
    wanted = {"--directIO", "--inputIOFormats=fp32:chw", "--outputIOFormats=fp32:chw"}
    for found in (trtexec_for(record), for_graph(record)):
        assert wanted < set(found.command.split())


def test_four_bits_are_no_flag(won):
    found = trtexec_for(won(settings={"precision": "int4"}, model={"quantized": "int4"}))
    assert found.builds_winner
    assert ("--stronglyTyped" in found.command, "--int4" in found.command) == (True, False)


def test_a_graph_that_was_parsed_only_when_folded_is_exported_so(rtx, tuned, tmp_path):
    g, builder = Graph(np.random.default_rng(0)), TensorRTBuilder(rtx, None)
    scaled = g("Mul", "x", g("Det", g.random(4, 2, 2)))
    path = save(g.model([value("x", [3, 4])], (scaled, 2)), tmp_path)
    source, settings = source_of(path, builder, tmp_path), {"precision": "tf32"}
    built = prepare_and_build(builder, source, settings, tmp_path)
    entry = tuned.add(
        target=replace(TARGET, backend="tensorrt-rtx", version=rtx.version),
        model=source.model,
        request=source.request,
        outcome=replace(tuned.record.outcome, settings=settings),
        trials=(replace(tuned.record.winner, graph_sha256=built.folded_sha256),),
    )
    assert graph_export_command(entry.record, "demo")
    exported = export_graph(entry, path, tmp_path / "winner.onnx", force=False)
    assert "Det" not in {node.op_type for node in onnx.load(exported.files[0]).graph.node}
    assert "differs" not in " ".join(exported.build.notes)
