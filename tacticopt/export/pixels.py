"""How a picture becomes an engine's input, as data for a program in another language."""

from contextlib import suppress
from typing import Any

from PIL import Image

from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.interface import picture_channels
from tacticopt.core.records.record import Record
from tacticopt.data.pictures.preprocessing import Resizing, resizing_of, scaling_of
from tacticopt.hub.processors import names_processor, recorded_preprocess
from tacticopt.store.store import Store


def describe_pixels(record: Record, store: Store) -> dict[str, dict[str, Any]]:
    """For each input that takes pictures. What only a user's function knows is None."""
    request, described = record.request, {}
    given = recorded_preprocess(request.preprocess, store)
    # A part may begin at inner tensors, which are no pictures whatever their shapes.
    own = {spec.name for spec in record.model.given.inputs if request.preprocess}
    for spec in (spec for spec in record.model.inputs if spec.name in own):
        kind = request.input_types.get(spec.name)
        is_in_engine = bool(kind and kind.is_pixels)
        is_picture = spec.dtype == "uint8" or "float" in spec.dtype
        frame = picture_channels(spec, request.shapes)
        if not (frame and is_picture) or (record.model.inputs[1:] and spec.is_mask):
            continue
        axis, channels = frame
        factors, terms = (kind.factors, kind.terms) if kind and is_in_engine else (None, None)
        order, resizing = None, None
        # A tokenizer has no pixels, and a processor may be neither in this store nor in reach.
        with suppress(TacticoptError):
            if given is not None:
                scaling = scaling_of(given, (), store.root, spec.name, axis, channels)
                factors, terms = scaling.factors.tolist(), scaling.terms.tolist()
                order, resizing = "BGR" if scaling.is_bgr else "RGB", resizing_of(given)
        takes_bytes = is_in_engine or spec.dtype == "uint8"
        described[spec.name] = {
            "layout": "HW" if axis is None else "HWC" if is_in_engine or axis == -1 else "CHW",
            "channels": "grey" if channels == 1 else order,
            "resize": resizing and _resize(resizing),
            "scaled_by": "engine" if takes_bytes else "caller",
            "factors": None if spec.dtype == "uint8" else factors,
            "terms": None if spec.dtype == "uint8" else terms,
        }
    return described


def pixels_notice(record: Record, store: Store) -> str | None:
    """An archive does not hold a pretrained model's image processor."""
    name = record.request.preprocess
    described = describe_pixels(record, store).values() if names_processor(name) else ()
    if all(each["resize"] for each in described):
        return None
    return (
        f"The description does not say how to prepare pictures, since {name} cannot be read here. "
        "Export the entry where it was tuned."
    )


def _resize(resizing: Resizing) -> dict[str, Any]:
    return resizing._asdict() | {"filter": Image.Resampling(resizing.filter).name.lower()}
