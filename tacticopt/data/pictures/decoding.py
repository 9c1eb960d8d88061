"""Decoding a picture as people see it."""

import warnings
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError


class BrokenPictureError(Exception):
    """The message names the file and says what is wrong with it."""


def open_picture(path: Path) -> Image.Image:
    """The first frame in RGB, turned upright. Alpha is dropped, as training pipelines drop it."""
    try:
        # Given a path, Pillow maps a TIFF into memory, and garbles one that must be turned.
        with path.open("rb") as file, Image.open(file) as image:
            ImageOps.exif_transpose(image, in_place=True)
            return _in_eight_bits(image).convert("RGB")
    except UnidentifiedImageError as error:
        raise BrokenPictureError(f"{path}: it is empty, or no picture inside") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BrokenPictureError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def _in_eight_bits(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips deeper pixels, where they must be scaled."""
    if image.mode == "P":
        return image.convert("RGBA")
    if image.mode[0] not in "IF":
        return image
    pixels = np.asarray(image)
    white = 65535
    if image.mode == "F" or (image.mode == "I" and image.format == "TIFF"):
        # 32 bits say nothing of the range. Filters may overshoot it a little.
        white = next((each for each in (1, 255) if pixels.max() <= 2 * each), white)
    return Image.fromarray(np.rint(np.clip(pixels * (255 / white), 0, 255)).astype(np.uint8))


# Damaged metadata does not change the pixels.
warnings.filterwarnings("ignore", message="(?i).*corrupt exif", module="PIL")
