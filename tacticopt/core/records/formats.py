"""A tensor as TensorRT holds it: its type, its format, and its two names if it is echoed."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from tacticopt.core.records.request import Target
from tacticopt.core.records.tensors import ModelInfo, Shape

LINEAR = "chw"
_HALF = ("float16",)
# The rows of DLA's formats are aligned to so many bytes on Orin.
_DLA_ROW_BYTES = 64
_FIRST_WITH_INT64 = 10

# TensorRT's parser puts this before the input's name, unless the builder renames the two.
ECHOED_PREFIX = "__"
# Otherwise the input has its own name, and the output's ends in this.
ECHO_SUFFIX = "__passthrough"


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


def engine_dtype(target: Target, dtype: str) -> str:
    """A tensor's type in an engine, which is narrower where TensorRT lacks the model's."""
    if target.backend == "cpu":
        return dtype
    is_old = target.backend == "tensorrt" and int(target.version.split(".")[0]) < _FIRST_WITH_INT64
    return {"float64": "float32", "int64": "int32" if is_old else "int64"}.get(dtype, dtype)


def echoed(model: ModelInfo) -> list[str]:
    outputs = {spec.name for spec in model.outputs}
    return [spec.name for spec in model.inputs if spec.name in outputs]


def engine_names(model: ModelInfo, plan: Path) -> dict[str, tuple[str, str]]:
    """For each echoed input, the names of the input and of the output in a TensorRT plan.

    A plan holds its tensors' names as text. No record says which pair a refitted one inherited.
    """
    if not (names := echoed(model)):
        return {}
    import mmap

    with plan.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        return {
            name: (ECHOED_PREFIX + name, name)
            if data.find(f"{name}{ECHO_SUFFIX}".encode()) < 0
            and data.find(f"{ECHOED_PREFIX}{name}".encode()) >= 0
            else (name, name + ECHO_SUFFIX)
            for name in names
        }


def echo_notice(name: str, given_as: str, returned_as: str) -> str:
    notice = (
        f"{name!r} is both an input and an output, and TensorRT gives no two tensors one name. "
        f"So the engine takes it as {given_as!r}, and returns it as {returned_as!r}."
    )
    cure = " For an engine whose input keeps its name, search again with --force."
    return notice if given_as == name else notice + cure


def graph_notices(names: Iterable[str]) -> list[str]:
    return [echo_notice(name, name, name + ECHO_SUFFIX) for name in names]
