"""What people call the columns of a table of texts, and what kind of value a cell holds."""

import re
from collections.abc import Collection, Iterable

from tacticopt.data.labels import HEADINGS

# No one means these as a text, where `content` or `review` may be one.
SURE_HEADINGS = ("text", "texts", "sentence", "sentences")
TEXT_HEADINGS = (*SURE_HEADINGS, "review", "content", "comment", "tweet")
LABEL_HEADINGS = (*HEADINGS, "sentiment", "intent")
ID_HEADINGS = ("id", "idx", "index", "uid", "uuid", "guid")
PAIRS = (
    ("text", "text_pair"),
    ("text", "pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    *(("query", second) for second in ("passage", "document", "text")),
    *(("question", second) for second in ("context", "passage", "sentence", "text")),
)
PAIR_HEADINGS = frozenset(name for pair in PAIRS for name in pair)
_KNOWN = {*TEXT_HEADINGS, *LABEL_HEADINGS, *ID_HEADINGS, *PAIR_HEADINGS}
_NUMBER = re.compile(r"[-+]?(\d+([.,]\d*)?|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)


def key_of(heading: str) -> str:
    """NumPy writes its headings as a comment."""
    return re.sub(r"[\s-]+", "_", heading.removeprefix("# ").strip().casefold())


def is_known(cell: str) -> bool:
    """Whether it is a usual heading, or is made with one, like `review_text`."""
    key = key_of(cell)
    return key in _KNOWN or (cell.isidentifier() and key.endswith(("_text", "_label", "_id")))


def are_surely_headings(cells: Iterable[str], asked: Collection[str]) -> bool:
    """One usual heading may be a text by chance, unlike two, or one that `--column` names."""
    names = {key_of(name) for name in asked if name and not name.isdecimal()}
    found = {key_of(cell): is_known(cell) for cell in cells}
    return sum(found.values()) > 1 or not names.isdisjoint(found)


def is_number(cell: str) -> bool:
    return bool(_NUMBER.fullmatch(cell))
