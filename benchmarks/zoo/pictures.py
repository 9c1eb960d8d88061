"""Real pictures, from the sample data of scikit-image, scikit-learn and Matplotlib.

The photographs are by NASA (astronaut), Stefan van der Walt (cat), Rachel Michetti (coffee),
SpaceX (rocket), Scharstein and others for the Middlebury stereo data (motorcycle), Lav Varshney
(cameraman), and the Flickr users danielbuechele and vultilion (temple and flower, CC BY 2.0). The
portrait of Grace Hopper is Matplotlib's sample, and the scans are scikit-image's.
"""

import random
from pathlib import Path

from PIL import Image, ImageOps

from .packages import shipped_file

PHOTOGRAPHS = {
    "cat": ("scikit-image", "skimage/data/chelsea.png"),
    "coffee": ("scikit-image", "skimage/data/coffee.png"),
    "astronaut": ("scikit-image", "skimage/data/astronaut.png"),
    "motorcycle": ("scikit-image", "skimage/data/motorcycle_left.png"),
    "temple": ("scikit-learn", "sklearn/datasets/images/china.jpg"),
    "hopper": ("matplotlib", "matplotlib/mpl-data/sample_data/grace_hopper.jpg"),
    "rocket": ("scikit-image", "skimage/data/rocket.jpg"),
    "flower": ("scikit-learn", "sklearn/datasets/images/flower.jpg"),
    "cameraman": ("scikit-image", "skimage/data/camera.png"),
}
SCANS = {
    "print": ("scikit-image", "skimage/data/page.png"),
    "handwriting": ("scikit-image", "skimage/data/text.png"),
}


def picture(name: str) -> Image.Image:
    with Image.open(shipped_file(*(PHOTOGRAPHS | SCANS)[name])) as image:
        return image.convert("RGB")


def photographs(count: int) -> list[Image.Image]:
    """Each photograph whole, and then as many seeded crops as it takes."""
    whole = [picture(name) for name in PHOTOGRAPHS]
    rng = random.Random(0)
    crops = [_crop(whole[index % len(whole)], rng) for index in range(len(whole), count)]
    return (whole + crops)[:count]


def save_photographs(folder: Path, count: int) -> None:
    (folder / "inputs").mkdir()
    for index, photograph in enumerate(photographs(count)):
        photograph.save(folder / "inputs" / f"{index:02}.jpg", quality=90)


def _crop(image: Image.Image, rng: random.Random) -> Image.Image:
    side = round(min(image.size) * rng.uniform(0.5, 0.9))
    left, top = (rng.randint(0, size - side) for size in image.size)
    crop = image.crop((left, top, left + side, top + side))
    return ImageOps.mirror(crop) if rng.random() < 0.5 else crop
