"""Datasets from texts, for a model that takes tokens."""

import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.data.dataset import Inputs
from tacticopt.data.reading import Reading, read_json

if TYPE_CHECKING:
    from tacticopt.data.texts.tables import Table


def read_texts(source: object, specs: Sequence[TensorSpec], reading: Reading) -> Inputs | None:
    """For any other model, a text file is a list of pictures."""
    takes_tokens = all(len(s.dims) <= 2 for s in specs) and any("int" in s.dtype for s in specs)
    if not (takes_tokens and (table := _table(source, specs[0].name))):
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


def _table(source: Any, input_name: str) -> "Table | None":
    if not isinstance(source, str | os.PathLike):
        # NumPy's strings, or a column of pandas'.
        holds_objects = getattr(getattr(source, "dtype", None), "kind", None) in ("O", "U", "T")
        return _of_items("the inputs", source.tolist() if holds_objects else source, input_name)
    path = path_from(Path(), os.fspath(source))
    if not os.path.isfile(path) or path.suffix.lower() in (".npz", ".npy", ".py"):  # noqa: PTH113
        return None
    if path.suffix.lower() == ".json":
        # The reader of arrays says what is wrong with a broken one.
        with suppress(ValueError):
            return _of_items(path.name, read_json(path), input_name)
        return None
    # Imported late, since a cached search of saved arrays has no use for it.
    from tacticopt.data.texts.tables import read_table

    return read_table(path)


def _of_items(name: str, items: Any, input_name: str) -> "Table | None":
    """Texts, tuples or dicts, or a dict of columns. Arrays come under the inputs' names."""
    is_columns = isinstance(items, Mapping) and input_name not in items
    first: Any
    if is_columns and all(isinstance(column, list | tuple) for column in items.values()):
        first = [cell for column in items.values() for cell in column[:1]]
    elif isinstance(items, Sequence) and not isinstance(items, bytes) and items:
        first = items[0] if isinstance(items[0], Mapping | list | tuple) else items[:1]
    else:
        return None
    if isinstance(first, Mapping):
        first = () if input_name in first else first.values()
    if not any(isinstance(cell, str) for cell in first):
        return None
    from tacticopt.data.texts.tables import items_of_columns, table_of_items

    return table_of_items(
        name, enumerate(items_of_columns(items) if is_columns else items, 1), "item"
    )
