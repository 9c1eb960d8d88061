"""An image processor as a resize, a crop and a scaling, proved on pictures against its library."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from PIL import Image

from tacticopt.core.errors import InputError
from tacticopt.core.extras import import_extra
from tacticopt.core.records.tensors import Array, TensorSpec
from tacticopt.data.pictures.preprocessing import by_recipe
from tacticopt.data.processor import PictureRecipe
from tacticopt.hub.checkpoint import Checkpoint
from tacticopt.hub.libraries import loading

# From a picture to its values, channels first.
_Process = Callable[[Image.Image], Array]

# The first is a camera's frame, and gives the size where each picture has its own.
_PROBE_SIZES = ((640, 480), (333, 500), (427, 301))
# The mean difference in steps of a pixel, since Pillow and torchvision round differently.
_ROUNDING = 0.75


def read_transformers_processor(checkpoint: Checkpoint) -> PictureRecipe:
    import_extra("transformers")
    with loading(checkpoint, "image processor"):
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        processor = AutoImageProcessor.from_pretrained(
            checkpoint.folder, trust_remote_code=checkpoint.is_trusted
        )

        def process(picture: Image.Image) -> Array:
            # Early releases of transformers 5 refuse `return_tensors="np"` beside torchvision.
            return np.asarray(processor(picture)["pixel_values"][0])

        shapes = [process(picture).shape for picture in _probes()]
        size, varies = (shapes[0][-1], shapes[0][-2]), len(set(shapes)) > 1
        resized, keeps_aspect = (size, False) if varies else _resizing(processor, size)
        scale = _setting(processor, "do_rescale", "rescale_factor", 1.0)
        mean = _setting(processor, "do_normalize", "image_mean", 0.0)
        deviation = _setting(processor, "do_normalize", "image_std", 1.0)
        recipe = PictureRecipe(
            size,
            resized,
            keeps_aspect,
            int(_setting(processor, "do_resize", "resample", Image.Resampling.BILINEAR)),
            *_scaling(scale, mean, deviation, shapes[0][0]),
            is_bgr=bool(getattr(processor, "do_flip_channel_order", False)),
            size_varies=varies,
        )
        return _proved(recipe, process, checkpoint)


def read_timm_transform(checkpoint: Checkpoint) -> PictureRecipe:
    timm = import_extra("timm")
    with loading(checkpoint, "transform"):
        own = checkpoint.config.get("pretrained_cfg") or checkpoint.config
        config = timm.data.resolve_data_config(pretrained_cfg=own)
        channels, height, width = config["input_size"]
        recipe = PictureRecipe(
            (width, height),
            tuple(math.floor(side / config["crop_pct"]) for side in (width, height)),
            config["crop_mode"] != "squash",
            int(Image.Resampling[config["interpolation"].upper()]),
            *_scaling(1 / 255, config["mean"], config["std"], channels),
        )
        transform, mode = timm.data.create_transform(**config), "RGB" if channels == 3 else "L"
        return _proved(recipe, lambda each: np.asarray(transform(each.convert(mode))), checkpoint)


def _setting(processor: Any, switch: str, name: str, otherwise: Any) -> Any:
    value = getattr(processor, name, None) if getattr(processor, switch, False) else None
    return otherwise if value is None else value


def _resizing(processor: Any, size: tuple[int, int]) -> tuple[tuple[int, int], bool]:
    """The size before the crop, and whether the picture covers it with its own aspect."""
    stated: Mapping[str, int] = dict(getattr(processor, "size", None) or {})
    if stated.get("width") and stated.get("height"):
        return (stated["width"], stated["height"]), False
    edge = stated.get("shortest_edge") or size[0]
    if type(processor).__name__.startswith("Levit"):
        edge = int(256 / 224 * edge)
    if share := getattr(processor, "crop_pct", None):
        # ConvNeXt's processor crops below 384 pixels, and stretches from there on.
        return ((int(edge / share),) * 2, True) if edge < 384 else (size, False)
    return (edge, edge), True


def _scaling(
    scale: float, mean: Any, deviation: Any, channels: int
) -> tuple[tuple[float, ...], tuple[float, ...]]:
    mean, deviation = (np.broadcast_to(each, channels) for each in (mean, deviation))
    factors, terms = np.array([scale / deviation, -mean / deviation], np.float32).tolist()
    return tuple(factors), tuple(terms)


def _probes() -> list[Image.Image]:
    """Patches of colour, in which a shift by one pixel or another filter shows."""
    random = np.random.default_rng(0)
    patches = Image.fromarray(random.integers(256, size=(40, 40, 3), dtype=np.uint8))
    return [patches.resize(size, Image.Resampling.NEAREST) for size in _PROBE_SIZES]


def _proved(recipe: PictureRecipe, process: _Process, checkpoint: Checkpoint) -> PictureRecipe:
    """Where each picture has its own size, the recipe is tried at that size."""
    cases = [(picture, process(picture)) for picture in _probes()]

    def error(candidate: PictureRecipe, picture: Image.Image, expected: Array) -> float:
        shape = (1, *expected.shape)
        preprocessor = by_recipe("", candidate, [TensorSpec("pixels", "float64", shape)])
        found = np.asarray(preprocessor.prepare(picture, {"pixels": shape}).inputs["pixels"])
        return float(np.abs((found[0] - expected).T / candidate.factors).mean())

    if all(expected.ndim == 3 and len(expected) in (1, 3) for _, expected in cases):
        candidates = (recipe, replace(recipe, rounds_down=True))
        errors = [max(error(candidate, *case) for case in cases) for candidate in candidates]
        if min(errors) <= _ROUNDING:
            return candidates[errors.index(min(errors))]
    raise InputError(
        f"The image processor of {checkpoint.label} does more than resize, crop and scale.",
        "Give --preprocess module:function, with a function that calls it on one picture.",
    )
