"""Checking and converting the arrays that go into an engine."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.commands import widening_options
from tacticopt.core.records.input_types import to_model
from tacticopt.core.records.interface import PixelSpec
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    DeviceView,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
    format_shape,
)


def convert(name: str, array: Array, dtype: DTypeLike) -> Array:
    """Cast the array, provided that nothing but float rounding is lost."""
    wanted = np.dtype(dtype)
    if array.dtype == wanted:
        return array
    kinds = array.dtype.kind + wanted.kind
    # Integers are never cast to floats: such inputs are mostly unscaled pixels.
    if kinds == "ff" or (kinds[0] in "fiub" and kinds[1] in "iub"):
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(wanted)
        kept = np.isinf(converted) == np.isinf(array) if kinds == "ff" else converted == array
        if np.all(kept):
            return converted
        raise InputError(
            f"Input {name!r} has values that do not fit {wanted.name}.",
            "Scale, round or clip them first.",
        )
    raise InputError(
        f"Input {name!r} is {array.dtype.name}, but the model takes {wanted.name}.",
        f"If that is what you mean, convert it with .astype(np.{wanted.name}).",
    )


def conform(arrays: Mapping[str, ArrayLike], specs: Sequence[TensorSpec]) -> Arrays:
    """Return exactly the model's inputs, in the model's order and types."""
    check_names(arrays, specs)
    return {s.name: _conformed(s, as_array(f"Input {s.name!r}", arrays[s.name])) for s in specs}


def _conformed(spec: TensorSpec, array: Array) -> Array:
    if not (isinstance(spec, PixelSpec) and array.dtype == np.uint8):
        return convert(spec.name, array, spec.dtype)
    kind, channels = spec.pixels, len(spec.pixels.factors)
    if (kind.is_transposed or channels > 1) and (array.ndim < 3 or array.shape[-1] != channels):
        raise InputError(
            f"Input {spec.name!r} is uint8 of shape {format_shape(array.shape)}, but the engine "
            f"takes pixels in HWC, with {channels} as the last size.",
            "Transpose it, or give the floats that the model takes.",
        )
    return to_model(array, kind, spec.dtype)


def as_array(what: str, given: Any) -> Array:
    """An array of numbers, from anything that NumPy takes or a PyTorch tensor on any device."""
    try:
        array = np.asarray(given.detach().cpu() if hasattr(given, "detach") else given)
    except (RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"{what} is not an array: {error}", "Give a NumPy array.") from error
    if array.dtype.kind in "OSU":
        raise InputError(f"{what} is not an array of numbers.", "Give a NumPy array.")
    return array


def check_names(arrays: Mapping[str, object], specs: Sequence[TensorSpec]) -> None:
    names = [spec.name for spec in specs]
    for name in arrays:
        if name not in names:
            raise InputError(f"The model has no input {name!r}.", suggest(str(name), names))
    for name in names:
        if name not in arrays:
            raise InputError(f"Input {name!r} is missing.", f"Give all of: {', '.join(names)}.")


def check_shapes(
    arrays: Mapping[str, Array | DeviceView],
    specs: Sequence[TensorSpec],
    ranges: dict[str, ShapeRange],
) -> None:
    for spec in specs:
        array = arrays[spec.name]
        checks = [("shape", array.shape, accepted_range(spec, ranges))]
        if spec.holds_shape and spec.name in ranges and isinstance(array, np.ndarray):
            checks.append(("values", tuple(array.ravel().tolist()), ranges[spec.name]))
        for what, found, accepted in checks:
            if not accepted.contains(found):
                raise InputError(
                    f"Input {spec.name!r} has the {what} {format_shape(found)}, "
                    f"but the engine takes {accepted}.",
                    _cure(spec, found, arrays, specs, ranges),
                )


def _cure(
    refused: TensorSpec,
    found: Shape,
    arrays: Mapping[str, Array | DeviceView],
    specs: Sequence[TensorSpec],
    ranges: dict[str, ShapeRange],
) -> str:
    point = {spec.name: tuple(arrays[spec.name].shape) for spec in specs if not spec.holds_shape}
    declared = () if refused.holds_shape else zip(refused.dims, found, strict=False)
    is_possible = refused.name in ranges and len(found) == len(ranges[refused.name].opt)
    if not is_possible or any(isinstance(dim, int) and dim != size for dim, size in declared):
        return "Change the array."
    if options := widening_options(specs, ranges, point | {refused.name: found}):
        return f"Change the array, or search for a wider range, with these shape options: {options}"
    return "Change the array, or search with --min-shapes and --max-shapes that hold it."
