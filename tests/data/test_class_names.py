import json
from pathlib import Path

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.labels import LabelFile, check_spelling
from tacticopt.data.processor import PictureRecipe, Processor, Recipes
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tests.data.pictures.files import labels_by_name, opened, save_picture

CLASSES = ["cat", "horse", "polar bear"] * 3
PETS, STARS = ("dog", "cat", "bird"), "12345"
UNNAMED = [f"LABEL_{at}" for at in range(12)]


def labelled(folder, labels, form):
    """The arguments that open a picture for each label."""
    names = [
        f"{label}/{at}.png" if form == "folders" else f"{at}.png" for at, label in enumerate(labels)
    ]
    for at, name in enumerate(names):
        save_picture(folder / "val" / name, (at, 0, 0))
    table = dict(zip(names, labels, strict=True))
    (folder / "labels.json").write_text(json.dumps(table))
    (folder / "labels.csv").write_text("\n".join(map(",".join, table.items())))
    return {"folder": folder / "val", "labels": None if form == "folders" else folder / form}


@pytest.mark.parametrize("form", ["folders", "labels.json", "labels.csv"])
@pytest.mark.parametrize("slip", ["Cat", "cta", "hores", "horses", "hprse", "polar_bear"])
def test_a_misspelt_class_is_refused(tmp_path, form, slip):
    with pytest.raises(InputError, match=rf"'{slip}' \(1 sample\) and '\w+.*' \(3 samples\)"):
        opened(**labelled(tmp_path, [*CLASSES, slip], form))


@pytest.mark.parametrize("form", ["folders", "labels.json"])
def test_a_stray_space_is_shown(tmp_path, form):
    with pytest.raises(InputError, match=r"'cat ' .* case or spacing"):
        opened(**labelled(tmp_path, [*CLASSES, "cat "], form))


def test_a_leading_space_does_not_shift_the_classes_unseen(tmp_path):
    found = labels_by_name(**labelled(tmp_path / "a", ["cat", " dog"], "labels.json"))
    assert found == {"0.png": 0, "1.png": 1}
    (notice,) = opened(**labelled(tmp_path / "b", ["cat", " dog"], "folders")).notices
    assert "' dog' begins with a space" in notice


def test_a_pair_that_may_be_two_classes_gets_a_notice(tmp_path):
    labels = [*CLASSES, "car"]
    (notice,) = opened(**labelled(tmp_path, labels, "labels.csv")).notices
    assert "'car' (1 sample) and 'cat' (3 samples)" in notice
    specs = [TensorSpec("x", "float32", (1, 2))]
    arrays = open_dataset({"x": np.ones((10, 2), "f")}, specs, Reading(labels=labels))
    assert "'car' (1 sample)" in arrays.notices[0]


def test_a_long_name_may_have_two_slips():
    (notice,) = check_spelling(["elephant", "elephant", "elefant", "zebra"], "here")
    assert "'elefant' (1 sample) and 'elephant'" in notice
    with pytest.raises(InputError, match="looks misspelt"):
        check_spelling(["elephant", "zebra"] * 9 + ["elefant"], "here")


@pytest.mark.parametrize(
    "labels",
    [
        ["cat", "car", "horse", "house"] * 5,
        ["a", "A", "b", "B", "b", "b"],
        ["n01440764"] * 9 + ["n01440765"],
        ["grade_a"] * 9 + ["grade_b"],
        ["1-10", "11-0", "-1", "1"],
        ["female"] * 9 + ["male"],
        ["normal"] * 9 + ["abnormal"],
    ],
)
def test_classes_that_are_merely_alike_pass(labels):
    assert check_spelling(labels, "here") == []


@pytest.mark.parametrize("text", ["cat,0\nhorse,1\nzebra,2", "ant\ncat\nhorse\nzebra"])
def test_a_folder_that_the_list_of_classes_lacks_is_named(tmp_path, text):
    labelled(tmp_path, ["cat", "cat", "hose", "zebra"], "folders")
    (file := tmp_path / "classes.txt").write_text(text)
    with pytest.raises(InputError, match=r"(?s)folder 'hose'.*Did you mean 'horse'"):
        opened(tmp_path / "val", labels=file)


def numbered(classes):
    return {name: at for at, name in enumerate(classes)}


def as_ids(classes, labels):
    return LabelFile(Path("a.csv"), classes=numbered(classes)).as_ids(labels.split())[0].tolist()


def processor(classes):
    picture = PictureRecipe((8, 8), (8, 8), False, 2, (1.0,) * 3, (0.0,) * 3)
    return Processor("hf:a/b", lambda: Recipes(picture=picture, classes=numbered(classes)))


@pytest.mark.parametrize("classes", [(), PETS])
def test_a_model_that_was_trained_for_other_classes_has_the_default_names(classes):
    outputs = [TensorSpec("logits", "float32", ("batch", 12))]
    reading = Reading(preprocess=processor(classes), outputs=outputs)
    assert as_ids(reading.classes, "LABEL_10 LABEL_2") == [10, 2]
    assert as_ids(reading.classes, "fox ant") == [1, 0]


@pytest.mark.parametrize(
    ("classes", "labels", "ids"),
    [
        (STARS, "1 2 4", [0, 1, 3]),
        (STARS, "1 -1 4 -100", [0, -1, 3, -100]),
        (STARS, "1.0 -1.0 5.0", [0, -1, 4]),
        (STARS, "0 -1 4", [0, -1, 4]),
        (("-1", "0", "1"), "-1 0 1", [0, 1, 2]),
        (("-1", "0", "1"), "0 1 2", [0, 1, 2]),
        (PETS, "Bird 1 -1", [2, 1, -1]),
        (UNNAMED, "LABEL_10 LABEL_2 -1", [10, 2, -1]),
        (UNNAMED[:2], "pos neg", [1, 0]),
        ((), "LABEL_10 LABEL_2", [0, 1]),
    ],
)
def test_labels_are_read_by_the_models_names(classes, labels, ids):
    assert as_ids(classes, labels) == ids


@pytest.mark.parametrize(
    ("classes", "labels", "odd"),
    [(STARS, "1 5 6", "6"), (STARS, "0 1 5", "0"), (UNNAMED, "LABEL_1 LABEL_12", "LABEL_12")],
)
def test_one_odd_label_does_not_change_how_the_others_are_read(classes, labels, odd):
    with pytest.raises(InputError, match=f"'{odd}', which is none of the model's classes"):
        as_ids(classes, labels)


@pytest.mark.parametrize(
    ("classes", "folders", "ids"),
    [
        (PETS, "bird dog", [2, 0]),
        (PETS, "0 2", [0, 2]),
        (PETS, "birds cats dogs", [None] * 3),
        (PETS, "n00000001 n00000005", [None] * 2),
        (PETS, "n00000001 n00000005 n00000007", [0, 1, 2]),
        (STARS, "1 4", [0, 3]),
        (UNNAMED, "LABEL_10 LABEL_2", [10, 2]),
        (UNNAMED[:2], "dog cat", [1, 0]),
    ],
)
def test_folders_are_read_by_the_models_names(tmp_path, classes, folders, ids):
    arguments = labelled(tmp_path, folders.split(), "folders")
    found = labels_by_name(**arguments, preprocess=processor(classes))
    assert [found[f"{name}/{at}.png"] for at, name in enumerate(folders.split())] == ids


@pytest.mark.parametrize("folders", ["dog birds", "dog birds cats"])
def test_a_folder_beside_one_of_the_models_classes_must_be_one(tmp_path, folders):
    with pytest.raises(InputError, match=r"(?s)folder 'birds'.*Did you mean 'bird'"):
        opened(**labelled(tmp_path, folders.split(), "folders"), preprocess=processor(PETS))
