import itertools
import json

import numpy as np
import pytest
from PIL import Image

from tacticopt import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.readers import iterables
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import read_json
from tests.data.pictures.files import only_input, opened, save_picture

SPECS = [TensorSpec("x", "float32", (1, "width"))]
ROW = np.ones((1, 4), "f")


@pytest.mark.parametrize("preprocess", ["imagenet", "yolo", "unit"])
@pytest.mark.parametrize("size", [(20000, 1), (1, 20000)])
def test_a_thin_picture_is_never_scaled_up_whole(tmp_path, monkeypatch, preprocess, size):
    save_picture(tmp_path / "rule.png", (200, 200, 200), size)
    resize = Image.Image.resize

    def bounded(picture, size, *others):
        assert max(size) <= 224
        return resize(picture, size, *others)

    monkeypatch.setattr(Image.Image, "resize", bounded)
    assert only_input(tmp_path, preprocess, (1, 3, 224, 224), "uint8").max() == 200


def test_a_thin_pictures_crop_is_that_of_the_whole(tmp_path):
    picture = Image.fromarray(np.random.default_rng(0).integers(0, 256, (5, 200, 3), np.uint8))
    picture.save(tmp_path / "a.png")
    whole = np.asarray(picture.resize((1280, 32), Image.Resampling.BILINEAR), int)
    found = only_input(tmp_path, "imagenet", (1, 28, 28, 3), "uint8")
    np.testing.assert_allclose(found[0], whole[2:30, 626:654], atol=1)


@pytest.mark.parametrize(
    ("preprocess", "size", "words"),
    [(np.asarray, (1, 1001), "1,000 to 1"), ("unit", (1, 100_001), "100,000")],
)
def test_a_thinner_picture_meets_a_limit(tmp_path, preprocess, size, words):
    save_picture(tmp_path / "rule.png", size=size)
    with pytest.raises(InputError, match=rf"rule\.png.*limit.*{words}"):
        only_input(tmp_path, preprocess)


class Loader:
    def __init__(self, length, items):
        self.length, self.items = length, items

    def __len__(self):
        return self.length

    def __iter__(self):
        return iter(self.items)


@pytest.fixture
def few_items(monkeypatch):
    monkeypatch.setattr(iterables, "MOST_UNANNOUNCED_ITEMS", 50)


@pytest.mark.usefixtures("few_items")
@pytest.mark.parametrize(
    ("source", "words"),
    [
        (itertools.cycle([ROW]), "seem endless.*without a length"),
        (lambda: ((ROW, [at]) for at in itertools.count()), "seem endless"),
        (Loader(3, itertools.repeat(ROW)), "seem endless.*beyond its length of 3"),
        (Loader(10**12, itertools.repeat(ROW)), "the limit is 10,000,000"),
        (itertools.repeat(np.broadcast_to(np.float32(0), (1, 1 << 31))), "4 GiB"),
    ],
)
def test_an_endless_loader_meets_a_limit(source, words):
    with pytest.raises(InputError, match=rf"(?s){words}.*islice"):
        open_dataset(source, SPECS)


@pytest.mark.usefixtures("few_items")
def test_a_length_lifts_the_limit():
    assert len(open_dataset(itertools.repeat(ROW, 50), SPECS)) == 50
    assert len(open_dataset(Loader(200, [ROW] * 200), SPECS)) == 200


NESTED = "[" * 50_000 + "]" * 50_000


@pytest.mark.parametrize("text", [NESTED, f'{{"annotations": {NESTED}}}', '{"x":' * 50_000])
def test_deeply_nested_json_meets_a_limit(tmp_path, text):
    picture = save_picture(tmp_path / "a.png")
    (tmp_path / "sets").mkdir()
    (file := tmp_path / "sets/deep.json").write_text(text)
    with pytest.raises(InputError, match="more than 100 levels"):
        opened(picture, labels=file)
    for source in (file, file.parent):
        with pytest.raises(InputError, match="more than 100 levels"):
            open_dataset(source, SPECS)


def test_brackets_in_text_are_no_nesting(tmp_path):
    content = ["\\", '"' + "[" * 200, "", "{" * 200, [[]] * 200]
    (file := tmp_path / "a.json").write_text(json.dumps(content))
    assert read_json(file) == content


YAML = {
    "100 levels": f"val: {NESTED}",
    "16 aliases": "a0: &a0 {x: 1}\n"
    + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)),
    "1024 KiB": "#" * (2 << 20),
}


@pytest.mark.parametrize("words", YAML)
def test_yaml_meets_its_limits(tmp_path, words):
    (file := tmp_path / "data.yaml").write_text(YAML[words])
    with pytest.raises(InputError, match=words):
        opened(file)
