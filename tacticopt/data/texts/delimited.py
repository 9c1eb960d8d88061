"""The rows of a CSV, TSV or plain text file. A delimiter counts only where the file shows it."""

import re
from collections.abc import Collection

from tacticopt.core.errors import InputError
from tacticopt.data.texts.headings import TOP_ROWS
from tacticopt.data.texts.names import (
    SURE_HEADINGS,
    are_surely_headings,
    is_known,
    is_number,
    key_of,
)
from tacticopt.data.texts.quoting import NO_DELIMITER, first_rows, quoted_rows, tabbed_rows
from tacticopt.data.texts.tables import Row, Table, most, usual_width

# The delimiters that a text may hold too.
_MARKS = {",": "commas", ";": "semicolons", "|": "bars"}


def read_delimited(name: str, text: str, asked: Collection[str], is_tsv: bool) -> Table:
    # Excel's own way to name the delimiter.
    if stated := re.match(r'"?sep=([^"\n])"?[,;\t]*(?=\n)', text):
        return _split(name, text[stated.end() :], stated[1])
    splits = {mark: first_rows(text, mark) for mark in ("\t", *_MARKS)}
    if delimiter := _by_headings(splits, asked):
        return _split(name, text, delimiter)
    if is_tsv or most(row.cells[1:] for row in splits["\t"]):
        lines = [row.cells[0].strip() for row in splits["\t"]]
        if not (_has_tabs(text) or _has_heading(lines[:1], asked)):
            _check_no_labels(name, lines)
        return _split(name, text, "\t")
    if not (delimiter := _by_rows(name, splits)):
        _check_one_column(name, splits, asked)
    return _split(name, text, delimiter or NO_DELIMITER)


def read_plain(name: str, text: str, asked: Collection[str]) -> Table:
    """A text on each line, unless it has tabs or headings."""
    # Not `splitlines`, which also splits at characters that a text may hold.
    rows = [Row(at, [line.strip()]) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    lines = [row.cells[0] for row in rows]
    if _has_tabs(text):
        table = _split(name, text, "\t")
        if usual_width(table.rows) == 1:
            at = next(row.number for row in rows if "\t" in row.cells[0])
            raise InputError(
                f"Line {at} of {name} has a tab, as in a table, and most rows have none.",
                "Replace the tabs inside texts with spaces, or give every row all its columns.",
            )
        return table
    if delimiter := _by_headings({mark: first_rows(text, mark) for mark in _MARKS}, asked):
        return _split(name, text, delimiter)
    if lines and (key_of(lines[0]) in SURE_HEADINGS or are_surely_headings(lines[:1], asked)):
        return _split(name, text, "\t")
    _check_no_labels(name, lines)
    return Table(name, rows, [])


def _split(name: str, text: str, delimiter: str) -> Table:
    rows = tabbed_rows(name, text) if delimiter == "\t" else quoted_rows(name, text, delimiter)
    return Table(name, rows)


def _has_tabs(text: str) -> bool:
    """Those that only indent or end a line do not count."""
    return any("\t" in line.strip() for line in text.split("\n"))


def _has_heading(lines: list[str], asked: Collection[str]) -> bool:
    return any(map(is_known, lines)) or are_surely_headings(lines, asked)


def _by_headings(splits: dict[str, list[Row]], asked: Collection[str]) -> str | None:
    for mark, rows in splits.items():
        for at, (_, cells) in enumerate(rows[:TOP_ROWS]):
            names = [cell.strip(' "') for cell in cells]
            # A sentence may list two such words, but the lines below it are not split alike.
            fits = usual_width(rows[at + 1 :] or rows[at:]) > 1
            if cells[1:] and fits and are_surely_headings(names, asked):
                return mark
    return None


def _by_rows(name: str, splits: dict[str, list[Row]]) -> str | None:
    """In a sentence a space follows such a mark, and it sets off no column of numbers."""
    tight = [mark for mark in _MARKS if most(map(_is_tight, splits[mark]))]
    numbered = [mark for mark in _MARKS if _has_numbers(splits[mark])]
    found = [mark for mark in tight if mark in numbered] or tight or numbered
    if found[1:]:
        first, second, *_ = found
        raise InputError(
            f"{name} does not show whether {_MARKS[first]} or {_MARKS[second]} split its columns.",
            f"Give it a first line of headings, like `text{first}label` or `text{second}label`.",
        )
    return found[0] if found else None


def _is_tight(row: Row) -> bool:
    return any(cell[:1].strip() for cell in row.cells[1:])


def _has_numbers(rows: list[Row]) -> bool:
    """In the first or the last column, which stay in place if a text is split too."""
    return any(
        most(row.cells[1:] and is_number(row.cells[at].strip()) for row in rows) for at in (0, -1)
    )


def _check_one_column(name: str, splits: dict[str, list[Row]], asked: Collection[str]) -> None:
    """Below a heading a comma is part of the text. Without one, it may set off a label."""
    for mark, plural in _MARKS.items():
        rows = splits[mark]
        lone = [row.cells[0].strip() for row in rows[:TOP_ROWS] if not row.cells[1:]]
        if not _has_heading(lone, asked) and most(row.cells[1:] for row in rows):
            raise InputError(
                f"{name} does not show whether its {plural} split columns or belong to the texts.",
                f"Give it the heading `text` for one column, or headings like `text{mark}label` "
                "for more.",
            )


def _check_no_labels(name: str, lines: list[str]) -> None:
    if most(line.startswith("__label__") for line in lines):
        raise InputError(
            f"{name} has fastText's labels in front of its texts.",
            "Save it as a table with the headings `text` and `label`.",
        )
    for mark, plural in _MARKS.items():
        label = re.compile(rf"^[-\w]+[{mark}]\S|[{mark}][-\w]+$", re.ASCII)
        if lines[1:] and most(map(label.search, lines)):
            raise InputError(
                f"{name} looks like a table that {plural} split, and has no headings.",
                f"Give it a first line like `text{mark}label`, or `text` if each line is one text.",
            )
