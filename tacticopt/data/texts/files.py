"""The table in a file of texts, by the file's suffix."""

import io
import json
import re
from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.data.reading import read_text
from tacticopt.data.texts.delimited import read_delimited, read_plain
from tacticopt.data.texts.items import read_json_lines
from tacticopt.data.texts.tables import Table

_UNREAD = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow")


def read_table(path: Path, asked: Collection[str] = ()) -> Table | None:
    """None for another kind of file. `asked` has the headings that `--column` names."""
    if (suffix := path.suffix.lower()) in _UNREAD:
        raise InputError(
            f"Texts are not read from {suffix} files: {path.name}",
            "Save the table as CSV in UTF-8, or as JSON Lines.",
        )
    if suffix in (".csv", ".tsv", ".tab"):
        return read_delimited(path.name, _text(path), asked, is_tsv=suffix != ".csv")
    if suffix in (".txt", ".text"):
        return read_plain(path.name, _text(path), asked)
    if suffix in (".jsonl", ".ndjson"):
        return read_json_lines(path.name, _text(path))
    return None


def read_partial_json(path: Path, array_keys: Collection[str], error: ValueError) -> Table | None:
    """A .json file that is not one value: JSON Lines, or broken. None if it has arrays."""
    text = _text(path)
    is_worded = re.search(r'\w \w|"text"|": ?"', text)
    if not is_worded or any(f'"{key}"' in text for key in array_keys):
        return None
    with suppress(RecursionError, ValueError):
        json.loads(text.lstrip().partition("\n")[0])
        return read_json_lines(path.name, text)
    raise InputError(
        f"{path.name} is not whole JSON: {error}.",
        'Write one list of objects like {"text": "...", "label": 1}, or one of them on each line.',
    ) from error


def _text(path: Path) -> str:
    """Files that were joined keep a byte-order mark where each began."""
    return io.StringIO(read_text(path), newline=None).read().replace("\n\ufeff", "\n")
