"""Parsers for manifest values, which are the command line's text or native TOML values."""

import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.records.knobs import format_value
from tacticopt.core.records.options import Kind
from tacticopt.core.text import parse_duration, parse_percentage, parse_size, parse_tolerance
from tacticopt.request.keywords import of_kind
from tacticopt.workers.machines import parse_devices


def _expect(value: Any, kinds: tuple[type, ...], what: str) -> Any:
    if type(value) not in kinds:
        raise InputError(f"{value!r} is not {what}.", f"Give {what}.")
    return value


def text(value: Any) -> str:
    # TOML reads the \n of "models\new.onnx" as a line break.
    if re.search(r"[^,\s][\0\b\t\n\f\r]\w", str(_expect(value, (str,), "text in quotes")).strip()):
        raise InputError(
            f"{value!r} holds a control character.", "Put a path with backslashes in single quotes."
        )
    return str(value).strip()


def path(value: Any) -> str:
    """A non-empty path. An empty path would mean the manifest's own folder."""
    if not (given := text(value)):
        raise InputError("it is empty.", "Give a path, or leave the key out.")
    return given


def version(value: Any) -> str:
    """A version as text or an integer. A float is refused, since TOML reads 10.10 as 10.1."""
    return str(_expect(value, (str, int), 'a version in quotes, like "10.16"'))


def truth(value: Any) -> bool:
    return bool(_expect(value, (bool,), "true or false, without quotes"))


def number(value: Any) -> float:
    with suppress(ValueError):
        value = float(value) if isinstance(value, str) else value
    return float(_expect(value, (int, float), "a number"))


def share(value: Any) -> float:
    if type(value) in (int, float) and 0 <= value < 1:
        return float(value)
    return parse_percentage(_expect(value, (str,), 'a percentage in quotes, like "3%"'))


def texts(value: Any) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list) else [value]))


def comma_list(value: Any) -> str:
    return ",".join(texts(value))


def shapes(value: Any) -> str:
    if isinstance(value, dict):
        return ",".join(f"'{name}':{_joined(sizes, 'x')}" for name, sizes in value.items())
    return comma_list(value)


def assignments(value: Any, joiner: str = ",") -> tuple[str, ...]:
    """`NAME=VALUE` items, or a table of them."""
    if isinstance(value, dict):
        return tuple(f"{name}={_joined(item, joiner)}" for name, item in value.items())
    return texts(value)


def served(value: Any) -> tuple[str, ...]:
    """`SPEC@WEIGHT` items, or a table of weights."""
    if isinstance(value, dict):
        return tuple(f"{spec}@{number(weight)}" for spec, weight in value.items())
    return texts(value)


def table(value: Any) -> dict[str, Any]:
    return dict(_expect(value, (dict,), "a [table]"))


def tables(value: Any) -> list[dict[str, Any]]:
    """`[[models]]` repeated, or `[models.NAME]` for each."""
    if isinstance(value, dict) and all(isinstance(each, dict) for each in value.values()):
        return [{"name": name, **each} for name, each in value.items()]
    return [table(each) for each in _expect(value, (list,), "a [[models]] table for each model")]


def _joined(value: Any, joiner: str) -> str:
    items = value if isinstance(value, list) else [value]
    return joiner.join(
        format_value(_expect(item, (str, int, bool), "text or a whole number")) for item in items
    )


def _as_in_python(kind: Kind, parse: Callable[[Any], Any]) -> Callable[[Any], Any]:
    """For a kind that TOML writes as Python does. Only Python takes `true` for a number."""
    return lambda value: parse(
        of_kind(kind, _expect(value, (str, int, float, list), "a number or text"))
    )


BY_KIND: dict[Kind, Callable[[Any], Any]] = {
    "text": text,
    "word": lambda value: text(value).lower(),
    "path": path,
    "paths": texts,
    "texts": texts,
    "list": comma_list,
    "names": lambda value: texts(value) if isinstance(value, list) else text(value),
    "switch": truth,
    "integer": _as_in_python("integer", int),
    "tolerance": _as_in_python("tolerance", parse_tolerance),
    "duration": _as_in_python("duration", parse_duration),
    "size": _as_in_python("size", lambda value: parse_size(str(value))),
    "version": version,
    "devices": _as_in_python("devices", parse_devices),
    "shapes": shapes,
    "dims": lambda value: assignments(value, ":"),
    "served": served,
    "assignments": assignments,
}
