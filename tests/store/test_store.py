import json
import random
import shutil
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import pytest

import tacticopt
from tacticopt import CorruptEntryError, InputError, MachineError, NoMatchingEntryError
from tacticopt.core.files import sha256_file
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.core.serial import digest
from tacticopt.store import store as slots
from tacticopt.store.entry import Entry, Key
from tacticopt.store.lookup import find_entries, take_inventory
from tacticopt.store.store import Slot, Store
from tests.store.targets import TARGET

MODEL = ModelInfo("My Model.onnx", "a" * 64, "b" * 64, "c" * 64, (), 1, (), (), (), "fp32")


def test_keys_never_change():
    """Users' stores are found by these. A new option must be left out while at its default."""
    request = Request({"x": ShapeRange((1,), (2,), (3,))}, knobs={"precision": ("fp16",)})
    assert Request().canonical() == {}
    assert Key(MODEL, Request(), TARGET).folder_name == "my-model-bbbbbbbb-d3199fe4273b"
    assert Key(MODEL, request, TARGET).folder_name == "my-model-bbbbbbbb-ecf51bd919f3"


@pytest.mark.parametrize(
    "change",
    [
        {"version": "10.16.1.12"},
        {"device": "NVIDIA L40"},
        {"cores": 29},
        {"power_mode": "2"},
        {"os": "Windows"},
    ],
)
def test_each_part_of_the_target_is_in_the_key(change):
    assert Key(MODEL, Request(), replace(TARGET, **change)).id != Key(MODEL, Request(), TARGET).id


@pytest.mark.parametrize("size", [0, 1, 4 << 20, (4 << 20) + 1, 9 << 20])
def test_checksums_are_as_the_manual_defines_them(tmp_path, size):
    data, block = random.Random(size).randbytes(size), 4 << 20
    (tmp_path / "file").write_bytes(data)
    blocks = [sha256(data[start : start + block]).digest() for start in range(0, size, block)]
    in_blocks = f"{sha256(b''.join(blocks)).hexdigest()}-{len(blocks)}"
    expected = in_blocks if size > block else sha256(data).hexdigest()
    assert sha256_file(tmp_path / "file") == expected


def test_a_record_reads_back_equal(tuned):
    assert Entry.read(tuned.entry).record == tuned.record


def test_every_way_to_name_an_entry(tuned, tmp_path):
    store, key = Store(tmp_path / "store"), tuned.entry.parent
    renamed = shutil.copy(tuned.model, tmp_path / "renamed.onnx")
    for reference in ("demo", tuned.entry, key, key.name, tuned.engine, tuned.model, renamed):
        assert [entry.folder for entry in find_entries(store, reference)] == [tuned.entry]


def test_misses_say_why(tuned, tmp_path):
    store = Store(tmp_path / "store")
    with pytest.raises(NoMatchingEntryError, match="Did you mean 'demo'"):
        find_entries(store, "dem")
    changed = tmp_path / tuned.model.name
    changed.write_bytes(tuned.model.read_bytes() + b" ")
    with pytest.raises(NoMatchingEntryError, match=r"(?s)weights differ.*tacticopt search"):
        find_entries(store, changed)


@pytest.mark.parametrize("name", ["model.onnx", "record.json", "../current.json"])
def test_a_flipped_byte_is_named_and_never_run(tuned, tmp_path, name):
    path = tuned.entry / name
    data = bytearray(path.read_bytes())
    position = data.index(
        b"gen-" if "current" in name else b"7" if "json" in name else b"w", 40 * ("onnx" in name)
    )
    data[position] ^= 1
    path.write_bytes(data)
    with pytest.raises(CorruptEntryError, match=Path(name).name):
        tacticopt.load(tuned.model, tmp_path / "store")


def rewrite(path, **changes):
    content = {**json.loads(path.read_text()), **changes}
    del content["checksum"]
    path.write_text(json.dumps({**content, "checksum": digest(content)}))


def test_a_newer_format_is_refused_and_a_newer_field_is_not(tuned):
    rewrite(tuned.entry / "record.json", from_the_future=1)
    assert Entry.read(tuned.entry).record == tuned.record
    rewrite(tuned.entry / "record.json", format=2)
    with pytest.raises(MachineError, match="format 2"):
        Entry.read(tuned.entry)


def test_a_publication_that_dies_leaves_the_old_generation_current(tuned, monkeypatch):
    slot, write = Slot(tuned.entry.parent), slots.write_document

    def die_at_the_pointer(path, value):
        if path.name == "current.json":
            raise KeyboardInterrupt
        write(path, value)

    with monkeypatch.context() as patch:
        patch.setattr(slots, "write_document", die_at_the_pointer)
        with pytest.raises(KeyboardInterrupt):
            slot.publish(slot.draft(tuned.record, [tuned.engine]))
    assert slot.current().folder == tuned.entry
    assert (
        slot.publish(slot.draft(tuned.record, [tuned.engine])).folder
        == slot.current().folder
        != tuned.entry
    )


def test_a_name_points_to_one_key_for_each_target(tuned, tmp_path):
    store = Store(tmp_path / "store")
    tuned.add("demo", target=TARGET)
    assert {e.record.target for e in find_entries(store, "demo")} == {TARGET, tuned.record.target}


def test_one_damaged_entry_does_not_hide_the_others(tuned, tmp_path):
    broken = tuned.entry.parent.with_name("other-00000000-000000000000")
    broken.mkdir()
    (broken / "current.json").write_text("{")
    items = take_inventory(Store(tmp_path / "store"))
    assert {item.status: item.names for item in items} == {"ready": ("demo",), "damaged": ()}


@pytest.mark.parametrize("name", ["", "../up", "a/b", ".hidden", "a b"])
def test_a_name_cannot_leave_the_store(tuned, name):
    with pytest.raises(InputError, match="name"):
        tacticopt.search(tuned.model, name=name)
