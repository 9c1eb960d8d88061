"""The rows of a CSV, TSV, JSON Lines or plain text file, or of a Python caller's list."""

import csv
import io
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import zip_longest
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from tacticopt.core.errors import InputError
from tacticopt.data.reading import read_text

TEXT_HEADINGS = ("text", "texts", "sentence", "sentences", "review", "content", "comment")

_DELIMITED = (".csv", ".tsv", ".tab")
_JSON_LINES = (".jsonl", ".ndjson")
_PLAIN = (".txt", ".text")
_UNREAD = (".xlsx", ".xls", ".ods", ".numbers", ".parquet", ".arrow")
_DELIMITERS = "\t;,|"
# One that no text has, for a table of one column.
_NO_DELIMITER = "\x1f"


class Row(NamedTuple):
    # The line on which it begins, or its place in a list.
    number: int
    cells: list[str]


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    # None where the first rows may be a title and headings.
    headings: list[str] | None = None
    # What a row's number counts.
    unit: str = "line"

    @property
    def width(self) -> int:
        """That of most rows."""
        return max(Counter(len(row.cells) for row in self.rows).most_common(1), default=(0, 0))[0]


def read_table(path: Path) -> Table | None:
    """None for another kind of file."""
    if (suffix := path.suffix.lower()) in _UNREAD:
        raise InputError(
            f"Texts are not read from {suffix} files: {path.name}",
            "Save the table as CSV in UTF-8, or as JSON Lines.",
        )
    if suffix not in (*_DELIMITED, *_JSON_LINES, *_PLAIN):
        return None
    # Not `splitlines`, which also splits at characters that a text may hold.
    text = io.StringIO(read_text(path), newline=None).read()
    lines = [Row(at, [line]) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    if suffix in _JSON_LINES:
        return table_of_items(path.name, (_parsed(path, line) for line in lines), "line")
    if suffix in _PLAIN and not all("\t" in line.cells[0].strip() for line in lines):
        return Table(path.name, [Row(at, [line.strip()]) for at, (line,) in lines], [])
    # Below such a heading, a comma is part of the text.
    is_one_column = bool(lines) and lines[0].cells[0].strip('" ').lower() in TEXT_HEADINGS
    delimiters = "" if is_one_column else "\t" if suffix in _PLAIN else _DELIMITERS
    tables = [Table(path.name, _rows(text, each) or []) for each in delimiters]
    if wide := [table for table in tables if table.width > 1]:
        return max(wide, key=lambda t: sum(len(r.cells) == t.width for r in t.rows) / len(t.rows))
    if rows := _rows(text, _NO_DELIMITER):
        return Table(path.name, rows)
    if lines and any(each in lines[0].cells[0] for each in delimiters):
        raise _broken_quotes(path, text, lines[0].cells[0])
    return Table(path.name, [Row(at, [line.strip()]) for at, (line,) in lines])


def _reader(text: str, delimiter: str, quoting: Any = csv.QUOTE_MINIMAL) -> Iterator[Row]:
    reader = csv.reader(
        io.StringIO(text), delimiter=delimiter, quoting=quoting, skipinitialspace=True, strict=True
    )
    last = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(last + 1, [cell.strip() for cell in cells])
            last = reader.line_num
    except csv.Error as error:
        raise csv.Error(f"line {last + 1}: {error}") from error


def _rows(text: str, delimiter: str) -> list[Row] | None:
    """Most programs write TSV with no quoting, so that a text may begin with a quote."""
    for quoting in (csv.QUOTE_MINIMAL, *([csv.QUOTE_NONE] if delimiter == "\t" else [])):
        with suppress(csv.Error):
            return list(_reader(text, delimiter, quoting))
    return None


def _broken_quotes(path: Path, text: str, first_line: str) -> InputError:
    reason = "its rows differ in their number of columns"
    try:
        list(_reader(text, max(_DELIMITERS, key=first_line.count)))
    except csv.Error as error:
        reason = str(error)
    return InputError(
        f"{path.name} cannot be read as a table: {reason}.",
        'Put such a text in quotes, and double each " inside it. A file with nothing but a text '
        "on each line is named .txt.",
    )


def _parsed(path: Path, line: Row) -> tuple[int, Any]:
    try:
        return line.number, json.loads(line.cells[0])
    except (RecursionError, ValueError) as error:
        raise InputError(
            f"Line {line.number} of {path.name} is not JSON: {getattr(error, 'msg', error)}.",
            'Write one object on each line, like {"text": "...", "label": 1}. One list of them all '
            "goes in a .json file.",
        ) from error


def items_of_columns(columns: Mapping[Any, Iterable[Any]]) -> list[dict[Any, Any]]:
    return [dict(zip(columns, row, strict=True)) for row in zip_longest(*columns.values())]


def table_of_items(name: str, numbered: Iterable[tuple[int, Any]], unit: str) -> Table:
    """Each item is a text, a list of cells, or a dict of them."""
    items = list(numbered)
    keys = list({key: None for _, item in items if isinstance(item, Mapping) for key in item})
    rows = []
    for number, item in items:
        if bool(keys) != isinstance(item, Mapping):
            raise InputError(
                f"In {name}, {unit} {number} is not an object with keys, as others are.",
                "Write them all alike.",
            )
        cells = map(item.get, keys) if keys else item if isinstance(item, list | tuple) else [item]
        rows.append(Row(number, list(map(_cell, cells))))
    return Table(name, rows, list(map(str, keys)), unit)


def _cell(value: object) -> str:
    """A list or an object is neither a text nor a class."""
    if isinstance(value, str):
        # JSON can spell half of a character, as a text that was cut inside an emoji has.
        return value.encode(errors="replace").decode().replace("\r\n", "\n").strip()
    if isinstance(value, bool):
        return str(int(value))
    return str(value) if isinstance(value, Real) else ""
