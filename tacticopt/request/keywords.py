"""What each kind of option takes, for the keywords of `tacticopt.search` and for a manifest."""

import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.records.options import OPTIONS, Kind, Option

_SEVERAL = (str, Iterable)
# What each kind takes besides None, and that in words. Its own reader checks the content.
_TAKES: dict[Kind, tuple[tuple[Any, ...], str]] = {
    "text": ((str, Real, Callable), "text"),
    "word": ((str,), "a word"),
    "path": ((str, PathLike, Iterable, Callable), "a path or the data itself"),
    "paths": ((PathLike, *_SEVERAL), "a path or a list of paths"),
    "texts": ((PathLike, *_SEVERAL), "text or a list of texts"),
    "list": (_SEVERAL, "text or a list of texts"),
    "names": (_SEVERAL, "text or a list of names"),
    "integer": ((Integral,), "a whole number"),
    "tolerance": ((str, Real), 'a number, or a percentage like "1%"'),
    "duration": ((str, Real), 'seconds, or a duration like "10m"'),
    "size": ((str, Real), 'a size, like "512MiB"'),
    "version": ((str,), "text"),
    "devices": ((Integral, *_SEVERAL), "a GPU's number or a list of them, like [0, 1]"),
    "shapes": ((str, Mapping), "text, or a dict from each input's name to its shape"),
    "dims": (_SEVERAL, "text, or a dict from each dimension's name to its sizes"),
    "served": (_SEVERAL, "text, a list or a dict"),
    "assignments": ((Callable, *_SEVERAL), "text, a list or a dict"),
}


def checked_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """None means the default."""
    for keyword, kinds in (("name", (str,)), ("store", (str, PathLike))):
        if not isinstance(given[keyword], (*kinds, type(None))):
            raise _refusal(keyword, given[keyword], "text")
    return {**given, **{each.keyword: _checked(each, given[each.keyword]) for each in OPTIONS}}


def _checked(option: Option, value: object) -> object:
    # Inputs may be any object with a length and items, which their readers recognize.
    if option.kind == "switch" or option.keyword == "inputs":
        return value
    if value is None:
        return option.default
    try:
        return of_kind(option.kind, value)
    except InputError:
        raise _refusal(option.keyword, value, _TAKES[option.kind][1]) from None


def of_kind(kind: Kind, value: Any) -> Any:
    """The value, if its type suits the kind. A whole number may be given as text."""
    if kind == "integer" and isinstance(value, str) and re.fullmatch(r"\s*-?\d+\s*", value):
        return int(value)
    types, wanted = _TAKES[kind]
    if not isinstance(value, types):
        raise InputError(f"{value!r} is not {wanted}.", f"Give {wanted}.")
    return int(value) if isinstance(value, Integral) else value


def _refusal(keyword: str, value: object, wanted: str) -> InputError:
    return InputError(f"`{keyword}` cannot be {value!r:.80}.", f"Give {wanted}.")
