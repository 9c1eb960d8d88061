"""Where each element lies in TensorRT's I/O formats, by the subscripts that NVIDIA documents."""

import math
import re

import numpy as np


def subscripts(name, shape, itemsize):
    """An array of `shape` with each element's position in memory."""
    if name == "LINEAR":
        return np.arange(math.prod(shape)).reshape(shape)
    axis = len(shape) - (4 if "DHW" in name else 3)
    batch, channels, width = math.prod(shape[:axis]), shape[axis], shape[-1]
    rows = math.prod(shape[axis + 1 : -1])
    n, c, h, w = np.indices((batch, channels, rows, width))
    vector = int(re.sub(r"\D", "", name) or 1)

    def up(size, multiple):
        return math.ceil(size / multiple) * multiple

    if name == "DLA_LINEAR":
        index, sizes = (n, c, h, w), (batch, channels, rows, up(width, 64 // itemsize))
    elif name == "DLA_HWC4":
        padded = 1 if channels == 1 else 4
        index, sizes = (n, h, w, c), (batch, rows, up(width, 64 // padded // itemsize), padded)
    elif name.startswith("C"):
        index = (n, c // vector, h, w, c % vector)
        sizes = (batch, math.ceil(channels / vector), rows, width, vector)
    else:
        index, sizes = (n, h, w, c), (batch, rows, width, up(channels, vector))
    return np.ravel_multi_index(index, sizes).reshape(shape)
