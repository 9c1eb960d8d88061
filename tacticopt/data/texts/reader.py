"""Datasets from texts, for a model that takes tokens."""

import os
from collections.abc import Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import Inputs
from tacticopt.data.reading import ColumnsOption, Reading, read_json

if TYPE_CHECKING:
    from tacticopt.data.texts.tables import Table

# How many of a list's items, and how many levels of them, are searched for a text.
_FIRST_ITEMS = 8
_DEEPEST = 6
# Polygraphy spells each array or tensor as a string, in an object that has one of these keys.
_POLYGRAPHY_KEYS = ("array", "polygraphy_class")


def read_texts(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    """For any other model, a text file is a list of pictures."""
    takes_tokens = all(len(s.dims) <= 2 for s in specs) and any("int" in s.dtype for s in specs)
    if not (takes_tokens and (table := _table(source, specs[0].name, reading.columns))):
        if reading.columns:
            raise InputError(
                "--column is for a table of texts, and the inputs are none.",
                "Check the path of --inputs, or leave --column out.",
            )
        return None
    if not reading.processor:
        raise InputError(
            f"There are texts in {table.name}, and nothing says how to tokenize them.",
            "Add --preprocess hf:ID, with the model whose tokenizer this one was trained with.",
        )
    from tacticopt.data.texts.dataset import Texts

    return Texts(table, specs, reading)


def _table(source: Any, input_name: str, columns: ColumnsOption = ()) -> "Table | None":
    if not isinstance(source, str | os.PathLike):
        # NumPy's strings, or a column of pandas'.
        holds_objects = getattr(getattr(source, "dtype", None), "kind", None) in ("O", "U", "T")
        return _of_items("the inputs", source.tolist() if holds_objects else source, input_name)
    path = path_from(Path(), os.fspath(source))
    if not os.path.isfile(path) or path.suffix.lower() in (".npz", ".npy", ".py"):  # noqa: PTH113
        return None
    if path.suffix.lower() == ".json":
        return _of_json(path, input_name)
    # Imported late, since a cached search of saved arrays has no use for them.
    from tacticopt.data.texts.columns import parse_columns
    from tacticopt.data.texts.files import read_table

    return read_table(path, parse_columns(columns).values())


def _of_json(path: Path, input_name: str) -> "Table | None":
    try:
        content = read_json(path)
    except ValueError as error:
        from tacticopt.data.texts.files import read_partial_json

        return read_partial_json(path, (input_name, *_POLYGRAPHY_KEYS), error)
    return _of_items(path.name, [content] if isinstance(content, str) else content, input_name)


def _of_items(name: str, items: Any, input_name: str) -> "Table | None":
    if not (isinstance(items, Mapping | Sequence) and _holds_text(items, input_name)):
        return None
    from tacticopt.data.texts.items import read_items

    return read_items(name, items)


def _holds_text(value: object, input_name: str, depth: int = _DEEPEST) -> bool:
    """Arrays come under the inputs' names, or as Polygraphy spells them."""
    if isinstance(value, str) or not depth:
        return isinstance(value, str)
    if isinstance(value, Mapping):
        if any(key in value for key in (input_name, *_POLYGRAPHY_KEYS)):
            return False
        return any(_holds_text(each, input_name, depth - 1) for each in value.values())
    first = islice(value, _FIRST_ITEMS) if isinstance(value, Sequence) else ()
    return any(_holds_text(each, input_name, depth - 1) for each in first)
