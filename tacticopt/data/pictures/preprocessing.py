"""`--preprocess`: from a picture to the model's inputs, or its scaling of a pixel's bytes alone."""

import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Protocol

import numpy as np
from PIL import Image

from tacticopt.core.arrays.checks import conform
from tacticopt.core.arrays.saved_sets import ScaledPixels
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, Shape, TensorSpec, format_shape
from tacticopt.core.serial import digest
from tacticopt.core.user_code import Function, code_sha256, import_function, name_of, running
from tacticopt.data.pictures.listing import PREPROCESS_CHOICES
from tacticopt.data.processor import PictureRecipe, Preprocess, Processor
from tacticopt.data.reading import THINNEST_PICTURE

Size = tuple[int, int]

_IMAGENET_MEAN = np.array([0.485, 0.456, 0.406])
_IMAGENET_STD = np.array([0.229, 0.224, 0.225])
# 224 of 256 pixels.
_IMAGENET_CROP = 0.875
# Beyond so many inputs' worth of pixels, only the part that a crop keeps is resized.
_MOST_CROPPED = 16
_YOLO_GREY = (114, 114, 114)
_BILINEAR = Image.Resampling.BILINEAR
_OWN_CURE = "Give --preprocess module:function, which returns the inputs for one picture."

# Large enough for any usual crop.
_PROBE_SIZE = (1024, 1024)
_GREYS = (0, 255, 64, 150)
_COLOUR = (200, 110, 20)
# In steps of a pixel.
_ROUNDING = 0.25


class Prepared(NamedTuple):
    # One picture's inputs, each with a batch of 1 if the model has a batch.
    inputs: Mapping[str, Array | ScaledPixels]
    # The input's width and height, and where in it the whole picture lies: x, y, width, height.
    size: Size
    placement: tuple[int, int, int, int]


class Preprocessor(Protocol):
    name: str
    # The name, with a hash of the code for a function.
    identity: str
    # Such code may not be safe on threads.
    is_users_code: bool
    # Whether it can prepare a picture before the model's shapes are known.
    has_own_size: bool

    def prepare(self, picture: Image.Image, shapes: Mapping[str, Shape]) -> Prepared: ...


class Frame(NamedTuple):
    """The axes of an input that takes pictures."""

    has_batch: bool
    # None for grey pictures with no such axis.
    channel_axis: int | None
    channels: int
    size: Size

    @classmethod
    def of(cls, shape: Shape) -> "Frame | None":
        if len(shape) == 4:
            axis = next((at for at in (1, 3) if shape[at] in (1, 3)), None)
            if axis is None:
                return None
        elif len(shape) == 3:
            axis = next((at for at in (0, 2) if shape[at] == 3), None)
        else:
            return None
        height, width = [size for at, size in enumerate(shape) if at != axis][-2:]
        has_batch = len(shape) == 4 or axis is None
        return cls(has_batch, axis, 1 if axis is None else shape[axis], (width, height))


def open_preprocessor(given: Preprocess, specs: Sequence[TensorSpec], folder: Path) -> Preprocessor:
    if isinstance(given, Processor):
        return by_recipe(given.name, given.for_pictures(), specs)
    if callable(given):
        return _OwnFunction(name_of(given), given, specs)
    if ":" in (name := str(given).strip()):
        return _OwnFunction(name, import_function(name, "The preprocessing", folder), specs)
    return _BuiltIn(_built_in_name(name), specs)


def by_recipe(name: str, recipe: PictureRecipe, specs: Sequence[TensorSpec]) -> Preprocessor:
    return _ByRecipe(name, recipe, specs)


def built_in_scaling(name: str, channels: int) -> Array:
    """A row of factors and a row of terms, with a column for each channel."""
    mean, std = np.zeros(3), np.ones(3)
    if _built_in_name(name) == "imagenet":
        mean, std = _IMAGENET_MEAN, _IMAGENET_STD
    if channels == 1:
        mean, std = mean.mean(keepdims=True), std.mean(keepdims=True)
    return np.array([1 / (255 * std), -mean / std], np.float32)


def _built_in_name(name: str) -> str:
    if name.lower() not in _SCALED_SIZES:
        raise InputError(f"There is no preprocessing {name!r}.", f"Choose {PREPROCESS_CHOICES}.")
    return name.lower()


def _cropped(picture: Size, size: Size) -> Size:
    return _covering(picture, *(round(side / _IMAGENET_CROP) for side in size))


def _covering(picture: Size, width: int, height: int) -> Size:
    """As torchvision's Resize(256) rounds."""
    if width * picture[1] >= height * picture[0]:
        return width, int(width * picture[1] / picture[0])
    return int(height * picture[0] / picture[1]), height


def _letterboxed(picture: Size, size: Size) -> Size:
    ratio = min(size[0] / picture[0], size[1] / picture[1])
    return max(1, round(picture[0] * ratio)), max(1, round(picture[1] * ratio))


def _resized_crop(
    picture: Image.Image, scaled: Size, corner: Size, size: Size, resample: int
) -> Image.Image:
    """The part of `size` at `corner` of the scaled picture, without making the rest of it."""
    steps = np.divide(picture.size, scaled)
    (left, top), (right, bottom) = corner * steps, np.add(corner, size) * steps
    return picture.resize(size, resample, (left, top, right, bottom))


# The size that a picture is scaled to, before it is centred in the input.
_SCALED_SIZES: dict[str, Callable[[Size, Size], Size]] = {
    "imagenet": _cropped,
    "yolo": _letterboxed,
    "unit": lambda picture, size: size,
}


class _BuiltIn:
    is_users_code = has_own_size = False
    _resample: int = _BILINEAR
    _ground, _is_bgr = _YOLO_GREY, False

    def __init__(self, name: str, specs: Sequence[TensorSpec]) -> None:
        self.name = name
        # Stores hold entries that were judged on a smoothing `yolo`.
        self.identity = "yolo without smoothing" if name == "yolo" else name
        # DETR's `pixel_mask` says which pixels are no padding.
        self._masks = [spec for spec in specs if "mask" in spec.name.lower() and specs[1:]]
        others = [spec for spec in specs if spec not in self._masks]
        if len(others) != 1:
            names = ", ".join(spec.name for spec in specs)
            raise InputError(f"{name} makes one input, but the model takes {names}.", _OWN_CURE)
        (self._spec,) = others

    def prepare(self, picture: Image.Image, shapes: Mapping[str, Shape]) -> Prepared:
        spec, shape = self._spec, shapes[self._spec.name]
        if not (frame := Frame.of(shape)) or not (spec.dtype == "uint8" or "float" in spec.dtype):
            raise InputError(
                f"Input {spec.name!r} ({spec.dtype}, {format_shape(shape)}) does not look like "
                "pictures of 1 or 3 channels.",
                _OWN_CURE,
            )
        scaled = self._scaled_size(picture.size, frame.size)
        left, top = map(self._offset, frame.size, scaled)
        if math.prod(scaled) > _MOST_CROPPED * math.prod(frame.size):
            canvas = _resized_crop(picture, scaled, (-left, -top), frame.size, self._resample)
        else:
            canvas = Image.new("RGB", frame.size, self._ground)
            canvas.paste(self._resized(picture, scaled), (left, top))
        pixels = np.atleast_3d(np.asarray(canvas if frame.channels == 3 else canvas.convert("L")))
        pixels = pixels[..., ::-1] if self._is_bgr else pixels
        is_last = frame.channel_axis == len(shape) - 1
        pixels = (pixels if is_last else np.moveaxis(pixels, -1, 0))[None]
        inputs = {spec.name: self._scaled(pixels, frame, is_last)}
        for mask in self._masks:
            inputs[mask.name] = np.ones((1, *shapes[mask.name][1:]), mask.dtype)
        return Prepared(inputs, frame.size, (left, top, *scaled))

    def _scaled_size(self, picture: Size, size: Size) -> Size:
        return _SCALED_SIZES[self.name](picture, size)

    def _offset(self, side: int, own: int) -> int:
        return round((side - own) / 2) if own > side else (side - own) // 2

    def _scaling(self, channels: int) -> Array:
        return built_in_scaling(self.name, channels)

    def _resized(self, picture: Image.Image, size: Size) -> Image.Image:
        """`resize` smooths as it shrinks, like torchvision. Ultralytics' OpenCV does not."""
        if self.name == "yolo" and max(size) < max(picture.size):
            return picture.transform(size, Image.Transform.EXTENT, (0, 0, *picture.size), _BILINEAR)
        return picture.resize(size, self._resample)

    def _scaled(self, pixels: Array, frame: Frame, is_last: bool) -> Array | ScaledPixels:
        has_both_axes = frame.has_batch and frame.channel_axis is not None
        # A model that takes bytes does its own scaling.
        if self._spec.dtype == "uint8":
            return pixels if has_both_axes else pixels[0]
        scaling = self._scaling(frame.channels)
        # NumPy's loops are slow along an axis of 3, so channels-last scales a whole row at once.
        scaling = scaling[:, None].repeat(frame.size[0], 1) if is_last else scaling[..., None, None]
        packed = ScaledPixels(pixels, scaling)
        if has_both_axes and self._spec.dtype == "float32":
            return packed
        floats = packed.floats().astype(self._spec.dtype)
        return floats if has_both_axes else floats[0]


class _ByRecipe(_BuiltIn):
    """A pretrained model's own. For an input of another size, the crop keeps its share."""

    has_own_size = True

    def __init__(self, name: str, recipe: PictureRecipe, specs: Sequence[TensorSpec]) -> None:
        super().__init__(name, specs)
        self.identity, self._recipe = digest(recipe), recipe
        self._resample, self._ground, self._is_bgr = recipe.resample, (0, 0, 0), recipe.is_bgr

    def prepare(self, picture: Image.Image, shapes: Mapping[str, Shape]) -> Prepared:
        return super().prepare(picture, shapes or self._own_shapes())

    def _own_shapes(self) -> dict[str, Shape]:
        """The processor's sizes, where the model leaves them dynamic."""
        (width, height), channels = self._recipe.size, len(self._recipe.factors)
        is_last = self._spec.dims[-1] in (1, 3)
        own = (1, height, width, channels) if is_last else (1, channels, height, width)
        shapes = {self._spec: own, **dict.fromkeys(self._masks, (1, height, width))}
        return {
            spec.name: tuple(
                dim if isinstance(dim, int) else size
                for dim, size in zip(spec.dims, shape[-len(spec.dims) :], strict=False)
            )
            for spec, shape in shapes.items()
        }

    def _scaled_size(self, picture: Size, size: Size) -> Size:
        sides = zip(size, self._recipe.resized, self._recipe.size, strict=True)
        width, height = (side * resized // own for side, resized, own in sides)
        return _covering(picture, width, height) if self._recipe.keeps_aspect else (width, height)

    def _offset(self, side: int, own: int) -> int:
        return -((own - side) // 2) if self._recipe.rounds_down else super()._offset(side, own)

    def _scaling(self, channels: int) -> Array:
        return np.array(_recipe_scaling(self.name, self._recipe, channels)[:2])


class _OwnFunction:
    is_users_code = has_own_size = True

    def __init__(self, name: str, function: Function, specs: Sequence[TensorSpec]) -> None:
        self.name = name
        self.identity = f"{name} {code_sha256(function, name)}"
        self._function = function
        self._specs = specs

    def prepare(self, picture: Image.Image, shapes: Mapping[str, Shape]) -> Prepared:
        if max(picture.size) > THINNEST_PICTURE * min(picture.size):
            raise InputError(
                f"It is {picture.width} x {picture.height} pixels, and the limit for a function "
                f"of your own is {THINNEST_PICTURE:,} to 1.",
                "Crop or remove it.",
            )
        cure = "It takes a Pillow image, and returns an array, or a dict with one for each input."
        with running(f"the preprocessing {self.name} failed", cure):
            made = self._function(picture)
        specs = self._specs
        given = made if isinstance(made, Mapping) else {specs[0].name: made}
        arrays: Arrays = conform(given, specs)
        for spec in specs:
            if arrays[spec.name].ndim == len(spec.dims) - 1:
                arrays[spec.name] = arrays[spec.name][None]
        frames = (Frame.of(array.shape) for array in arrays.values())
        size = next((frame.size for frame in frames if frame), picture.size)
        # Where the function put the picture is not known, so it is taken to fill the input.
        return Prepared(arrays, size, (0, 0, *size))


class Scaling(NamedTuple):
    factors: Array
    terms: Array
    # Whether the model's first channel is blue.
    is_bgr: bool = False


class Resizing(NamedTuple):
    # "stretch" fills the input. "crop" keeps the aspect ratio, covers the input, and is cut to its
    # centre. "letterbox" keeps it too, fits inside, and is centred on `ground`.
    method: str
    # The share of the resized width and height that the input keeps.
    kept: tuple[float, ...] = (1.0, 1.0)
    filter: int = _BILINEAR
    antialias: bool = True
    ground: tuple[int, ...] | None = None


def resizing_of(given: Preprocess) -> Resizing:
    """Of a built-in preprocessing, or a pretrained model's."""
    if isinstance(given, Processor):
        recipe = given.for_pictures()
        kept = tuple(size / whole for size, whole in zip(recipe.size, recipe.resized, strict=True))
        return Resizing("crop" if recipe.keeps_aspect else "stretch", kept, recipe.resample)
    return {
        "imagenet": Resizing("crop", (_IMAGENET_CROP,) * 2),
        "yolo": Resizing("letterbox", antialias=False, ground=_YOLO_GREY),
        "unit": Resizing("stretch"),
    }[_built_in_name(str(given))]


def _recipe_scaling(name: str, recipe: PictureRecipe, channels: int) -> Scaling:
    if len(recipe.factors) != channels:
        raise InputError(
            f"{name} makes pictures of {len(recipe.factors)} channels, and the model takes "
            f"{channels}.",
            _OWN_CURE,
        )
    factors, terms = np.array([recipe.factors, recipe.terms], np.float32)
    return Scaling(factors, terms, recipe.is_bgr)


def scaling_of(
    given: Preprocess,
    specs: Sequence[TensorSpec],
    folder: Path,
    name: str,
    channel_axis: int | None,
    channels: int,
) -> Scaling:
    """The scaling for the input `name`. A function's is measured, on pictures of one colour."""
    if isinstance(given, Processor):
        return _recipe_scaling(given.name, given.for_pictures(), channels)
    if not callable(given) and ":" not in str(given):
        return Scaling(*built_in_scaling(str(given).strip(), channels))
    preprocessor = open_preprocessor(given, specs, folder)
    colours = [*((grey,) * 3 for grey in _GREYS), _COLOUR]
    made = (preprocessor.prepare(Image.new("RGB", _PROBE_SIZE, each), {}) for each in colours)
    *greys, colour = (_centre(np.asarray(each.inputs[name]), channel_axis) for each in made)
    terms, factors = greys[0], (greys[1] - greys[0]) / 255
    if len(terms) == channels and np.isfinite(factors).all() and factors.all():
        found = (np.array(greys) - terms) / factors
        is_rgb, is_bgr = (
            channels == 3 and np.abs((colour - terms) / factors - order).max() < _ROUNDING
            for order in (_COLOUR, _COLOUR[::-1])
        )
        is_linear = np.abs(found - np.array(_GREYS)[:, None]).max() < _ROUNDING
        if is_linear and (channels == 1 or is_rgb or is_bgr):
            return Scaling(factors.astype(np.float32), terms.astype(np.float32), bool(is_bgr))
    raise InputError(
        f"{preprocessor.name} does more to the pixels of {name!r} than scale and shift each of "
        f"{channels} channels by constants, so the engine cannot do it.",
        "Use --input-type fp16 instead.",
    )


def _centre(array: Array, channel_axis: int | None) -> Array:
    """The channels of the middle pixel, which is neither cropped away nor padding."""
    has_axis = channel_axis is not None and array.ndim >= -channel_axis
    pixels = np.moveaxis(array, channel_axis or -1, -1) if has_axis else array[..., None]
    return np.asarray(pixels[tuple(size // 2 for size in pixels.shape[:-1])], np.float64)
