"""Converting an input between the model's type and layout and the engine's."""

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.request import InputType
from tacticopt.core.records.tensors import Array


def to_engine(name: str, array: Array, kind: InputType) -> Array:
    """The nearest values that the engine can be given."""
    if kind.is_pixels:
        return np.ascontiguousarray(np.rint(unscaled(array, kind)).clip(0, 255), np.uint8)
    with np.errstate(over="ignore"):
        narrow = array.astype(kind.dtype)
    if (np.isinf(narrow) != np.isinf(array)).any():
        raise InputError(
            f"Input {name!r} has values beyond FP16's largest, 65504.",
            f"Leave it as it is with --input-type {name}=fp32.",
        )
    return narrow


def to_model(array: Array, kind: InputType, dtype: str) -> Array:
    if kind.is_pixels:
        array = array * np.array(kind.factors, np.float32) + np.array(kind.terms, np.float32)
        array = np.moveaxis(array, -1, -3) if kind.is_transposed else array
    return array.astype(dtype, order="C")


def unscaled(array: Array, kind: InputType) -> Array:
    """The pixels behind a model's input, channels last and not yet rounded."""
    # Before the transposition, since NumPy's loops are slow along an axis of 3.
    shape = (-1, 1, 1) if kind.is_transposed else (-1,)
    factors, terms = (np.array(x, np.float32).reshape(shape) for x in (kind.factors, kind.terms))
    pixels: Array = (np.nan_to_num(array) - terms) / factors
    return np.moveaxis(pixels, -3, -1) if kind.is_transposed else pixels
