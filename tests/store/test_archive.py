import json
import zipfile
from dataclasses import replace

import numpy as np
import pytest

import tacticopt
from tacticopt import InputError
from tacticopt.core.serial import digest
from tacticopt.store.archive import import_archive, write_archive
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tests.store.targets import TARGET


@pytest.fixture
def other(tmp_path):
    return Store(tmp_path / "far" / "away")


@pytest.fixture
def archive(tuned, tmp_path):
    tuned.add("demo", target=TARGET)
    names = Names(tuned.store)
    write_archive(names.entries("demo"), names.by_generation(), tmp_path / "engines.zip")
    return tmp_path / "engines.zip"


def repacked(path, change):
    with zipfile.ZipFile(path) as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    change(files)
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def resigned(data, change):
    content = json.loads(data)
    del content["checksum"]
    change(content)
    return json.dumps({**content, "checksum": digest(content)})


def test_entries_for_several_machines_arrive_with_their_names(archive, tuned, other):
    assert [each.status for each in import_archive(archive, other)] == ["added", "added"]
    records = [[e.record for e in Names(s).entries("demo")] for s in (tuned.store, other)]
    assert records[0] == records[1]
    assert tacticopt.load("demo", other.root, backend="cpu")({"x": np.ones((2, 16))})["y"].shape
    assert [each.status for each in import_archive(archive, other)] == ["unchanged"] * 2
    assert not any(slot.is_unfinished for slot in other.slots())


def test_what_an_import_replaces_stays_for_rollback(archive, tuned):
    faster = replace(tuned.record.outcome, settings={"threads": 7})
    local = tuned.add("demo", outcome=faster)
    statuses = {each.target.backend: each.status for each in import_archive(archive, tuned.store)}
    assert statuses == {"cpu": "replaced", "tensorrt": "unchanged"}
    names = Names(tuned.store)
    current = next(e for e in names.entries("demo") if e.record.target.backend == "cpu")
    assert (current.record, names.roll_back("demo", current.record.target)) == (tuned.record, local)


def test_an_import_mends_a_damaged_entry(archive, tuned):
    tuned.engine.write_bytes(b"junk")
    import_archive(archive, tuned.store)
    assert tacticopt.load("demo", tuned.store.root, backend="cpu").record == tuned.record


def _in_last(suffix, change):
    def apply(files):
        name = [name for name in files if name.endswith(suffix)][-1]
        files[name] = change(files[name])

    return apply


def _in_record(change):
    return _in_last("record.json", lambda data: resigned(data, change))


SPOILERS = {
    "a flipped byte": _in_last("model.onnx", lambda data: data[:-1] + b"?"),
    "a cut record": _in_last("record.json", lambda data: data[:100]),
    "no index": lambda files: files.pop("archive.json"),
    "a file outside": _in_record(lambda r: r["files"].update({"../../../escaped": "0"})),
    "an engine outside": _in_record(lambda r: r.update(engine_file="../other.engine")),
    "a key outside": _in_record(lambda r: r["model"].update(file_sha256="/../../x")),
    "a name outside": _in_last(
        "archive.json", lambda d: resigned(d, lambda i: i["entries"][1].update(names=["../../x"]))
    ),
}


@pytest.mark.parametrize("spoiler", SPOILERS)
def test_a_bad_archive_changes_nothing_anywhere(archive, other, spoiler):
    repacked(archive, SPOILERS[spoiler])
    with pytest.raises(InputError):
        import_archive(archive, other)
    assert [path for path in other.root.parent.rglob("*") if path != other.root] in (
        [],
        [other.root / ".locks"],
    )


def test_members_that_no_record_names_are_not_unpacked(archive, other):
    repacked(archive, lambda files: files.update({"../escaped": b"", "names/x/y.json": b""}))
    import_archive(archive, other)
    assert (list(other.root.parent.iterdir()), Names(other).all()) == ([other.root], ["demo"])


def test_a_cut_archive_is_named(archive, other):
    archive.write_bytes(archive.read_bytes()[:-40])
    with pytest.raises(InputError, match="Copy it again"):
        import_archive(archive, other)
