"""How a module is called: its nested arguments and results, as flat tensors with names."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Shape
from tacticopt.core.serial import from_json, to_json

# In a layout, `{"tensor": NAME}` stands for an input, and `{"constant": VALUE}` for itself.
Layout = dict[str, Any]


class ModuleError(Exception):
    """The module itself does not take these inputs."""


@dataclass(frozen=True)
class DynamicAxis:
    axis: int
    name: str
    low: int
    high: int


@dataclass(frozen=True)
class Input:
    name: str
    # PyTorch's name of the type, and the shape to trace at.
    dtype: str
    shape: Shape
    dynamic_axes: tuple[DynamicAxis, ...] = ()


@dataclass(frozen=True)
class Call:
    """All that a trace needs, so `load` can repeat it with no example."""

    inputs: tuple[Input, ...]
    # The layouts of the positional and of the keyword arguments, as JSON.
    layout: str

    def arguments(self, tensors: tuple[Any, ...]) -> tuple[list[Any], dict[str, Any]]:
        named = {each.name: tensor for each, tensor in zip(self.inputs, tensors, strict=True)}
        positional, keywords = json.loads(self.layout)
        return (
            [_filled(each, named) for each in positional],
            {key: _filled(each, named) for key, each in keywords.items()},
        )

    @classmethod
    def by_place(cls, inputs: Iterable[Input]) -> "Call":
        """With each input as a positional argument."""
        own = tuple(inputs)
        return cls(own, json.dumps([[{"tensor": each.name} for each in own], {}]))

    def to_text(self) -> str:
        return json.dumps(to_json(self))

    @classmethod
    def from_text(cls, text: str) -> "Call":
        return from_json(cls, json.loads(text))


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray) or (hasattr(value, "detach") and hasattr(value, "shape"))


def layout_of(value: Any, name: str, tensors: dict[str, Any]) -> Layout:
    """Describe an argument, and add the tensors in it to `tensors`."""
    if is_tensor(value):
        tensors[name := unique(name, tensors.__contains__)] = value
        return {"tensor": name}
    if isinstance(value, Mapping) and all(isinstance(key, str) for key in value):
        return {"dict": {k: layout_of(each, f"{name}_{k}", tensors) for k, each in value.items()}}
    if isinstance(value, list | tuple):
        items = [layout_of(each, f"{name}_{at}", tensors) for at, each in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, bool | int | float | str | None):
        return {"constant": value}
    raise InputError(
        f"The example for {name!r} is of type {type(value).__name__}, which ONNX cannot take.",
        "Give tensors, numbers, or lists and dicts of them. Make other objects inside the module.",
    )


def _filled(layout: Layout, tensors: Mapping[str, Any]) -> Any:
    ((kind, content),) = layout.items()
    if kind == "dict":
        return {key: _filled(each, tensors) for key, each in content.items()}
    if kind in ("list", "tuple"):
        return (list if kind == "list" else tuple)(_filled(each, tensors) for each in content)
    return tensors[content] if kind == "tensor" else content


def named_results(value: Any, name: str = "") -> Iterator[tuple[str, Any]]:
    """Every leaf of a module's result, under its key, its field or its place."""
    items: list[tuple[Any, Any]]
    if isinstance(value, Mapping):
        items = list(value.items())
    elif is_dataclass(value):
        items = [(each.name, getattr(value, each.name)) for each in fields(value)]
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        items = list(zip(value._fields, value, strict=True))
    elif isinstance(value, list | tuple):
        items, name = list(enumerate(value)), name or "output"
    else:
        yield name or "output", value
        return
    for key, each in items:
        yield from named_results(each, f"{name}_{key}" if name else str(key))


def unique(name: str, is_taken: Callable[[str], bool]) -> str:
    while is_taken(name):
        name += "_"
    return name
