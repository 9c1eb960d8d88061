"""Decoding a picture as people see it, with all of its bits.

Pillow keeps only 8 bits in colour. A dataset's deep and transparent pictures are surveyed first.
"""

import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from PIL import Image, ImageFile, ImageOps, UnidentifiedImageError

from tacticopt.core.arrays.streaming import prefetched
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array
from tacticopt.core.text import counted
from tacticopt.data.reading import LONGEST_PICTURE_SIDE

# A drawing that is lighter than this on average would fade on white.
_LIGHT = 191

FULL_16_BITS = 65535
_WHITES = (1, *(2**bits - 1 for bits in (*range(8, 31, 2), 31, 32)))
# Filters push floats a little beyond black and white.
_OVERSHOOT = 0.25
# The share of a picture that stuck pixels may have.
_STUCK = 0.02
_CURE = (
    "Save the pictures with 8 bits, scaled as they were for training, or give the model's own "
    "arrays as --inputs."
)

# Alpha is mostly opaque throughout, and a cached search should not decode every picture to see so.
_MOST_SEARCHED_FOR_A_GROUND = 64

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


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
        pixels = to_uint8(pixels, white or whites.get(pixels.dtype.name, FULL_16_BITS))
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
    mask = Image.fromarray(to_uint8(alpha, int(alpha.max())))
    is_light = np.average(np.asarray(colours.convert("L")), weights=alpha) > _LIGHT
    ground = Image.new("RGB", colours.size, "black" if is_light else "white")
    return Image.composite(colours, ground, mask)


# Damaged metadata does not change the pixels.
warnings.filterwarnings("ignore", message="(?i).*corrupt exif", module="PIL")


# Pictures of more than 8 bits: which value is white, for all of a dataset's pictures at once. A
# file's type does not say, since cameras put 10, 12 or 14 bits into 16, and floats have no range.


class Levels(NamedTuple):
    """The values in one picture."""

    name: str
    dtype: str
    low: float
    high: float
    # The highest value but for stuck pixels.
    bright: float
    # Whether it was scaled from 8 bits to 16, which shows its white however dark it is.
    is_widened: bool
    has_gaps: bool

    @classmethod
    def of(cls, name: str, pixels: Array) -> "Levels":
        values = pixels[np.isfinite(pixels)] if pixels.dtype.kind == "f" else pixels
        low, high = float(values.min()), float(values.max())
        bright = high
        if high == FULL_16_BITS and (stuck := values == high).mean() < _STUCK:
            bright = float(values[~stuck].max())
        is_widened = 0 < high <= FULL_16_BITS and high % 257 == 0 and not (values % 257).any()
        has_gaps = values.size < pixels.size
        return cls(name, pixels.dtype.name, low, high, bright, is_widened, has_gaps)


def white_of(pictures: Sequence[Levels]) -> int:
    """The least usual white that holds all of these pictures, which are of one type."""
    darkest = min(pictures, key=lambda each: each.low)
    brightest = max(pictures, key=lambda each: each.high)
    low, high = darkest.low, brightest.high
    if high <= FULL_16_BITS and all(
        each.is_widened or each.low == each.high == 0 for each in pictures
    ):
        return FULL_16_BITS
    slack = 1 + _OVERSHOOT * brightest.dtype.startswith("float")
    white = next((each for each in _WHITES if high <= slack * each), None)
    if white is None or -low > _OVERSHOOT * max(high, 0) or 0 < high < white / 4:
        raise InputError(
            f"The {brightest.dtype} pictures have values from {low:g} ({darkest.name}) to {high:g} "
            f"({brightest.name}), which does not show what is black and what is white.",
            _CURE,
        )
    black = [each for each in pictures if 0 < each.bright < white / 15 and not each.is_widened]
    if len(black) > 0.75 * len(pictures):
        raise InputError(
            f"{brightest.name} has values up to {high:g}, and with such a white {len(black)} of "
            f"{len(pictures)} pictures would be nearly black, such as {black[0].name}.",
            f"Move away those of another depth. Or: {_CURE}",
        )
    return white


def to_uint8(pixels: Array, white: int) -> Array:
    """A pixel that is NaN gets the picture's mean."""
    scaled = np.clip(pixels.astype(np.float32), 0, white) * (255 / white)
    if (gaps := np.isnan(scaled)).any():
        scaled[gaps] = scaled[~gaps].mean()
    return np.asarray(np.rint(scaled), np.uint8)


@dataclass
class Survey:
    # For each type of deep pixels.
    whites: dict[str, int] = field(default_factory=dict)
    # The choices that shape the pixels, for the fingerprint. Ordinary pictures need none.
    choices: list[str] = field(default_factory=list)
    notices: list[str] = field(default_factory=list)


def survey_pictures(root: Path, names: Iterable[str], threads: int) -> Survey:
    deep, with_alpha = [], []
    for name in names:
        with opened(root / name) as (image, _):
            if is_deep(image) and not declared_white(image):
                deep.append(name)
            if image.has_transparency_data:
                with_alpha.append(name)
    by_type: dict[str, list[Levels]] = defaultdict(list)
    for levels in prefetched(lambda name: _levels(root, name), deep, threads):
        by_type[levels.dtype].append(levels)
    survey = Survey()
    for dtype, pictures in sorted(by_type.items()):
        _add_depth(survey, dtype, pictures)
    searched = with_alpha[:_MOST_SEARCHED_FOR_A_GROUND]
    if clear := next((name for name in searched if _has_clear_ground(root / name)), None):
        survey.choices.append("on a ground")
        survey.notices.append(
            f"Pictures with a transparent ground, such as {clear}, are laid on white, or on black "
            "if they are light."
        )
    return survey


def _add_depth(survey: Survey, dtype: str, pictures: Sequence[Levels]) -> None:
    survey.whites[dtype] = white = white_of(pictures)
    if (dtype, white) != ("uint16", FULL_16_BITS):
        survey.choices.append(f"{dtype} up to {white}")
        survey.notices.append(
            f"White is taken to be {white:,} in {counted(len(pictures), f'{dtype} picture')}, "
            f"whose largest value is {max(each.high for each in pictures):g}."
        )
    if gapped := [each.name for each in pictures if each.has_gaps]:
        survey.notices.append(
            f"NaN or infinite pixels lie in {counted(len(gapped), 'picture')}, such as "
            f"{gapped[0]}. NaN gets the picture's mean, and infinity is clipped."
        )


def _levels(root: Path, name: str) -> Levels:
    with opened(root / name) as (image, file):
        return Levels.of(name, deep_pixels(image, file)[0])


def _has_clear_ground(path: Path) -> bool:
    with opened(path) as (image, file):
        if is_deep(image):
            return has_ground(deep_pixels(image, file)[1])
        return has_ground(np.asarray(image.convert("RGBA").getchannel("A")))


def is_deep(image: ImageFile.ImageFile) -> bool:
    """From the header alone."""
    tags = getattr(image, "tag_v2", {})
    is_wide = 16 in tags.get(_BITS_PER_SAMPLE, ()) or _raw_mode(image).endswith(";16B")
    is_colour = image.mode in ("RGB", "RGBA")
    return image.mode[0] in "IF" or (is_colour and (is_wide or _is_wide_jpeg_2000(image)))


def declared_white(image: ImageFile.ImageFile) -> int | None:
    """Pillow scales a PGM file to 16 bits by the white in its header, if that is another."""
    is_scaled = image.format == "PPM" and image.mode == "I" and _own_white(image) != FULL_16_BITS
    return FULL_16_BITS if is_scaled else None


def deep_pixels(image: ImageFile.ImageFile, file: IO[bytes]) -> tuple[Array, Array | None]:
    """The upright picture's values with an axis for their channels, and its alpha if it has one."""
    tags = getattr(image, "tag_v2", {})
    if image.mode[0] in "IF":
        pixels = _decoded(image)[..., None]
        if image.mode == "I" and image.format != "TIFF":
            pixels = pixels.astype(np.uint16)
        elif image.mode == "I" and tags.get(_SAMPLE_FORMAT, (1,))[0] == 1:
            pixels = pixels.view(np.uint32)
    elif tags.get(_PLANAR_CONFIGURATION) == 2 or image.format == "JPEG2000":
        pixels = _high_bytes(image)
    elif image.tile[0].codec_name == "ppm_plain":
        pixels = _written_out(image, file)
    else:
        pixels = _both_bytes(file, _raw_mode(image))
    if pixels.dtype.kind == "f" and not np.isfinite(pixels).any():
        raise ValueError("every pixel is NaN or infinite")
    if (clear := image.info.get("transparency")) is not None:
        return pixels, (pixels != clear).any(axis=-1)
    return (pixels[..., :3], pixels[..., 3]) if pixels.shape[-1] == 4 else (pixels, None)


def _is_wide_jpeg_2000(image: ImageFile.ImageFile) -> bool:
    """The SIZ segment, which opens the code stream, has the first channel's bits less one."""
    if image.format != "JPEG2000" or image.fp is None:
        return False
    image.fp.seek(0)
    return image.fp.read(1 << 16).partition(b"\xff\x4f\xff\x51")[2][38:39] == b"\x0f"


def _high_bytes(image: ImageFile.ImageFile) -> Array:
    """All that Pillow gives of JPEG 2000 and of compressed planes. Plain planes it garbles."""
    if image.tile[0].codec_name == "raw" or (high := _decoded(image))[..., :3].max() <= 64:
        raise ValueError("Pillow loses its 16-bit colours, in JPEG 2000 or separate planes")
    return np.asarray(high.astype(np.uint16) * 257)


def _written_out(image: ImageFile.ImageFile, file: IO[bytes]) -> Array:
    """A PPM file's values in decimal digits."""
    file.seek(image.tile[0].offset)
    words = re.sub(rb"#[^\r\n]*", b"", file.read()).split()[: 3 * image.width * image.height]
    return np.array(list(map(int, words)), np.uint16).reshape(image.height, image.width, 3)


def _both_bytes(file: IO[bytes], raw_mode: str) -> Array:
    """Told the opposite byte order, Pillow keeps each value's low byte instead of its high one."""
    if raw_mode == "LA;16B":
        return _decoded_as(file, "RGBA").view(">u2")[..., [0, 0, 0, 1]].astype(np.uint16)
    high = _decoded_as(file, raw_mode).astype(np.uint16)
    low = _decoded_as(file, raw_mode[:-1] + _OTHER_ORDER[raw_mode[-1]])
    return np.asarray(high << 8 | low)


def _decoded_as(file: IO[bytes], raw_mode: str) -> Array:
    with Image.open(file) as image:
        if image.tile[0].codec_name == "ppm":
            image.tile = [image.tile[0]._replace(codec_name="raw", args=raw_mode)]
        image.tile = [
            tile._replace(
                args=(raw_mode, *tile.args[1:]) if isinstance(tile.args, tuple) else raw_mode
            )
            for tile in image.tile
        ]
        return _decoded(image)


def _decoded(image: Image.Image) -> Array:
    ImageOps.exif_transpose(image, in_place=True)
    return np.asarray(image)


def _raw_mode(image: ImageFile.ImageFile) -> str:
    """How the file lays out a pixel's bytes."""
    if not image.tile:
        return ""
    codec, _, _, args = image.tile[0]
    if codec in ("ppm", "ppm_plain") and _own_white(image) == FULL_16_BITS:
        return f"{image.mode};16B"
    return str(args[0] if isinstance(args, tuple) else args)


def _own_white(image: ImageFile.ImageFile) -> object:
    args = image.tile[0].args
    return args[-1] if isinstance(args, tuple) else FULL_16_BITS
