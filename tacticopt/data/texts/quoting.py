"""Splitting lines at a known delimiter, where a quote may enclose a cell or belong to a text."""

import csv
import io
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice, starmap

from tacticopt.core.errors import InputError
from tacticopt.data.texts.tables import Row, most, usual_width

# One that no text has, for a table of one column.
NO_DELIMITER = "\x1f"
_SAMPLE = 1000
_SMALL_NUMBER = re.compile(r"-?\d\d?")
_HOW_TO_QUOTE = 'Put each text that holds a " in quotes, and double each " inside it.'


def first_rows(text: str, delimiter: str) -> list[Row]:
    """Enough to judge a delimiter by. Cells keep their spaces, and broken quotes pass."""
    rows: list[Row] = []
    with suppress(csv.Error):
        rows.extend(row for row, _ in islice(_parsed(text, delimiter, strict=False), _SAMPLE))
    return rows


def quoted_rows(name: str, text: str, delimiter: str) -> list[Row]:
    """As in CSV, where a quote at a cell's start always encloses it."""
    try:
        found = list(_parsed(text, delimiter, strict=True))
    except csv.Error as error:
        reason = re.sub(
            r"'.' expected after .*", "a cell goes on after a closing quote", str(error)
        )
        raise InputError(
            f"{name} cannot be read as a table: {reason}.",
            f"{_HOW_TO_QUOTE} A file with nothing but a text on each line is named .txt.",
        ) from error
    if joined := _joined_rows(found, delimiter):
        raise InputError(
            f"In {name}, a quote on line {joined.number} joins lines that look like rows of their "
            "own.",
            f"{_HOW_TO_QUOTE} If they are one text, save the table as JSON Lines.",
        )
    return [_stripped(row) for row, _ in found]


def tabbed_rows(name: str, text: str) -> list[Row]:
    """Spreadsheets and pandas quote TSV as they do CSV, and most other programs quote nothing."""
    with suppress(csv.Error):
        found = list(_parsed(text, "\t", strict=True))
        if not (_joined_rows(found, "\t") or any(_has_bare_quote(*each) for each in found)):
            rows = [_stripped(row) for row, _ in found]
            joined = next((row for row, lines in found if lines[1:]), None)
            if joined and usual_width(rows) == 1:
                raise InputError(
                    f"{name} does not show whether the quote on line {joined.number} joins several "
                    "lines into one text.",
                    "If it does, name the file .csv. If not, name it .txt, with no heading.",
                )
            return rows
    lines = enumerate(text.split("\n"), 1)
    rows = [_stripped(Row(at, line.split("\t"))) for at, line in lines if line.strip()]
    # Such a file is quoted after all, and broken, as by a backslash before a quote.
    if most(any(len(c) > 1 and c[0] == c[-1] == '"' for c in row.cells) for row in rows):
        return quoted_rows(name, text, "\t")
    return rows


def _parsed(text: str, delimiter: str, strict: bool) -> Iterator[tuple[Row, list[str]]]:
    """Each row that is not empty, with the lines that it was read from."""
    # The limit is the whole process's, so it is never lowered.
    csv.field_size_limit(max(csv.field_size_limit(), min(len(text), 2**31 - 1)))
    lines = io.StringIO(text).readlines()
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=strict, strict=strict)
    last = 0
    try:
        for cells in reader:
            if "".join(cells).strip():
                yield Row(last + 1, cells), lines[last : reader.line_num]
            last = reader.line_num
    except csv.Error as error:
        raise csv.Error(f"line {last + 1}: {error}") from error


def _joined_rows(found: list[tuple[Row, list[str]]], delimiter: str) -> Row | None:
    """The first row whose quotes enclose what would be whole rows without them."""
    usual = usual_width(row for row, _ in found if delimiter not in "".join(row.cells))
    values = {each for row, _ in found for each in enumerate(row.cells)}

    def are_labels(at: int, cells: tuple[str, ...]) -> bool:
        return all(c and (_SMALL_NUMBER.fullmatch(c) or (at, c) in values) for c in cells)

    for row, lines in found:
        # In CSV, a doubled quote shows that a program quoted the row.
        inside = "".join(row.cells)
        if delimiter in inside and (delimiter == "\t" or '"' not in inside):
            split = [line.strip("\n").split(delimiter) for line in lines if line.strip()]
            whole = [cells for cells in split if len(cells) == (usual or len(row.cells))]
            if delimiter == "\t" and whole == split:
                return row
            # A text may well have a comma on each of its lines, but hardly a label in one place.
            columns = enumerate(zip(*whole, strict=True))
            if whole[1:] and any(starmap(are_labels, columns)):
                return row
    return None


def _has_bare_quote(row: Row, lines: list[str]) -> bool:
    """A program that quotes doubles each quote in a text."""
    inside = sum(cell.count('"') for cell in row.cells)
    return sum(line.count('"') for line in lines) < 2 * inside


def _stripped(row: Row) -> Row:
    return Row(row.number, [cell.strip() for cell in row.cells])
