import json
from functools import partial

import numpy as np
import pytest
from PIL import Image

from tacticopt import InputError
from tacticopt.core.arrays.saved_sets import OBJECTS
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tests.data.pictures.files import (
    class_folders,
    labels_by_name,
    only_input,
    opened,
    save_picture,
)

pytestmark = pytest.mark.filterwarnings("error")


GREY = Image.new("RGB", (12, 12), (102, 102, 102))
SAVED = {
    "a.JPG": GREY,
    "b.JpEg": GREY.convert("CMYK"),
    "c.png": GREY.convert("L"),
    "d.PNG": GREY.convert("LA"),
    "e.png": GREY.convert("RGBA"),
    "f.gif": GREY.convert("P"),
    "g.png": Image.fromarray(np.full((12, 12), 102 * 257, np.uint16)),
    "h.tiff": Image.fromarray(np.full((12, 12), 0.4, np.float32)),
    "floats to 255.tiff": Image.fromarray(np.full((12, 12), 102, np.float32)),
    "floats to 65535.tiff": Image.fromarray(np.full((12, 12), 102 * 257, np.float32)),
    "integers to 255.tiff": Image.fromarray(np.full((12, 12), 102, np.int32)),
    "i.webp": GREY,
    "i.avif": GREY,
    "j é, k.bmp": GREY,
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_pixels(tmp_path, name):
    SAVED[name].save(tmp_path / name)
    np.testing.assert_allclose(only_input(tmp_path), np.full((1, 3, 8, 8), 0.4), atol=0.005)


def test_a_palette_with_transparency_keeps_its_colours(tmp_path):
    GREY.convert("P").save(tmp_path / "a.png", transparency=bytes([128] * 256))
    np.testing.assert_allclose(only_input(tmp_path / "a.png"), 0.4, atol=0.005)


@pytest.mark.parametrize("suffix", ["jpg", "png", "tiff"])
def test_a_picture_is_turned_upright(tmp_path, suffix):
    upright = Image.linear_gradient("L").resize((8, 16))
    exif = Image.Exif()
    exif[0x0112] = 6
    upright.transpose(Image.Transpose.ROTATE_90).save(tmp_path / f"a.{suffix}", exif=exif)
    found = only_input(tmp_path, dims=(1, 1, 16, 8))
    np.testing.assert_allclose(found[0, 0], np.asarray(upright) / 255, atol=0.03)


def test_imagenet_resizes_crops_and_normalizes(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (300, 451, 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    resized = Image.fromarray(pixels).resize((384, 256), Image.Resampling.BILINEAR)
    crop = np.asarray(resized)[16:240, 80:304] / 255
    wanted = (crop - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]
    found = only_input(tmp_path, "imagenet", (1, 3, 224, 224))
    np.testing.assert_allclose(found[0], wanted.transpose(2, 0, 1), atol=1e-5)
    found = only_input(tmp_path, "ImageNet", (1, 224, 224, 3))
    np.testing.assert_allclose(found[0], wanted, atol=1e-5)


def unsmoothed(pixels, width, height):
    """Each value from the two nearest in each direction, as OpenCV's INTER_LINEAR defines it."""
    for axis, size in enumerate((height, width)):
        count = pixels.shape[axis]
        places = (np.arange(size) + 0.5) * count / size - 0.5
        line = partial(np.interp, places, np.arange(count))
        pixels = np.apply_along_axis(line, axis, pixels)
    return pixels


@pytest.mark.parametrize(
    ("size", "scaled", "corner"),
    [
        ((144, 81), (32, 18), (0, 7)),
        ((50, 70), (23, 32), (4, 0)),
        ((9, 6), (32, 21), (0, 5)),
        ((32, 31), (32, 31), (0, 0)),
    ],
)
def test_yolo_does_not_smooth_and_pads_the_odd_pixel_last(tmp_path, size, scaled, corner):
    pixels = np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)
    Image.fromarray(pixels).save(tmp_path / "a.png")
    (left, top), (width, height) = corner, scaled
    wanted = np.full((32, 32, 3), 114.0)
    wanted[top : top + height, left : left + width] = unsmoothed(pixels, *scaled)
    found = only_input(tmp_path, "yolo", (1, 32, 32, 3), "uint8")
    np.testing.assert_allclose(found[0], wanted, atol=1.001)


def test_only_changed_pixels_change_the_released_fingerprints(tmp_path):
    def fingerprint(preprocess):
        return opened(tmp_path, preprocess).fitted({}).fingerprint()[:12]

    (tmp_path / "a.pgm").write_bytes(b"P5 2 1 255 \x10\xf0")
    (tmp_path / "b.pgm").write_bytes(b"P5 2 1 65535 \x10\x00\xf0\x00")
    assert [fingerprint("unit"), fingerprint("imagenet")] == ["c798081a0fb0", "3011c034b406"]
    assert fingerprint("yolo") != "d9e87957cc3a"
    (tmp_path / "b.pgm").write_bytes(b"P5 2 1 65535 \x01\x00\x0f\x00")
    assert fingerprint("unit") != "6bee9bfbfc0a"


def test_yolo_letterboxes(tmp_path):
    save_picture(tmp_path / "a.png", (255, 0, 0), (40, 20))
    red = only_input(tmp_path, "yolo")[0, 0]
    np.testing.assert_allclose(red[:, 0] * 255, [114] * 2 + [255] * 4 + [114] * 2, atol=1e-3)


@pytest.mark.parametrize("dtype", ["float32", "float16", "uint8"])
@pytest.mark.parametrize(
    "dims", [(2, 3, 6, 8), (2, 6, 8, 3), (2, 1, 6, 8), (2, 6, 8), (3, 6, 8), (6, 8, 3)]
)
def test_size_layout_and_type_come_from_the_model(tmp_path, dims, dtype):
    save_picture(tmp_path / "a.png", (255, 255, 255))
    found = only_input(tmp_path, dims=dims, dtype=dtype)
    assert (found.shape, found.dtype) == (dims, dtype)
    np.testing.assert_allclose(found, 255 if dtype == "uint8" else 1, rtol=1e-6)


def test_a_pixel_mask_is_filled_and_another_input_is_refused(tmp_path):
    save_picture(tmp_path / "a.png")
    pixels, reading = TensorSpec("x", "float32", (2, 3, 8, 8)), Reading(preprocess="unit")
    mask = TensorSpec("pixel_mask", "int64", (2, 4, 4))
    (batch,) = open_dataset(tmp_path, [pixels, mask], reading).fitted({})
    np.testing.assert_array_equal(batch.inputs["pixel_mask"], np.ones((2, 4, 4), int), strict=True)
    with pytest.raises(InputError, match="module:function"):
        open_dataset(tmp_path, [pixels, TensorSpec("sizes", "int64", (2, 2))], reading)


def test_a_function_of_ones_own_prepares_and_is_in_the_fingerprint(tmp_path):
    save_picture(tmp_path / "a.png")

    def scaled(factor):
        return lambda picture: np.asarray(picture.resize((8, 8)), "f").transpose(2, 0, 1) * factor

    assert only_input(tmp_path, scaled(2))[0, :, 0, 0].tolist() == [400, 200, 100]
    assert len({opened(tmp_path, scaled(f)).fitted({}).fingerprint() for f in (1, 2, 2)}) == 2
    for function, words in ((np.asarray, "uint8"), (lambda picture: 1 / 0, "ZeroDivision")):
        with pytest.raises(InputError, match=rf"a\.png.*{words}"):
            only_input(tmp_path, function)


def test_litter_is_passed_over_and_strays_are_named(tmp_path):
    class_folders(tmp_path, (2, 2, 2))
    clean = opened(tmp_path).fitted({}).fingerprint()
    for name in (".DS_Store", "0-red/._a.png", "0-red/Thumbs.db", ".git/a.png", "__MACOSX/a.png"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(b"junk")
    (tmp_path / "1-green/loop").symlink_to(tmp_path)
    assert not opened(tmp_path).notices
    (tmp_path / "notes.txt").write_text("")
    (tmp_path / "2-blue/phone.HEIC").write_text("")
    save_picture(tmp_path / "preview.png")
    (tmp_path / "0-red/0-000.png").rename(tmp_path / "0-red/renamed.png")
    strays, loose = opened(tmp_path).notices
    assert "2 files, such as 2-blue/phone.HEIC, notes.txt" in strays
    assert "preview.png" in loose
    assert opened(tmp_path).fitted({}).fingerprint() == clean


def test_a_folder_of_mostly_unreadable_pictures_is_refused_unless_they_have_copies(tmp_path):
    for name in ("a.HEIC", "b.CR2", "c.jxl"):
        (tmp_path / name).touch()
    save_picture(tmp_path / "screenshot.png")
    with pytest.raises(InputError, match=r"cannot read, such as a\.HEIC: 3 of 4"):
        opened(tmp_path)
    save_picture(tmp_path / "a.jpg")
    assert "3 files, such as a.HEIC" in opened(tmp_path).notices[0]


def test_every_broken_picture_is_named(tmp_path):
    class_folders(tmp_path)
    whole = save_picture(tmp_path / "0-red/cut.jpg", size=(300, 300))
    whole.write_bytes(whole.read_bytes()[:900])
    (tmp_path / "2-blue/empty.png").touch()
    with pytest.raises(InputError, match=r"(?s)2 pictures cannot be read.*cut\.jpg.*empty\.png"):
        list(opened(tmp_path).fitted({}))
    (tmp_path / "1-green/gone.png").symlink_to("nowhere")
    with pytest.raises(InputError, match=r"(?s)3 pictures.*gone\.png"):
        opened(tmp_path)


@pytest.mark.parametrize("preprocess", [None, "resnet"])
def test_pictures_need_one_of_the_choices(tmp_path, preprocess):
    (class_folders(tmp_path) / "meta.json").write_text("{}")
    np.save(tmp_path / "mean.npy", np.ones(3, "f"))
    with pytest.raises(InputError, match=r"imagenet.*yolo.*unit.*module:function"):
        opened(tmp_path, preprocess)


def test_arrays_with_a_picture_beside_them_are_still_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.ones((1, 3, 8, 8), "f"))
    save_picture(tmp_path / "a.png")
    assert only_input(tmp_path, None).min() == 1


def test_folders_are_numbered_as_image_folder_numbers_them(tmp_path):
    for number, name in enumerate(["b/1.png", "B/deep/2.png", "10/3.png", "9/4.png"]):
        save_picture(tmp_path / name, (number, 0, 0))
    (tmp_path / "a-empty").mkdir()
    assert labels_by_name(tmp_path) == {
        "10/3.png": 0,
        "9/4.png": 1,
        "B/deep/2.png": 2,
        "b/1.png": 4,
    }
    assert "'a-empty' holds no picture, but counts as class 3" in opened(tmp_path).notices[-1]


def test_floats_may_overshoot_their_white(tmp_path):
    Image.fromarray(np.full((12, 12), 1.002, np.float32)).save(tmp_path / "a.tiff")
    np.testing.assert_array_equal(only_input(tmp_path), 1)


def test_labels_in_a_format_that_is_not_read_are_told_so(flat, tmp_path):
    np.savez(tmp_path / "labels.npz", [2, 0, 1])
    with pytest.raises(InputError, match=r"not read from \.npz"):
        opened(flat, labels=tmp_path / "labels.npz")


def test_one_subfolder_is_no_class(tmp_path):
    save_picture(tmp_path / "images/a.png")
    assert labels_by_name(tmp_path) == {"images/a.png": None}


@pytest.fixture
def flat(tmp_path):
    for number, name in enumerate(["a.png", "b c.png", "é.png"]):
        save_picture(tmp_path / "val" / name, (number, 0, 0))
    return tmp_path / "val"


LABEL_FILES = {
    "plain.csv": "a.png,2\nb c.png,0\né.png,1\n",
    "excel.csv": "\ufeffFile;Label;\r\né.png;1,0;\r\n;;\r\na.png;2,0;\r\nb c.png;0,0;\r\n",
    "pandas.csv": ',path,label,note\n0,val/a.png,2,x\n1,"val\\b c.png",0,y\n2,e\u0301.png,1,z\n',
    "caffe.txt": "a.png 2\n\nb c.png  0\né.png 1\nother.png 7",
    "stems.tsv": "My labels\n2\ta\n0\tb c\n1\té\n",
    "spaces.txt": "a.png zebra finch\nb c.png ant\né.png polar bear\n",
    "unused.csv": "file,class,note\na.png,2,\nb c.png,0,\né.png,1,\n",
    "names.csv": "a.png,zebra\nb c.png,ant\né.png,polar bear\n",
    "in order.txt": "label\n2\n0\n1\n\n",
    "savetxt.txt": "2.000e+00\n0.000e+00\n1.000e+00\n",
    "object.json": '{"é.png": 1, "a.png": 2, "b c.png": 0}',
    "list.json": "[2, 0, 1]",
}


@pytest.mark.parametrize("name", LABEL_FILES)
def test_label_files_as_people_save_them(flat, name):
    (file := flat / name).write_bytes(LABEL_FILES[name].encode())
    assert labels_by_name(flat, labels=file) == {"a.png": 2, "b c.png": 0, "é.png": 1}
    assert not opened(flat, labels=file).notices


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a.png,2\né.png,1", "no label for 1 picture, such as b c.png"),
        ("a.png,2\na.png,1\nb c.png,0\né.png,1", "two labels"),
        ("a.png,2\nb c.png,O\né.png,1", "'O', which is no class id"),
        ("a.png,2,1\nb c.png,0,1\né.png,1,0", "which column"),
        ("file,label,by\na.png,,Ann\nb c.png,,Bob\né.png,,Ann", "empty column 'label'"),
        ("file,by,species\na.png,Ann,\nb c.png,Bob\né.png,Ann,", "empty column 'species'"),
        ("file,label,class\na.png,NaN,x\nb c.png,NaN,y\né.png,NaN,x", "empty column 'label'"),
        ("a.png,,Ann\nb c.png,,Bob\né.png,,Ann", "empty column 2"),
        ("a.png,\nb c.png,\né.png,", "empty column 2"),
        ("a.png,cat\nb c.png,N/A\né.png,dog", "no label for 1 picture, such as b c.png"),
        ("cat\nnan\ndog", "no label for 1 sample, such as number 2"),
        ("file,by\na.png,Ann\nb c.png,Ann\né.png,Ann", "every sample the label 'Ann'"),
        ("x.png,2\ny.png,1", "names none of the samples"),
        ("a.png\nb.png\né.png", "no label beside"),
        ("2\n0", "2 labels for 3 samples"),
        ("", "0 labels for 3 samples"),
    ],
)
def test_a_fault_in_the_labels_is_named(flat, tmp_path, text, words):
    (file := tmp_path / "labels.csv").write_text(text, encoding="utf-8")
    with pytest.raises(InputError, match=words):
        opened(flat, labels=file)


def test_numbered_pictures_are_not_mistaken_for_row_numbers(tmp_path):
    for number in range(11):
        save_picture(tmp_path / f"val/{number}.png", (number, 0, 0))
    rows = "".join(f"{row},{10 - row}.png,{10 - row}\n" for row in range(11))
    (file := tmp_path / "labels.csv").write_text(f",file,label\n{rows}")
    assert labels_by_name(tmp_path / "val", labels=file) == {f"{n}.png": n for n in range(11)}
    assert "10.png comes before 2.png" in opened(tmp_path / "val", labels=range(11)).notices[0]


@pytest.mark.parametrize("table", [{"1-green": 0, "0-red": 7}, {7: "0-red", 0: "1-green"}])
def test_a_table_numbers_the_folders_of_an_unpacked_archive(tmp_path, table):
    class_folders(tmp_path / "archive/val", (1, 1))
    assert labels_by_name(tmp_path, labels=table) == {"0-red/0-000.png": 7, "1-green/1-000.png": 0}


def test_a_list_of_classes_numbers_the_folders(tmp_path):
    folder = class_folders(tmp_path / "val", (1, 1))
    (file := tmp_path / "synsets.txt").write_text(
        "n0 tench, Tinca\n1-green lime, pea\n0-red rose, fox\n"
    )
    assert labels_by_name(folder, labels=file) == {"0-red/0-000.png": 2, "1-green/1-000.png": 1}


@pytest.mark.parametrize(("preprocess", "box"), [("unit", [2, 2, 4, 6]), ("yolo", [2, 3, 4, 5])])
def test_coco_boxes_move_with_their_picture(tmp_path, preprocess, box):
    save_picture(tmp_path / "val/a.jpg", size=(40, 20))
    coco = {
        "images": [{"id": 5, "file_name": "a.jpg", "width": 80, "height": 40}],
        "annotations": [{"image_id": 5, "category_id": 17, "bbox": [20, 10, 20, 20]}],
        "categories": [{"id": 17}, {"id": 3}],
    }
    (file := tmp_path / "coco.json").write_text(json.dumps(coco))
    (batch,) = opened(tmp_path / "val", preprocess, labels=file).fitted({})
    assert batch.labels[OBJECTS].tolist() == [[0, *box, 17, 1, 0]]
    file.write_text('{"annotations": []}')
    with pytest.raises(InputError, match="not in COCO's format"):
        opened(tmp_path / "val", labels=file)


@pytest.mark.parametrize("batch", [1, 4, 32])
@pytest.mark.parametrize("counts", [(2, 2, 2), (3, 40, 3), (50, 50, 50)])
def test_every_picture_counts_once_and_both_sides_see_every_class(tmp_path, counts, batch):
    dataset = opened(class_folders(tmp_path, counts), dims=(batch, 3, 8, 8)).fitted({})
    own, split = [each.names[each.repeated :] for each in dataset], dataset.split()
    assert len(dataset) == len(own)
    assert len({name for names in own for name in names}) == sum(map(len, own)) == sum(counts)
    for part in (split.calibration, split.without_holding_out().selection):
        assert len({name[0] for index in part for name in own[index]}) == 3
    assert dataset.can_calibrate()
