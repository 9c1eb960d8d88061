"""All the bits of a picture that has more than 8, of which Pillow keeps only 8 in colour."""

import re
import sys
from typing import IO

import numpy as np
from PIL import Image, ImageFile, ImageOps

from tacticopt.core.records.tensors import Array
from tacticopt.data.pictures.depth import FULL_16_BITS

_BITS_PER_SAMPLE, _PLANAR_CONFIGURATION, _SAMPLE_FORMAT = 258, 284, 339
_OTHER_ORDER = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}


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
