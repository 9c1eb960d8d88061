"""Inputs as other tools save them, and shapes as people type them."""

import base64
import io
import json
import pickle
import random
import zipfile
from pathlib import Path

import numpy as np
import pytest
from onnx import numpy_helper

from tacticopt import InputError
from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.nightly.manifest import read_manifest
from tacticopt.store.entry import Entry
from tests.data.reading import read_inputs

IMAGE, IDS = "serving/image:0", "ids"
SPECS = [TensorSpec(IMAGE, "float32", ("batch", 3)), TensorSpec(IDS, "int64", (2,))]
SET = {IMAGE: np.arange(6, dtype="f").reshape(2, 3), IDS: np.array([7, -1])}


def npy(array, save=np.save):
    save(data := io.BytesIO(), array)
    return data.getvalue()


def polygraphy(arrays, encode=lambda array: base64.b64encode(npy(array)).decode()):
    return {n: {"array": encode(a), "polygraphy_class": "ndarray"} for n, a in arrays.items()}


def raw(folder, ids=SET[IDS]):
    SET[IMAGE].tofile(folder / "a b.bin")
    ids.tofile(folder / "é,1.dat")


def one_npy_each(folder):
    np.save(folder / "serving_image_0.npy", np.asfortranarray(SET[IMAGE], ">f8"))
    np.save(folder / "ids.npy", SET[IDS].astype("i4"))


def onnx_test_data(folder):
    for position, array in enumerate(SET.values()):
        data = numpy_helper.from_array(array).SerializeToString()
        (folder / f"input_{position}.pb").write_bytes(data)
    (folder / "output_0.pb").write_bytes(data)


def in_a_subfolder(save):
    return lambda folder: (folder / "0").mkdir() or save(folder / "0")


def as_json(content, encoding="utf-8"):
    return lambda folder: (folder / "in.json").write_text(json.dumps(content), encoding)


def beside_labels(folder):
    np.savez(folder / "SET.npz", **SET)
    (folder / "labels.json").write_text('["cat"]')
    (folder / "._SET.npz").write_bytes(b"\0\5\26\7")


WAYS = {
    "polygraphy": (as_json([polygraphy(SET)]), "in.json"),
    "polygraphy in a folder": (as_json([polygraphy(SET)]), "."),
    "polygraphy through powershell": (as_json([polygraphy(SET)], "utf-16"), "in.json"),
    "old polygraphy": (
        as_json([polygraphy(SET, lambda a: npy(a, np.savez).decode("latin-1"))], "utf-8-sig"),
        "in.json",
    ),
    "plain json": (as_json({name: array.tolist() for name, array in SET.items()}), "in.json"),
    "raw": (raw, f"{IMAGE}:a b.bin,ids:'é,1.dat'"),
    "raw, quoted": (raw, f"ids:\"é,1.dat\", '{IMAGE}':a b.bin"),
    "raw for tensorrt 8": (
        lambda f: raw(f, SET[IDS].astype("i4")),
        f"{IMAGE}:a b.bin,ids:'é,1.dat'",
    ),
    "named npy": (one_npy_each, f"{IMAGE}:serving_image_0.npy,ids:./ids.npy"),
    "a file for each": (one_npy_each, "."),
    "a folder for each set": (in_a_subfolder(one_npy_each), "."),
    "onnx test data": (in_a_subfolder(onnx_test_data), "."),
    "beside other files": (beside_labels, "."),
}


@pytest.fixture(autouse=True)
def _in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_same_arrays(tmp_path, way):
    save, option = WAYS[way]
    save(tmp_path)
    (arrays,) = read_inputs(option, SPECS)
    assert list(arrays) == list(SET)
    for name, array in SET.items():
        np.testing.assert_array_equal(arrays[name], array, strict=True)


def test_polygraphys_iterations_are_sets(tmp_path):
    as_json([polygraphy(SET), polygraphy({**SET, IDS: np.array([1, 2])})])(tmp_path)
    assert [arrays[IDS].tolist() for arrays in read_inputs("in.json", SPECS)] == [[7, -1], [1, 2]]


def test_a_raw_file_with_two_dynamic_dimensions_needs_its_shape(tmp_path):
    raw(tmp_path)
    specs = [TensorSpec("x", "float32", (None, None))]
    with pytest.raises(InputError, match="--shapes"):
        read_inputs("x:a b.bin", specs)
    (arrays,) = read_inputs("x:a b.bin", specs, {"x": ShapeRange((1, 1), (3, 2), (9, 9))})
    assert arrays["x"].tolist() == [[0, 1], [2, 3], [4, 5]]


def test_raw_files_take_their_shape_from_each_commands_option(tacticopt, model, tmp_path):
    np.linspace(-1, 1, 2 * 3 * 8 * 12, dtype="f").tofile(tmp_path / "x.bin")
    words = ("--inputs", "x:x.bin", "--shapes", "x:2x3x8x12", "--backend", "cpu", "--json")
    path = model("unnamed_dims")
    entry = Entry.read(Path(tacticopt("search", path, "--trials", 1, *words).json["entry"]))
    assert entry.timing_inputs()["x"][1, 2, 7, 11] == 1
    tacticopt("profile", entry.folder, *words)


def test_half_as_many_wide_ids_are_not_taken_for_narrow_ones(tmp_path):
    np.array([5, 6], "i8").tofile(tmp_path / "ids.bin")
    with pytest.raises(InputError, match=r"has 16 bytes.*takes 32"):
        read_inputs("ids:ids.bin", [TensorSpec("ids", "int64", (4,))])


def test_a_manifests_raw_files_lie_beside_it(tmp_path):
    (folder := tmp_path / "nuit d'été" / "data").mkdir(parents=True)
    raw(folder)
    lines = [
        "[[models]]",
        'path = "m.onnx"',
        f"inputs = '{IMAGE}:data/a b.bin,ids:\"data\\é,1.dat\"'",
    ]
    (folder.parent / "m.toml").write_text("\n".join(lines), encoding="utf-8")
    (config,) = read_manifest(folder.parent / "m.toml", {}).configs
    (arrays,) = read_inputs(config.options.inputs, SPECS)
    assert (arrays[IMAGE].tolist(), arrays[IDS].tolist()) == (SET[IMAGE].tolist(), [7, -1])


@pytest.mark.parametrize(
    ("option", "words"),
    [
        (f"{IMAGE}:a b.bin", "'ids' is missing"),
        ("idz:a b.bin", "Did you mean 'ids'"),
        ("ids:a,ids:b", "twice"),
        (f"{IMAGE}:a b.bin,ids:a b.bin", "has 24 bytes, but 'ids' as 2 int64 takes 16"),
        (f"{IMAGE}:'é,1.dat',ids:'é,1.dat'", "has 16 bytes.* takes 12"),
        (f"{IMAGE}:lost.bin,ids:a b.bin", "lost.bin cannot be read"),
        ("a b.bin", "NAME:FILE"),
        ("C:\\data\\x.npz", "does not exist"),
        ("", "is empty"),
        (np.ones(3), "arrays under their names"),
        ([np.ones(3)], "arrays under their names"),
    ],
)
def test_a_wrong_option_is_explained(tmp_path, option, words):
    raw(tmp_path)
    with pytest.raises(InputError, match=words):
        read_inputs(option, SPECS)


class Trap:
    def __reduce__(self):
        return open, ("sprung", "w")


TRAPS = np.array([Trap()])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("in.pkl", pickle.dumps(Trap())),
        ("in.npy", pickle.dumps(Trap())),
        ("in.npy", npy(TRAPS)),
        ("in.json", json.dumps([polygraphy({IDS: TRAPS})]).encode()),
        ("in.json", b'[{"ids": {"tensor": "UEsDBA==", "polygraphy_class": "Tensor"}}]'),
    ],
    ids=["pickle", "renamed pickle", "objects", "objects in json", "torch tensor in json"],
)
def test_a_pickle_is_never_run(tmp_path, name, content):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InputError, match="pickles are never read"):
        read_inputs(name, SPECS)
    assert not (tmp_path / "sprung").exists()


def test_an_array_that_claims_terabytes_is_refused_by_its_header(tmp_path):
    header = {"descr": "<f4", "fortran_order": False, "shape": (1 << 40, 3)}
    with zipfile.ZipFile(tmp_path / "in.npz", "w") as archive, archive.open("x.npy", "w") as file:
        np.lib.format.write_array_header_1_0(file, header)
    with pytest.raises(InputError, match="larger than 16 GiB"):
        read_inputs("in.npz", SPECS)


@pytest.mark.parametrize("name", ["in.npz", "in.npy", "in.json", "input_0.pb"])
def test_a_damaged_file_gives_arrays_or_our_error(tmp_path, name):
    whole = {
        "in.npz": npy(SET[IDS], np.savez_compressed),
        "in.npy": npy(SET[IDS]),
        "in.json": json.dumps([polygraphy({IDS: SET[IDS]})]).encode(),
        "input_0.pb": numpy_helper.from_array(SET[IDS], IDS).SerializeToString(),
    }[name]
    chance, refused = random.Random(0), 0
    for position in range(len(whole)):
        flipped = bytearray(whole)
        flipped[position] ^= 1 << chance.randrange(8)
        for data in (whole[:position], flipped):
            (tmp_path / name).write_bytes(data)
            try:
                read_inputs(name, SPECS[1:])
            except InputError:
                refused += 1
    assert refused > len(whole)


@pytest.mark.parametrize(
    "option",
    [
        "a:0:1x3,b c:8",
        " 'a:0' : 1 X 3 , \"b c\":8, ",
        "'a:0:1x3,b c:8'",
        "'a:0:1x3','b c:8'",
        "a:0:[1,3],b c:[8]",
        "a:0:(1, 3), b c:(8,)",
        "\u2018a:0\u2019:1\u00d73,\u201cb c\u201d:8",
        {"a:0": "1x3", "b c": np.array([8])},
    ],
    ids=repr,
)
def test_shapes_as_people_type_them(option):
    assert parse_shapes(option) == {"a:0": (1, 3), "b c": (8,)}


def test_a_quoted_name_may_hold_a_comma():
    assert parse_shapes("'a,b':1,c(1):scalar") == {"a,b": (1,), "c(1)": ()}


@pytest.mark.parametrize("option", ["a:1,3", "a=1x3", "a:1.5", "a:[1,3", {"a": 3}, {"a": [1.5]}])
def test_what_is_no_shape_is_refused_with_an_example(option):
    with pytest.raises(InputError, match="224"):
        parse_shapes(option)


def test_several_dimensions_in_one_option():
    assert parse_dims(["a=1:2:3, Max(1, b)=4"]) == {"a": (1, 2, 3), "Max(1, b)": (4, 4, 4)}
