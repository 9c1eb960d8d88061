import json

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.arrays.saved_sets import OBJECTS
from tests.data.pictures.files import class_folders, labels_by_name, opened, save_picture

NAMES = ["a.png", "b, c.png", "é.png"]
OBJECT_LINES = {"a": "2 0.375 0.5 0.25 0.5\r\n\r\n0 0 0 0.5 0 0.25 0.75\r\n", "b, c": ""}
BOXES = {
    "a.png": [[0, 0, 0, 4, 6, 0, 0, 0], [0, 2, 2, 4, 6, 2, 2, 0]],
    "b, c.png": [],
    "é.png": [],
}


def write(path, text, encoding="utf-8"):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode(encoding))
    return path


def lay_out(root, images="images/val", labels="labels/val"):
    for number, name in enumerate(NAMES):
        save_picture(root / images / name, (number, 0, 0), (40, 20))
    for stem, text in OBJECT_LINES.items():
        write(root / labels / f"{stem}.txt", text)
    return root


@pytest.fixture
def root(tmp_path):
    return lay_out(tmp_path / "set")


def boxes(source, **options):
    batches = opened(source, **options).fitted({})
    return {batch.names[0]: batch.labels[OBJECTS].tolist() for batch in batches}


def fingerprint(source):
    return opened(source).fitted({}).fingerprint()


LISTS = {
    "relative": "images/val/{name}\n",
    "dotted, with blank lines": "./images/val/{name}\r\n\r\n",
    "absolute": "{root}/images/val/{name}\n",
    "windows": '".\\images\\val\\{name}" \r\n',
    "from the parent": "set/images/val/{name}\n",
}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("line", LISTS.values(), ids=LISTS)
def test_a_list_is_the_same_dataset_as_its_folder(root, line, encoding):
    text = "".join(line.format(name=name, root=root) for name in NAMES[::-1])
    listing = write(root / "val.txt", text, encoding)
    assert fingerprint(listing) == fingerprint(root / "images/val")
    assert not opened(listing).notices


@pytest.mark.parametrize(
    ("heading", "line"),
    [
        ("", "images/val/{name}\t{id}\n"),
        ("", "images\\val\\{name} {id}\n"),
        ("", "images/val/{name} {word}\n"),
        (",path,label\n", '7,"images/val/{name}",{id}\n'),
    ],
)
def test_a_list_may_have_labels(root, heading, line):
    labels = zip(NAMES, (2, 0, 1), ("zebra", "ant", "polar bear"), strict=True)
    text = "".join(line.format(name=name, id=number, word=word) for name, number, word in labels)
    found = labels_by_name(write(root / "val.txt", heading + text))
    assert found == dict(zip(NAMES, (2, 0, 1), strict=True))


def test_a_list_from_a_mac_finds_names_with_accents(root):
    assert labels_by_name(write(root / "val.txt", "images/val/e\u0301.png 4")) == {"é.png": 4}


def test_labels_in_order_follow_the_list_and_its_folders_are_no_classes(tmp_path):
    class_folders(tmp_path, (1, 1, 1))
    listing = write(tmp_path / "val.txt", "2-blue/2-000.png\n0-red/0-000.png\n")
    assert labels_by_name(listing) == {"2-blue/2-000.png": None, "0-red/0-000.png": None}
    assert labels_by_name(listing, labels=[2, 0]) == {"2-blue/2-000.png": 2, "0-red/0-000.png": 0}


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("images/val/a.png\nimages/val/gone.png", "1 picture that cannot be found.*gone.png"),
        ("images/val/a.png 1\nimages/val/é.png", "no label for 1 picture, such as é.png"),
        ("path,label\nimages/val/a.png,\n", "empty column 'label'"),
        ("images/val/a.png\nx.heic\ny.heic", "x.heic: 2 of 3"),
        ("0.5 0.25\n", "lists no picture"),
        ("", "lists no picture"),
    ],
)
def test_a_fault_in_a_list_is_named(root, text, words):
    with pytest.raises(InputError, match=words):
        opened(write(root / "val.txt", text))


DESCRIPTIONS = {
    "beside": ("set", "train: images/train\nval: images/val\nnames: [ant, bee, cat]"),
    "under path": ("configs", "path: ../set\nval: images\\val\nnames: {0: ant, 2: cat}"),
    "absolute": ("configs", "val: '{root}/images/val'\nnc: 3"),
    "another machine's path": ("set", "path: /content/nowhere\nval: ./images/val/"),
    "lists": ("set", "train: &all [images/val, images/val/a.png]\nval: *all"),
    "listed": ("set", "val: val.txt"),
}


@pytest.mark.parametrize(("folder", "text"), DESCRIPTIONS.values(), ids=DESCRIPTIONS)
def test_a_data_yaml_gives_its_validation_pictures_with_their_boxes(root, folder, text):
    write(root / "val.txt", "".join(f"./images/val/{name}\n" for name in NAMES))
    file = write(root.parent / folder / "data.yaml", text.replace("{root}", str(root)))
    assert boxes(file) == BOXES
    assert not opened(file).notices


@pytest.mark.parametrize("labels", ["valid/labels", "valid/images"])
def test_roboflows_layout_and_labels_beside_their_pictures(tmp_path, labels):
    root = lay_out(tmp_path / "set", "valid/images", labels)
    file = write(root / "data.yml", "train: ../train/images\nval: ../valid/images")
    assert boxes(file) == BOXES
    assert not opened(file).notices


def test_yolo_labels_are_cocos_boxes_and_may_be_given_apart(root):
    for labels in (root / "labels/val", write(root / "data.yaml", "nc: 3")):
        assert boxes(root / "images/val", labels=labels) == BOXES
    coco = {
        "images": [{"id": at, "file_name": name} for at, name in enumerate(NAMES)],
        "annotations": [
            {"image_id": 0, "category_id": 0, "bbox": [0, 0, 20, 15]},
            {"image_id": 0, "category_id": 2, "bbox": [10, 5, 10, 10]},
        ],
        "categories": [{"id": at} for at in range(3)],
    }
    file = write(root / "data.yaml", "val: images/val")
    labels = write(root / "coco.json", json.dumps(coco))
    assert boxes(file, preprocess="yolo") == boxes(file, preprocess="yolo", labels=labels)


def test_keypoints_are_no_polygon(root):
    write(root / "labels/val/a.txt", "0 0.375 0.5 0.25 0.5 0.3 0.4 2 0.4 0.5 1")
    found = boxes(write(root / "data.yaml", "val: images/val\nkpt_shape: [2, 3]"))
    np.testing.assert_allclose(found["a.png"], [[0, 2, 2, 4, 6, 0, 0, 0]])


def test_a_changed_picture_or_label_changes_the_fingerprint(root):
    file = write(root / "data.yaml", "val: images/val")
    found = [fingerprint(file)]
    write(root / "labels/val/é.txt", "1 0.5 0.5 0.5 0.5")
    found.append(fingerprint(file))
    save_picture(root / "images/val/a.png", (9, 9, 9))
    assert len({*found, fingerprint(file)}) == 3


def test_missing_labels_and_a_missing_part_are_told(root):
    file = write(root / "data.yaml", "train: images/val\nval:")
    (root / "labels/val/a.txt").unlink()
    part, background = opened(file).notices
    assert "its `train` is read" in part
    assert "2 of 3 pictures have no label file" in background
    (root / "labels/val/b, c.txt").unlink()
    assert "judged without labels" in opened(file).notices[1]
    assert set(labels_by_name(file).values()) == {None}


@pytest.mark.parametrize(
    "line",
    [
        *("0 15 10 10 10", "0 0.5 0.5 0.5", "cat 0.5 0.5 0.5 0.5", "0 0,5 0,5 0,5 0,5"),
        *("3 0.5 0.5 0.5 0.5", "0 nan 0.5 0.5 0.5", "0 0.5 0.5 -0.1 0.5", "0 0 0 1 0 1 1 0"),
    ],
)
def test_a_bad_line_of_labels_is_named(root, line):
    write(root / "labels/val/a.txt", line)
    with pytest.raises(InputError, match=r"a\.txt has the (line|class)"):
        opened(write(root / "data.yaml", "val: images/val\nnames: [ant, bee, cat]"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("val: images/gone\ndownload: open('ran', 'w')", "`download` is never run"),
        ("val: !!python/object/apply:builtins.open [ran, w]", "not plain, valid YAML"),
        ("val:\n\t- images/val", "not plain, valid YAML"),
        ("val: [[images/val]]", "is not a path"),
        ("val: labels", "holds no picture"),
        ("names: [cat]", "names no pictures"),
        ("- images/val", "does not describe"),
    ],
)
def test_a_fault_in_a_data_yaml_is_named_and_nothing_is_run(root, monkeypatch, text, words):
    monkeypatch.chdir(root)
    with pytest.raises(InputError, match=words):
        opened(write(root / "data.yaml", text))
    assert not (root / "ran").exists()
