"""Dataclasses to and from JSON, led by their type hints.

Written here because `load` may depend on nothing but NumPy. Reading ignores unknown fields and
fills missing ones from their defaults, which is what lets a record gain fields.
"""

import dataclasses
import hashlib
import json
import math
import types
from collections.abc import Mapping
from functools import cache
from pathlib import Path
from typing import Any, TypeVar, Union, cast, get_args, get_origin, get_type_hints

T = TypeVar("T")


def to_json(value: object) -> Any:
    """Plain lists, dicts and scalars; NaN and infinity become null."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, list | tuple):
        return [to_json(item) for item in value]
    if isinstance(value, Mapping):
        return {key: to_json(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {f.name: to_json(getattr(value, f.name)) for f in dataclasses.fields(value)}
    return str(value) if isinstance(value, Path) else value


def from_json(kind: type[T], data: object) -> T:
    """The inverse of `to_json`. A null where a float must stand reads as infinity."""
    return cast(T, _read(kind, data))


def digest(value: object) -> str:
    """SHA-256 of the value's canonical JSON."""
    return digest_json(to_json(value))


def digest_json(data: object) -> str:
    """SHA-256 of data that is plain JSON already."""
    text = json.dumps(data, sort_keys=True, separators=(",", ":"))
    return hashlib.sha256(text.encode()).hexdigest()


@cache
def _field_types(kind: Any) -> dict[str, Any] | None:
    is_dataclass = isinstance(kind, type) and dataclasses.is_dataclass(kind)
    return get_type_hints(kind) if is_dataclass else None


@cache
def _parts(kind: Any) -> tuple[Any, tuple[Any, ...]]:
    return get_origin(kind), get_args(kind)


def _read(kind: Any, data: Any) -> Any:
    if kind is str or kind is int:
        return data
    if kind is float:
        return math.inf if data is None else float(data)
    if kind is Path:
        return Path(data)
    origin, arguments = _parts(kind)
    if origin in (Union, types.UnionType):
        options = [option for option in arguments if option is not types.NoneType]
        return _read(options[0], data) if data is not None and len(options) == 1 else data
    if origin is tuple:
        # Fast path: a record's thousands of samples take most of the time of reading it.
        if arguments[0] is float and None not in data:
            return tuple(map(float, data))
        return tuple(_read(arguments[0], item) for item in data)
    if origin is dict:
        return {key: _read(arguments[1], item) for key, item in data.items()}
    if (hints := _field_types(kind)) is not None:
        return kind(**{key: _read(hints[key], item) for key, item in data.items() if key in hints})
    return data
