"""The keyword arguments of `tacticopt.search`, checked by the kinds of their options."""

import re
from collections.abc import Callable, Iterable, Mapping
from numbers import Integral, Real
from os import PathLike
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.options import OPTIONS, Kind, Option

_SEVERAL = (str, Iterable)
# What each kind takes besides None, and that in words. Its own reader checks the content.
_TAKES: dict[Kind, tuple[tuple[Any, ...], str]] = {
    "text": ((str, Real, Callable), "text"),
    "word": ((str,), "a word"),
    "path": ((str, PathLike, Iterable, Callable), "a path or the data itself"),
    "paths": ((PathLike, *_SEVERAL), "a path or a list of paths"),
    "texts": ((PathLike, *_SEVERAL), "text or a list of texts"),
    "list": (_SEVERAL, "text or a list of texts"),
    "integer": ((Integral,), "a whole number"),
    "tolerance": ((str, Real), "a number or text"),
    "duration": ((str, Real), "seconds or text"),
    "size": ((str, Real), "bytes or text"),
    "version": ((str,), "text"),
    "devices": ((Integral, *_SEVERAL), "a number or a list of numbers"),
    "shapes": ((str, Mapping), "text, or a dict from each input's name to its shape"),
    "dims": (_SEVERAL, "text, or a dict from each dimension's name to its sizes"),
    "served": (_SEVERAL, "text, a list or a dict"),
    "assignments": ((Callable, *_SEVERAL), "text, a list or a dict"),
}


def checked_keywords(given: Mapping[str, Any]) -> dict[str, Any]:
    """None means the default, and a whole number may be given as text."""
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
    if option.kind == "integer" and isinstance(value, str) and re.fullmatch(r"\s*-?\d+\s*", value):
        return int(value)
    types, wanted = _TAKES[option.kind]
    if not isinstance(value, types):
        raise _refusal(option.keyword, value, wanted)
    return int(value) if isinstance(value, Integral) else value


def _refusal(keyword: str, value: object, wanted: str) -> InputError:
    return InputError(f"`{keyword}` cannot be {value!r:.80}.", f"Give {wanted}.")
