"""Resizing input sets to the served shapes and to the ends of the shape range."""

from collections.abc import Mapping, Sequence

import numpy as np

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Array, Arrays, Shape, ShapeRange, TensorSpec
from tacticopt.data.shapes.dimensions import formulas_of
from tacticopt.data.synthetic import make_inputs

Point = Mapping[str, Shape]


def points_to_time(request: Request) -> list[Point]:
    optimum = {name: shapes.opt for name, shapes in request.shapes.items()}
    return [each.shapes for each in request.served] or [optimum]


def points_to_check(request: Request, specs: Sequence[TensorSpec] = ()) -> list[Point]:
    """Return the shapes at which accuracy is checked.

    Kernels differ by shape, so an engine can be right at its optimum and wrong at an end of its
    range.
    """
    ranges = request.shapes
    points = points_to_time(request)
    points += [{name: getattr(r, end) for name, r in ranges.items()} for end in ("min", "max")]
    if request.served:
        # Where served shapes have their own profiles, this point checks the catch-all profile.
        points.append(_middle(ranges, specs))
    return [point for index, point in enumerate(points) if point not in points[:index]]


def has_shapes(arrays: Arrays, point: Point, specs: Sequence[TensorSpec]) -> bool:
    return all(extent_of(s, arrays[s.name]) == point[s.name] for s in specs if s.name in point)


def set_at(point: Point, specs: Sequence[TensorSpec], like: Arrays | None) -> Arrays:
    """Crop or tile `like` to these shapes, or make a synthetic set if `like` is None."""
    if like is None:
        return make_inputs(specs, {name: ShapeRange(s, s, s) for name, s in point.items()}, 1)[0]
    resized = dict(like)
    for spec in specs:
        if spec.name in point:
            resized[spec.name] = _resized(spec, like[spec.name], point[spec.name])
    return resized


def extent_of(spec: TensorSpec, array: Array) -> Shape:
    return tuple(array.ravel().tolist()) if spec.holds_shape else array.shape


def _resized(spec: TensorSpec, array: Array, shape: Shape) -> Array:
    if spec.holds_shape:
        return np.array(shape, array.dtype).reshape(array.shape)
    if not array.size:
        # An empty cache has nothing to tile, and zeros would hide an engine's errors.
        return set_at({spec.name: shape}, [spec], None)[spec.name]
    return cut_or_repeated(array, shape)


def cut_or_repeated(array: Array, shape: Shape) -> Array:
    for axis, size in enumerate(shape):
        array = array.take(range(size), axis, mode="wrap")
    return array


def _middle(ranges: Mapping[str, ShapeRange], specs: Sequence[TensorSpec]) -> Point:
    point = {
        name: tuple((low + high) // 2 for low, high in zip(each.min, each.max, strict=True))
        for name, each in ranges.items()
    }
    # After rounding, the middle of a sum need not be the sum of the middles.
    opened = [spec for spec in specs if spec.is_dynamic]
    pairs = (pair for spec in opened for pair in zip(spec.dims, point[spec.name], strict=True))
    sizes = {dim: size for dim, size in pairs if isinstance(dim, str)}
    results = {
        text: formula.size(sizes)
        for text, formula in formulas_of(specs).items()
        if sizes.keys() >= set(formula.names)
    }
    for spec in opened:
        axes = zip(spec.dims, point[spec.name], strict=True)
        shape = tuple(results.get(str(dim)) or size for dim, size in axes)
        if ranges[spec.name].contains(shape):
            point[spec.name] = shape
    return point
