"""Entries for a GPU, and their export to a Triton repository."""

from dataclasses import replace

import pytest
from google.protobuf import text_format

from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.request import Served
from tacticopt.export.triton import export_triton
from tests.store.targets import TARGET

schema = pytest.importorskip("tritonclient.grpc.model_config_pb2")


@pytest.fixture
def on_gpu(tuned):
    def add(target=TARGET, graph=True, **changes):
        outcome = replace(tuned.record.outcome, settings={"precision": "fp16", "cuda_graph": graph})
        return tuned.add(target=target, outcome=outcome, **changes)

    return add


@pytest.fixture
def export(tmp_path):
    def run(*entries):
        run.notices = []
        export_triton(entries, tmp_path / "repository", "demo", run.notices.append)
        return text_format.Parse((run.folder / "config.pbtxt").read_text(), schema.ModelConfig())

    run.folder = tmp_path / "repository" / "demo"
    return run


@pytest.fixture
def with_profiles(tuned):
    served = tuple(Served({"x": (size, 16)}, 0.5) for size in (1, 4))
    settings = {"precision": "fp16", "cuda_graph": True, "profiles": "exact", "-fuse": "on"}
    return tuned.add(
        target=replace(TARGET, version="11.4.0.1"),
        request=replace(tuned.record.request, served=served),
        outcome=replace(tuned.record.outcome, settings={**settings, "fold_stem": True}),
        trials=(replace(tuned.record.winner, recipe=Recipe(fp32_nodes=("a", "b"))),),
    )
