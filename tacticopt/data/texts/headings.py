"""Which rows of a table are its title and its headings. A doubtful first row is asked about."""

import re
import shlex
from collections.abc import Callable, Collection, Mapping, Sequence

from tacticopt.core.errors import InputError
from tacticopt.core.text import counted
from tacticopt.data.labels import class_ids, is_blank
from tacticopt.data.texts.names import (
    TEXT_HEADINGS,
    are_surely_headings,
    is_known,
    is_number,
    key_of,
)
from tacticopt.data.texts.tables import Row, Table, usual_width

# The headings are among so many rows, below a title.
TOP_ROWS = 5
_MOST_WORDS = 4


def split_headings(
    table: Table, asked: Collection[str], classes: Mapping[str, int]
) -> tuple[list[str], list[Row]]:
    """The headings, which may be none, and the rows below them, all of one width."""
    headings, rows = table.headings or [], table.rows
    if rows and table.headings is None and (top := _top(table, asked, classes)) is not None:
        headings = rows[top].cells
        # Files that were joined repeat their headings.
        rows = [row for row in rows[top:] if row.cells != headings]
        # R writes no heading over its row names.
        if all(len(cells) == len(headings) + 1 and cells[0].isdecimal() for _, cells in rows):
            headings = ["", *headings]
    if not rows:
        raise table.no_text()
    width = len(headings) or usual_width(rows)
    least = max((at for at, heading in enumerate(headings, 1) if heading), default=width)
    # A short row may be the rest of a text that had a line break and no quotes.
    if odd := next((r for r in rows if any(r.cells[width:]) or len(r.cells) < least), None):
        cure = (
            "Give every row all its columns, and put a text that holds the delimiter or a line "
            "break in quotes. A file with nothing but a text on each line is named .txt."
        )
        raise InputError(
            f"In {table.name}, {table.unit} {odd.number} has {counted(len(odd.cells), 'column')}, "
            f"and the table has {width}.",
            cure if table.headings is None else "Give each text as one string, not as its words.",
        )
    return headings, [Row(at, (cells + [""] * width)[:width]) for at, cells in rows]


def _top(table: Table, asked: Collection[str], classes: Mapping[str, int]) -> int | None:
    """The place of the headings. Only what stands above headings is a title."""
    first = table.rows[:TOP_ROWS]
    if sure := [at for at, row in enumerate(first) if are_surely_headings(row.cells, asked)]:
        # A title may be spelt like the heading that is asked for.
        return max(sure, key=lambda at: sum(map(bool, first[at].cells)))
    is_wide = usual_width(table.rows) > 1
    at = next((at for at, row in enumerate(first) if not (is_wide and _may_be_title(row))), 0)
    if verdict := _are_headings(table.rows[at:], classes):
        return at
    # In one column, nothing tells a title from a text.
    lower = [row for row in first if not is_wide and key_of(row.cells[0]) in TEXT_HEADINGS]
    if lower or verdict is None:
        raise _doubt(table, lower[0] if lower else first[at])
    return None


def _may_be_title(row: Row) -> bool:
    first, *others = row.cells
    return not is_known(first) and (first.startswith("# ") or not any(others))


def _are_headings(rows: Sequence[Row], classes: Mapping[str, int]) -> bool | None:
    """Whether the first row is unlike those below it. None where they do not show it."""
    first = rows[0].cells
    # pandas numbers the columns that have no names, and writes nothing over its index.
    numbers = first if first[0] else first[1:]
    if set(numbers) == set(map(str, range(len(numbers)))):
        return True
    kinds: list[Callable[[str], bool]] = [is_number, lambda x: class_ids([x], classes) != [None]]
    is_named = is_unlike = is_alike = False
    for at, cell in enumerate(first):
        if is_blank(cell):
            continue
        below = {c for _, cells in rows if cells != first for c in cells[at : at + 1]}
        shared = [k for k in kinds if all(k(c) for c in below if not is_blank(c))]
        if all(map(is_blank, below)):
            shared = [is_number] if is_number(cell) else []
        if (cell in below and key_of(cell) != "text") or any(kind(cell) for kind in shared):
            is_alike = True
        else:
            is_named, is_unlike = is_named or is_known(cell), is_unlike or bool(shared)
    are_short = all(len(c.split()) <= _MOST_WORDS and not re.search(r"[.!?。]$", c) for c in first)
    if is_alike:
        return None if is_named or is_unlike else False
    if is_named or (is_unlike and are_short):
        return True
    return None if is_unlike or are_short else False


def _doubt(table: Table, row: Row) -> InputError:
    name = next((cell for cell in row.cells if cell and not is_number(cell)), "NAME")
    example = "`text` and `label`" if row.cells[1:] else "`text`"
    return InputError(
        f"{table.name} does not show whether line {row.number} has headings or a sample.",
        f"For headings, name the text's, as with --column {shlex.quote(f'text={name}')}. "
        f"For a sample, add a first line that heads each column, like {example}.",
    )
