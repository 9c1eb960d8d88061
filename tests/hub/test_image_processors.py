"""`--preprocess hf:ID` makes what the library's image processor makes."""

import numpy as np
import pytest
from PIL import Image

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.pictures.preprocessing import scaling_of
from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading
from tacticopt.hub.processors import opened_preprocess, recorded_preprocess
from tacticopt.store.store import Store
from tests.data.pictures.files import labels_by_name, only_input, save_picture
from tests.hub.checkpoints import CONVNEXT, DETR, SENTIMENT, write_json

pytestmark = pytest.mark.xdist_group("hub")

SQUARE = {"height": 32, "width": 32}


@pytest.fixture
def picture(tmp_path):
    noise = np.random.default_rng(1).integers(256, size=(9, 9, 3), dtype=np.uint8)
    Image.fromarray(noise).resize((131, 90)).save(path := tmp_path / "picture.png")
    return path


@pytest.fixture
def opened(hub, tmp_path):
    def run(**config):
        folder = write_json(tmp_path / "saved/preprocessor_config.json", **config)
        return opened_preprocess(f"hf:{folder}", Store(tmp_path / "store"))

    return run


def by_the_library(place, picture, **options):
    from transformers.models.auto.image_processing_auto import AutoImageProcessor

    processor = AutoImageProcessor.from_pretrained(place)
    return processor(Image.open(picture), return_tensors="pt", **options)["pixel_values"].numpy()


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("ConvNext", CONVNEXT),
        ("ViT", {"size": {"height": 24, "width": 40}}),
        ("Bit", {"size": {"shortest_edge": 37}, "crop_size": SQUARE}),
        ("DeiT", {"size": {"height": 40, "width": 40}, "crop_size": SQUARE}),
        ("Levit", {"size": {"shortest_edge": 32}, "crop_size": SQUARE}),
        ("MobileViT", {"size": {"shortest_edge": 36}, "crop_size": SQUARE}),
    ],
)
def test_a_picture_gets_the_librarys_values(opened, picture, tmp_path, kind, config):
    processor = opened(**config | {"image_processor_type": f"{kind}ImageProcessor"})
    expected = by_the_library(tmp_path / "saved", picture)
    found = only_input(picture, processor, expected.shape)
    np.testing.assert_allclose(found, expected, atol=1.5 * max(processor.for_pictures().factors))


def test_detrs_own_scaling_goes_into_an_engine_for_pixels(hub, picture, tmp_path):
    processor = opened_preprocess(f"hf:{DETR}", Store(tmp_path))
    expected = by_the_library(DETR, picture, size={"height": 48, "width": 64})
    np.testing.assert_allclose(only_input(picture, processor, expected.shape), expected, atol=0.03)
    factors, terms, _ = scaling_of(processor, [], tmp_path, "x", -3, 3)
    np.testing.assert_allclose(255 * factors, 1 / np.array([0.229, 0.224, 0.225]), rtol=1e-5)
    np.testing.assert_allclose(-terms / factors / 255, [0.485, 0.456, 0.406], rtol=1e-5)
    specs = [
        TensorSpec("pixel_values", "float32", ("batch", "channels", "height", "width")),
        TensorSpec("pixel_mask", "int64", ("batch", 64, 64)),
    ]
    (example,) = open_dataset(picture, specs, Reading(preprocess=processor)).examples()
    assert [array.shape for array in example.values()] == [(1, 3, 800, 1066), (1, 64, 64)]


def test_folders_and_labels_may_be_class_names(opened, tmp_path):
    names = {0: "tabby, tabby cat", 1: "hen", 2: "great white shark"}
    write_json(tmp_path / "saved/config.json", id2label=names)
    processor = opened(**CONVNEXT)
    for at, folder in enumerate(("Great_White_Shark", "tabby cat")):
        save_picture(tmp_path / "val" / folder / f"{at}.png", (at, 0, 0))
    assert labels_by_name(tmp_path / "val", preprocess=processor) == {
        "Great_White_Shark/0.png": 2,
        "tabby cat/1.png": 0,
    }
    given = {"0.png": "hen", "1.png": "tabby"}
    found = labels_by_name(tmp_path / "val", preprocess=processor, labels=given)
    assert found == {"Great_White_Shark/0.png": 1, "tabby cat/1.png": 0}
    save_picture(tmp_path / "val/henn/2.png")
    with pytest.raises(InputError, match="Did you mean 'hen'"):
        labels_by_name(tmp_path / "val", preprocess=processor)


def test_an_entrys_processor_outlives_its_folder(opened, tmp_path):
    processor = opened(**CONVNEXT)
    recipe = processor.for_pictures()
    (tmp_path / "saved").rename(tmp_path / "gone")
    assert recorded_preprocess(processor.name, Store(tmp_path / "store")).for_pictures() == recipe


def test_what_cannot_be_repeated_is_refused(opened, picture, tmp_path):
    padding = opened(image_processor_type="DonutImageProcessor", size=SQUARE)
    with pytest.raises(InputError, match="does more than resize, crop and scale"):
        only_input(picture, padding)
    with pytest.raises(InputError, match="has no image processor"):
        only_input(picture, opened_preprocess(f"hf:{SENTIMENT}", Store(tmp_path)))
