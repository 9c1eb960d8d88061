"""Stacks that stay on disk, and folders of which only a part is read."""

import tracemalloc

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data import disk_arrays
from tacticopt.data.readers import formats
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading

SPECS = [TensorSpec("x", "float32", (4, 4096))]
STACK = np.random.default_rng(0).random((254, 4096), np.float32)
WRITERS = {
    "a.npy": lambda path: np.save(path, STACK),
    "doubles.npy": lambda path: np.save(path, STACK.astype(">f8")),
    "a.npz": lambda path: np.savez(path, x=STACK),
    "packed.npz": lambda path: np.savez_compressed(path, x=STACK),
}


@pytest.fixture
def small_blocks(monkeypatch):
    for module in (disk_arrays, formats):
        monkeypatch.setattr(module, "BLOCK_BYTES", 128 << 10)


def fingerprint(source, labels):
    inputs = open_dataset(source, SPECS, Reading(labels=labels))
    assert [arrays["x"].shape for arrays in inputs.examples()] == [STACK.shape]
    return inputs.fitted({}).fingerprint()


@pytest.mark.parametrize("labels", [None, [0, 1] * 127], ids=["plain", "labelled"])
@pytest.mark.parametrize("name", WRITERS)
def test_a_stack_is_read_in_parts_and_keeps_its_key(tmp_path, request, name, labels):
    WRITERS[name](tmp_path / name)
    as_a_whole = fingerprint(tmp_path / name, labels)
    request.getfixturevalue("small_blocks")
    tracemalloc.start()
    try:
        assert fingerprint(tmp_path / name, labels) == as_a_whole
        assert tracemalloc.get_traced_memory()[1] < STACK.nbytes / 3
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", ["a.npy", "a.npz"])
def test_a_damaged_stack_is_refused(tmp_path, small_blocks, name):
    WRITERS[name](path := tmp_path / name)
    data = path.read_bytes()
    path.write_bytes(data[:-9] if name == "a.npy" else data[:9999] + b"flip" + data[10003:])
    with pytest.raises(InputError, match="not a whole"):
        fingerprint(path, None)


def test_what_a_folder_holds_besides_its_sets_is_named(tmp_path):
    (tmp_path / "sub").mkdir()
    np.savez(tmp_path / "a.npz", x=STACK[:4])
    (labels := tmp_path / "labels.txt").write_text("0\n1\n0\n1\n")
    assert open_dataset(tmp_path, SPECS, Reading(labels=labels)).notices == []
    np.savez(tmp_path / "sub" / "c.npz", x=STACK[4:8])
    (tmp_path / "b.json").write_text("[]")
    for reading, named in ((Reading(), ", labels.txt."), (Reading(labels=labels), ". Only")):
        (notice,) = open_dataset(tmp_path, SPECS, reading).notices
        assert f"b.json, sub/c.npz{named}" in notice


def test_a_subfolder_without_sets_does_not_stop_the_others(tmp_path):
    for name in ("empty", "notes", "sets"):
        (tmp_path / name).mkdir()
    (tmp_path / "notes" / "readme.txt").write_text("From the night shift")
    np.savez(tmp_path / "sets" / "a.npz", x=STACK[:4])
    dataset = open_dataset(tmp_path, SPECS, Reading())
    assert len(dataset.fitted({})) == 1
    assert "notes/readme.txt" in dataset.notices[0]
