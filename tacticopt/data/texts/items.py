"""The rows of JSON, of JSON Lines, or of a Python caller's lists and dicts."""

import json
from collections.abc import Iterable, Iterator, Mapping
from itertools import zip_longest
from numbers import Real
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.data.texts.names import is_known
from tacticopt.data.texts.tables import NESTED, Row, Table

_DEEPEST = 4
_EXAMPLE = '{"text": "...", "label": 1}'


def read_json_lines(name: str, text: str) -> Table:
    items = []
    for number, line in enumerate(text.split("\n"), 1):
        try:
            items += [(number, json.loads(line))] if line.strip() else []
        except (RecursionError, ValueError) as error:
            raise InputError(
                f"Line {number} of {name} is not JSON: {getattr(error, 'msg', error)}.",
                f"Write one object on each line, like {_EXAMPLE}. One list of them all goes in a "
                ".json file.",
            ) from error
    return _table(name, items, "line")


def read_items(name: str, content: Any) -> Table:
    items = _items_of(name, content) if isinstance(content, Mapping) else content
    return _table(name, list(enumerate(items, 1)), "item")


def _items_of(name: str, content: Mapping[Any, Any]) -> list[Any]:
    """The rows of each layout that pandas writes, or of a list beside other facts."""
    values = list(content.values())
    lists = [value for value in values if isinstance(value, list | tuple)]
    records = [each for each in lists if each and all(isinstance(x, Mapping) for x in each)]
    if all(isinstance(content.get(key), list) for key in ("columns", "data")):
        keys, rows = content["columns"], content["data"]
        if all(isinstance(row, list) and len(row) == len(keys) for row in rows):
            return [dict(zip(map(str, keys), row, strict=True)) for row in rows]
    elif len(lists) == len(values) and not records:
        return [dict(zip(content, row, strict=True)) for row in zip_longest(*values)]
    elif all(isinstance(value, Mapping) for value in values):
        inner = dict.fromkeys(key for value in values for key in value)
        if _are_named(content) or (_are_numbered(inner) and not _are_named(inner)):
            return [{key: column.get(at) for key, column in content.items()} for at in inner]
        if _are_named(inner) or _are_numbered(content):
            return values
    elif len(records) == len(lists) == 1:
        return list(records[0])
    elif _are_numbered(content):
        return values
    elif not lists and _are_named(content):
        return [content]
    raise InputError(
        f"The keys of {name} do not show where its samples are.",
        f"Give one list of objects like {_EXAMPLE}. From pandas, save with orient='records'.",
    )


def _are_named(keys: Iterable[Any]) -> bool:
    return any(is_known(str(key)) for key in keys)


def _are_numbered(keys: Iterable[Any]) -> bool:
    return all(str(key).isdecimal() for key in keys)


def _table(name: str, items: list[tuple[int, Any]], unit: str) -> Table:
    """Each item is a text, a list of cells, or a dict of them."""
    if not any(isinstance(item, Mapping) for _, item in items):
        listed = ((at, item if isinstance(item, list | tuple) else [item]) for at, item in items)
        return Table(name, [Row(at, list(map(_cell, cells))) for at, cells in listed], [], unit)
    objects = {}
    for number, item in items:
        if not isinstance(item, Mapping):
            raise InputError(
                f"In {name}, {unit} {number} is not an object with keys, as others are.",
                "Write them all alike.",
            )
        objects[number] = dict(_flat(item))
    keys = {
        key: None
        for each in objects.values()
        for key, value in each.items()
        if value is not None and not isinstance(value, Mapping)
    }
    rows = [Row(at, [_cell(each.get(key)) for key in keys]) for at, each in objects.items()]
    return Table(name, rows, list(keys), unit)


def _flat(item: Mapping[Any, Any], above: tuple[str, ...] = ()) -> Iterator[tuple[str, Any]]:
    """The values of an inner object get names like `data.text`."""
    for key, value in item.items():
        path = (*above, str(key))
        is_object = isinstance(value, Mapping)
        yield ".".join(path), NESTED if is_object and len(path) == _DEEPEST else value
        if is_object and len(path) < _DEEPEST:
            yield from _flat(value, path)


def _cell(value: object) -> str:
    # Labelling tools save one class as a list of one.
    if isinstance(value, list | tuple) and len(value) < 2:
        value = value[0] if value else None
    if isinstance(value, str):
        # JSON can spell half of a character, as a text that was cut inside an emoji has.
        return value.encode(errors="replace").decode().replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(int(value))
    if isinstance(value, Real):
        # NaN is pandas' empty cell.
        return "" if str(value) == "nan" else str(value)
    return NESTED if isinstance(value, Iterable) else ""
