import os
import shutil
from pathlib import Path

import onnx
import pytest

import tacticopt
from tacticopt.cli.main import cli
from tacticopt.core.records.progress import Progress
from tacticopt.frontends import protos
from tacticopt.store.models import Models
from tacticopt.store.pruning import Policy, prune
from tacticopt.store.store import Store

AS_TUNED = {"backend": "cpu", "trials": 1, "dims": "batch=1:4:8"}


def keep(proto, store):
    return protos.keep(proto, {}, store, Progress()).path


@pytest.mark.parametrize("thing", [None, 3, b"\x08\x07", {"w": 1}, [], dict, onnx.GraphProto()])
@pytest.mark.parametrize("function", ["search", "load"])
def test_anything_else_is_refused(function, thing, tmp_path):
    with pytest.raises(tacticopt.InputError, match=r"(?s)is not a model.*torch.nn.Module"):
        getattr(tacticopt, function)(thing, store=tmp_path / "store")
    assert not (tmp_path / "store").exists()


def test_a_proto_shares_the_entry_of_its_file(tuned):
    proto = onnx.load(tuned.model)
    with tacticopt.load(proto, tuned.store.root, backend="cpu") as engine:
        assert engine.path == tuned.engine
    assert not Models(tuned.store).root.exists()
    result = tacticopt.search(proto, store=tuned.store.root, **AS_TUNED)
    assert (result.status, result.entry) == ("cached", tuned.entry)
    proto.graph.initializer[0].raw_data = proto.graph.initializer[0].raw_data[::-1]
    with pytest.raises(tacticopt.NoMatchingEntryError, match="this ModelProto"):
        tacticopt.load(proto, tuned.store.root, backend="cpu")


def test_a_proto_without_its_graph_or_weights_is_refused(tuned, tmp_path):
    with pytest.raises(tacticopt.InputError, match="not a whole model"):
        keep(onnx.ModelProto(), tuned.store)
    path = tmp_path / "apart.onnx"
    onnx.save(onnx.load(tuned.model), path, save_as_external_data=True, size_threshold=0)
    with pytest.raises(tacticopt.InputError, match="in an external file"):
        keep(onnx.load(path, load_external_data=False), tuned.store)


def test_a_proto_too_large_for_one_file_is_saved_in_two_and_left_whole(tuned, monkeypatch):
    proto = onnx.load(tuned.model)
    proto.graph.initializer.add(name="large", data_type=2, dims=[9000], raw_data=bytes(9000))
    before = proto.SerializeToString()
    monkeypatch.setattr(protos, "_LARGEST_FILE", 8000)
    path = keep(proto, tuned.store)
    assert path.stat().st_size < 9000
    assert onnx.load(path).graph.initializer[-1].raw_data == bytes(9000)
    assert proto.SerializeToString() == before
    proto.graph.initializer[-1].raw_data = b"1" * 9000
    assert keep(proto, tuned.store) != path


def test_a_damaged_copy_is_written_again(tuned):
    proto = onnx.load(tuned.model)
    keep(proto, tuned.store).write_bytes(b"lost")
    assert onnx.load(keep(proto, tuned.store)) == proto


def test_the_model_moves_with_its_store(tuned, tmp_path):
    kept = keep(onnx.load(tuned.model), tuned.store)
    tuned.add("kept", model_path=str(kept))
    moved, graph = shutil.move(tuned.store.root, tmp_path / "moved"), tmp_path / "winner.onnx"
    words = ["export", "kept", "--store", str(moved), "--format", "onnx", "--output", str(graph)]
    cli.main(words, standalone_mode=False)
    assert onnx.load(graph).graph.output


def test_prune_removes_a_model_with_its_last_key(tuned):
    before = prune(tuned.store, Policy(dry_run=True)).size_bytes
    kept = keep(onnx.load(tuned.model), tuned.store)
    os.utime(kept.parent, (0, 0))
    spared = prune(tuned.store, Policy(max_bytes=0))
    assert kept.exists()
    assert spared.size_bytes >= before + kept.stat().st_size
    planned = prune(tuned.store, Policy(max_bytes=0, includes_named=True, dry_run=True))
    assert kept.exists()
    assert planned == prune(tuned.store, Policy(max_bytes=0, includes_named=True))
    assert (planned.size_bytes, kept.parent.exists()) == (0, False)


def test_prune_gives_a_new_model_time_to_get_its_key(tuned, tmp_path):
    store = Store(tmp_path / "empty")
    kept = keep(onnx.load(tuned.model), store)
    (own := Path(Models(store).root, "my-own")).mkdir()
    assert not prune(store, Policy(max_bytes=0)).removed
    for folder in (kept.parent, own):
        os.utime(folder, (0, 0))
    assert [each.path for each in prune(store, Policy(max_bytes=0)).removed] == [kept.parent]
