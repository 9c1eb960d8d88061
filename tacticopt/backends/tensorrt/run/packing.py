"""Converting between an ordinary array and its bytes in one of TensorRT's I/O formats."""

import numpy as np

from tacticopt.core.records.formats import Format
from tacticopt.core.records.tensors import Array, Shape


def pack(array: Array, layout: Format, memory: Array) -> None:
    """Write `array` into `memory`, which is flat and has its type. The padding becomes zeros."""
    padded = layout.padded(array.shape, array.itemsize)
    whole = np.pad(array, [(0, end - size) for size, end in zip(array.shape, padded, strict=True)])
    view = _by_vector(memory, layout, array.shape)
    view[...] = whole.reshape(view.shape)


def unpack(memory: Array, layout: Format, shape: Shape) -> Array:
    whole = _by_vector(memory, layout, shape).reshape(layout.padded(shape, memory.itemsize))
    return np.ascontiguousarray(whole[tuple(map(slice, shape))])


def strides_of(layout: Format, shape: Shape, itemsize: int) -> Shape | None:
    """The strides of an array that already has this format, as a channels-last tensor does."""
    if not layout.is_channels_last or layout.padded(shape, itemsize) != shape:
        return None
    axes = list(range(len(shape)))
    axes.append(axes.pop(layout.axis))
    strides, step = [0] * len(shape), itemsize
    for axis in reversed(axes):
        strides[axis], step = step, step * shape[axis]
    return tuple(strides)


def _by_vector(memory: Array, layout: Format, shape: Shape) -> Array:
    """View the memory as the padded array, with its channels split into two axes."""
    padded = layout.padded(shape, memory.itemsize)
    axis = len(shape) + layout.axis
    width = max(1, padded[axis]) if layout.is_channels_last else layout.vector_for(shape)
    stored = memory.reshape(*padded[:axis], padded[axis] // width, *padded[axis + 1 :], width)
    return np.moveaxis(stored, -1, axis + 1)
