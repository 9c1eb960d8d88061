"""A table of texts, whatever it was read from."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

from tacticopt.core.errors import InputError

# The cell for a list or an object, which is neither a text nor a class.
NESTED = "\0nested"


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

    def no_text(self) -> InputError:
        return InputError(
            f"There is no text in {self.name}.",
            "Give a text on each line, or a table with a column headed `text`.",
        )


def most(votes: Iterable[object]) -> bool:
    found = list(map(bool, votes))
    return 2 * sum(found) > len(found)


def usual_width(rows: Iterable[Row]) -> int:
    """That of most rows, and the greater of two that are as common."""
    counts = Counter(len(row.cells) for row in rows)
    return max(counts, key=lambda width: (counts[width], width), default=0)
