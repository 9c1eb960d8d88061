"""Inputs with given dimensions, and their resolved ranges."""

from tacticopt.core.records.tensors import ShapeRange, TensorSpec
from tacticopt.data.shapes.resolve import ShapeOptions, resolve_shapes


def spec(name, *dims):
    return TensorSpec(name, "float32", dims)


def fixed(*shape):
    return ShapeRange(shape, shape, shape)


def ranges(inputs, samples=(), **options):
    return resolve_shapes(inputs, ShapeOptions(**options), samples)[0]
