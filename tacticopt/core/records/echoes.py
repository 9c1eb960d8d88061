"""The names of an input that is also an output, since TensorRT gives no two tensors one name."""

import mmap
from collections.abc import Iterable
from pathlib import Path

from tacticopt.core.records.tensors import ModelInfo

# TensorRT's parser puts this before the input's name, unless the builder renames the two.
ECHOED_PREFIX = "__"
# Otherwise the input has its own name, and the output's ends in this.
ECHO_SUFFIX = "__passthrough"


def echoed(model: ModelInfo) -> list[str]:
    outputs = {spec.name for spec in model.outputs}
    return [spec.name for spec in model.inputs if spec.name in outputs]


def engine_names(model: ModelInfo, plan: Path) -> dict[str, tuple[str, str]]:
    """For each echoed input, the names of the input and of the output in a TensorRT plan.

    A plan holds its tensors' names as text. No record says which pair a refitted one inherited.
    """
    if not (names := echoed(model)):
        return {}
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
