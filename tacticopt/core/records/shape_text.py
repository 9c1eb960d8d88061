"""Shapes and ranges as the shape options take them, so that what is printed can be pasted back."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence

from tacticopt.core.records.tensors import Shape, ShapeRange, TensorSpec, format_shape

# Minimum, optimum and maximum of one dimension.
Sizes = tuple[int, int, int]

# Beyond this many inputs, as in a decoder with a cache, `--dim` is the readable form.
_MOST_LISTED = 4


def spell_sizes(sizes: Sizes) -> str:
    """As `--dim` takes them."""
    return str(sizes[0]) if sizes[0] == sizes[2] else ":".join(map(str, sizes))


def dim_options(sizes: Mapping[str, Sizes]) -> str:
    return " ".join("--dim " + shlex.quote(f"{n}={spell_sizes(s)}") for n, s in sizes.items())


def shape_options(ranges: Mapping[str, ShapeRange]) -> str:
    """Every input is listed, since a second --shapes replaces the first."""
    is_fixed = all(each.min == each.max for each in ranges.values())
    words = []
    for corner in ("opt",) if is_fixed else ("min", "opt", "max"):
        point = {name: getattr(each, corner) for name, each in ranges.items()}
        words += ["--shapes" if is_fixed else f"--{corner}-shapes", shapes_value(point)]
    return shlex.join(words)


def shapes_value(point: Mapping[str, Shape]) -> str:
    """The value of `--shapes`, before a shell's quoting."""
    return ",".join(f"{_quoted(name)}:{format_shape(shape)}" for name, shape in point.items())


def range_options(inputs: Iterable[TensorSpec], ranges: Mapping[str, ShapeRange]) -> str:
    """The options that ask for these ranges: `--dim` if the dimensions' names can say it all."""
    sizes = _by_dimension(inputs, ranges)
    return dim_options(sizes) if sizes else shape_options(ranges)


def point_options(inputs: Iterable[TensorSpec], point: Mapping[str, Shape]) -> str:
    """The options for one shape of each input, which `search`, `bench` and `profile` all take."""
    ranges = {name: ShapeRange(shape, shape, shape) for name, shape in point.items()}
    return range_options(inputs, ranges) if len(point) > _MOST_LISTED else shape_options(ranges)


def widening_options(
    inputs: Sequence[TensorSpec], ranges: Mapping[str, ShapeRange], point: Mapping[str, Shape]
) -> str | None:
    """The options for ranges that hold `point` too, or None if the model itself cannot take it."""
    wider = {}
    for spec in (each for each in inputs if each.name in ranges):
        own, shape = ranges[spec.name], point.get(spec.name, ranges[spec.name].opt)
        declared = () if spec.holds_shape else zip(spec.dims, shape, strict=False)
        if len(shape) != len(own.opt) or any(isinstance(d, int) and d != n for d, n in declared):
            return None
        low, high = tuple(map(min, own.min, shape)), tuple(map(max, own.max, shape))
        wider[spec.name] = ShapeRange(low, own.opt, high)
    if sizes := _by_dimension(inputs, wider):
        return dim_options(sizes)
    # An engine for pixels may have another layout than the model, which the shape options follow.
    is_moved = any(spec.dtype == "uint8" and len(spec.dims) > 2 for spec in inputs)
    return None if is_moved else shape_options(wider)


def _by_dimension(
    inputs: Iterable[TensorSpec], ranges: Mapping[str, ShapeRange]
) -> dict[str, Sizes] | None:
    """None if a dimension has no name that `--dim` can spell, or two sizes under one name."""
    sizes: dict[str, Sizes] = {}
    for spec in (each for each in inputs if each.name in ranges):
        if spec.holds_shape:
            return None
        own = ranges[spec.name]
        for dim, column in zip(spec.dims, zip(own.min, own.opt, own.max, strict=True), strict=True):
            if isinstance(dim, int):
                continue
            if (
                not dim
                or not _is_bare(dim)
                or "=" in dim
                or sizes.setdefault(dim, column) != column
            ):
                return None
    return sizes


def _is_bare(name: str) -> bool:
    return name == name.strip() and not re.match(r"['\"\u2018\u201c]", name)


def _quoted(name: str) -> str:
    if "," not in name and _is_bare(name):
        return name
    return f"'{name}'" if '"' in name else f'"{name}"'
