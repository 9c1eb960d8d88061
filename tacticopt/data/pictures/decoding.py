"""Decoding a picture as people see it."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from tacticopt.core.records.tensors import Array
from tacticopt.data.pictures.deep_pixels import declared_white, deep_pixels, is_deep
from tacticopt.data.pictures.depth import FULL_16_BITS, in_eight_bits
from tacticopt.data.reading import LONGEST_PICTURE_SIDE

# A drawing that is lighter than this on average would fade on white.
_LIGHT = 191


class BrokenPictureError(Exception):
    """The message names the file and says what is wrong with it."""


def open_picture(path: Path, whites: Mapping[str, int]) -> Image.Image:
    """The first frame in RGB, turned upright. `whites` has one for each type of deep pixels."""
    with opened(path) as (image, file):
        if not is_deep(image):
            ImageOps.exif_transpose(image, in_place=True)
            return _flattened(image)
        white = declared_white(image)
        pixels, alpha = deep_pixels(image, file)
        pixels = in_eight_bits(pixels, white or whites.get(pixels.dtype.name, FULL_16_BITS))
        colours = Image.fromarray(pixels[..., 0] if pixels.shape[-1] == 1 else pixels)
        return _on_a_ground(colours.convert("RGB"), alpha)


@contextmanager
def opened(path: Path) -> Iterator[tuple[ImageFile.ImageFile, IO[bytes]]]:
    """A picture of which only the header has been read, and its file."""
    try:
        # Given a path, Pillow maps a TIFF into memory, and garbles one that must be turned.
        with path.open("rb") as file, Image.open(file) as image:
            if max(image.size) > LONGEST_PICTURE_SIDE:
                raise ValueError(
                    f"it is {image.width} x {image.height} pixels, and the limit for a side is "
                    f"{LONGEST_PICTURE_SIDE:,}"
                )
            yield image, file
    except UnidentifiedImageError as error:
        is_tiff = path.suffix.lower() in (".tif", ".tiff")
        other = ", or of a kind that Pillow cannot read, such as colour in floats" * is_tiff
        raise BrokenPictureError(f"{path}: it is empty, or no picture inside{other}") from error
    except Exception as error:  # each of Pillow's decoders has errors of its own
        raise BrokenPictureError(f"{path}: {getattr(error, 'strerror', None) or error}") from error


def has_ground(alpha: Array | None) -> bool:
    """Alpha that is the same everywhere draws nothing."""
    return alpha is not None and bool(alpha.min() < alpha.max())


def _flattened(image: Image.Image) -> Image.Image:
    if not image.has_transparency_data:
        return image.convert("RGB")
    whole = image.convert("RGBA")
    return _on_a_ground(whole.convert("RGB"), np.asarray(whole.getchannel("A")))


def _on_a_ground(colours: Image.Image, alpha: Array | None) -> Image.Image:
    """On white, or on black if the drawing is light. What a clear pixel hides is mostly black."""
    if alpha is None or not has_ground(alpha):
        return colours
    mask = Image.fromarray(in_eight_bits(alpha, int(alpha.max())))
    is_light = np.average(np.asarray(colours.convert("L")), weights=alpha) > _LIGHT
    ground = Image.new("RGB", colours.size, "black" if is_light else "white")
    return Image.composite(colours, ground, mask)


# Damaged metadata does not change the pixels.
warnings.filterwarnings("ignore", message="(?i).*corrupt exif", module="PIL")
