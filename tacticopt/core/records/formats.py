"""TensorRT's I/O formats: how each lays a tensor out in memory."""

from typing import NamedTuple

from tacticopt.core.records.tensors import Shape

LINEAR = "chw"
_HALF = ("float16",)
# The rows of DLA's formats are aligned to so many bytes on Orin.
_DLA_ROW_BYTES = 64


class Format(NamedTuple):
    # The channels' axis, counted from the end.
    axis: int
    # The channels are padded to a multiple of this.
    vector: int
    # Whether all channels of a position are adjacent, or only those of one vector.
    is_channels_last: bool
    dtypes: tuple[str, ...]
    row_bytes: int = 0

    def padded(self, shape: Shape, itemsize: int) -> Shape:
        sizes, vector = list(shape), self.vector_for(shape)
        sizes[self.axis] += -sizes[self.axis] % vector
        sizes[-1] += -sizes[-1] % max(1, self.row_bytes // (vector * itemsize))
        return tuple(sizes)

    def vector_for(self, shape: Shape) -> int:
        # DLA's picture format leaves a grey picture's one channel as it is.
        return 1 if self.row_bytes and shape[self.axis] == 1 else self.vector


# By trtexec's words, which are the names of `trt.TensorFormat` in lower case.
FORMATS = {
    "chw2": Format(-3, 2, False, _HALF),
    "chw4": Format(-3, 4, False, _HALF),
    "chw16": Format(-3, 16, False, _HALF),
    "chw32": Format(-3, 32, False, ("float16", "float32")),
    "cdhw32": Format(-4, 32, False, _HALF),
    "hwc": Format(-3, 1, True, ("float32",)),
    "hwc8": Format(-3, 8, True, _HALF),
    "hwc16": Format(-3, 16, True, _HALF),
    "dhwc": Format(-4, 1, True, ("float32",)),
    "dhwc8": Format(-4, 8, True, _HALF),
    "dla_linear": Format(-3, 1, False, _HALF, _DLA_ROW_BYTES),
    "dla_hwc4": Format(-3, 4, True, _HALF, _DLA_ROW_BYTES),
}
