"""Which columns of a table hold the text, its pair and the label. A doubtful one is asked for."""

import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.text import counted
from tacticopt.data.labels import HEADINGS, class_ids, is_blank
from tacticopt.data.reading import ColumnsOption
from tacticopt.data.texts.tables import TEXT_HEADINGS, Row, Table

ROLES = ("text", "pair", "label")
_PAIRS = (
    ("text", "text_pair"),
    ("text", "pair"),
    ("text_a", "text_b"),
    ("text1", "text2"),
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    *(("query", second) for second in ("passage", "document", "text")),
    *(("question", second) for second in ("context", "passage", "sentence")),
)
_LABEL_HEADINGS = (*HEADINGS, "sentiment", "intent")
_NUMBER = re.compile(r"[-+]?(\d+[.,]?\d*|[.,]\d+)(e[-+]?\d+)?", re.IGNORECASE)
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
_LONGEST_HEADING = 4
# In a table of one column, a heading may stand below so many lines of a title.
_MOST_TITLES = 4


@dataclass(frozen=True)
class TextSamples:
    # Each is a text or a pair.
    texts: list[tuple[str, ...]]
    # Where each stands, which names it without quoting it.
    places: list[str]
    labels: list[str] | None
    notices: list[str]


def parse_columns(option: ColumnsOption) -> dict[str, str]:
    """`ROLE=NAME` items. A bare name is the text's, and an empty one means that there is none."""
    if isinstance(option, Mapping):
        items = [(str(role), "" if name is None else str(name)) for role, name in option.items()]
    else:
        texts = [option] if isinstance(option, str) else map(str, option)
        items = [text.partition("=")[::2] if "=" in text else ("text", text) for text in texts]
    asked: dict[str, str] = {}
    for given, name in items:
        if (role := given.strip().lower()) not in ROLES:
            raise InputError(f"--column has no role {given!r}.", suggest(given, ROLES))
        if asked.setdefault(role, name.strip()) != name.strip():
            raise InputError(
                f"--column names two columns for the {role}.",
                "For pairs, give --column text=FIRST --column pair=SECOND.",
            )
    return asked


def read_samples(
    table: Table, asked: Mapping[str, str], classes: Mapping[str, int], wants_labels: bool
) -> TextSamples:
    """Without `wants_labels`, a label column counts only if it is asked for."""
    headings, rows = _headed(table, asked.values(), classes)
    columns = _Columns(table, headings, rows, classes)
    chosen = {role: columns.named(name) for role, name in asked.items() if name}
    if len(set(chosen.values())) < len(chosen):
        raise InputError("--column gives one column two roles.", "Name a column for each.")
    free = [at for at in columns.filled if at not in chosen.values()]
    labels = columns.of_labels(free)
    if "text" not in chosen:
        found = columns.of_texts([at for at in free if at not in labels], "pair" not in asked)
        chosen |= zip(ROLES, found, strict=False)
    if "label" not in asked and wants_labels:
        labels = [at for at in labels if at not in chosen.values()]
        if len(labels) > 1:
            raise columns.doubt("the labels", "label", labels)
        chosen |= zip(["label"], labels, strict=False)
    own = [chosen[role] for role in ("text", "pair") if role in chosen]
    if not (kept := [row for row in rows if all(row.cells[at] for at in own)]):
        raise _no_text(table)
    notices = [columns.notice(chosen, len(kept))] if len(columns.filled) > 1 else []
    if blanks := [row.number for row in rows if not all(row.cells[at] for at in own)]:
        notices.append(
            f"Left out of {table.name}, for an empty text: {counted(len(blanks), 'row')}, "
            f"such as {table.unit} {blanks[0]}."
        )
    return TextSamples(
        [tuple(row.cells[at] for at in own) for row in kept],
        [f"{table.unit} {row.number}" for row in kept],
        [row.cells[chosen["label"]] for row in kept] if "label" in chosen else None,
        notices,
    )


def _no_text(table: Table) -> InputError:
    return InputError(
        f"There is no text in {table.name}.",
        "Give a text on each line, or a table with a column headed `text`.",
    )


def _headed(
    table: Table, asked: Iterable[str], classes: Mapping[str, int]
) -> tuple[list[str], list[Row]]:
    """The headings, which may be none, and the rows below them, all of one width."""
    headings, rows = table.headings, table.rows
    if headings is None:
        names = {_key(name) for name in asked if not name.isdecimal()} - {""}
        rows = _below_title(table, {*names, *TEXT_HEADINGS})
        is_headed = bool(rows) and (
            not names.isdisjoint(map(_key, rows[0].cells)) or _looks_like_headings(rows, classes)
        )
        headings = rows[0].cells if is_headed else []
        # Files that were joined repeat their headings.
        rows = [row for row in rows if row.cells != headings]
    if not rows:
        raise _no_text(table)
    # R writes no heading over its row names.
    if table.headings is None and all(len(row.cells) == len(headings) + 1 for row in rows):
        has_row_names = all(row.cells[0].isdecimal() for row in rows)
        headings = ["", *headings] if headings and has_row_names else headings
    width = len(headings) or table.width
    if long := next((row for row in rows if any(row.cells[width:])), None):
        raise InputError(
            f"In {table.name}, {table.unit} {long.number} has {len(long.cells)} columns, and the "
            f"table has {width}.",
            "Put a text that holds the delimiter in quotes. A file with nothing but a text on "
            "each line is named .txt.",
        )
    return headings, [Row(at, (cells + [""] * width)[:width]) for at, cells in rows]


def _below_title(table: Table, known: set[str]) -> list[Row]:
    """A title fills one cell of its row, as does the `sep=;` that Excel reads."""
    rows = table.rows

    def is_top(row: Row) -> bool:
        cells = list(filter(None, row.cells))
        is_known = not known.isdisjoint(map(_key, cells))
        return is_known or (table.width > 1 and len(cells) > 1 and not cells[0].startswith("# "))

    first = next((at for at, row in enumerate(rows[: _MOST_TITLES + 1]) if is_top(row)), 0)
    return rows[first:]


def _looks_like_headings(rows: Sequence[Row], classes: Mapping[str, int]) -> bool:
    """A heading is a short name, and no number, class or value that comes again below."""
    first = rows[0].cells
    below = [row.cells for row in rows if row.cells != first]
    for at, cell in enumerate(first):
        is_value = _NUMBER.fullmatch(cell) or class_ids([cell], classes) != [None]
        is_repeated = any(cells[at : at + 1] == [cell] for cells in below)
        if cell and (is_value or (is_repeated and _key(cell) not in ("text", "label"))):
            return False
    if any(_key(cell) in (*TEXT_HEADINGS, *_LABEL_HEADINGS) for cell in first):
        return True
    longest = _LONGEST_HEADING if len(first) > 1 else 1
    return all(len(c.split()) <= longest and not re.search(r"[.!?。]$", c) for c in first)


def _key(heading: str) -> str:
    return re.sub(r"[\s-]+", "_", heading.strip().casefold())


class _Columns:
    def __init__(
        self, table: Table, headings: list[str], rows: list[Row], classes: Mapping[str, int]
    ) -> None:
        self._table, self._classes = table, classes
        self._values = [
            [cell for cell in column if not is_blank(cell)]
            for column in zip(*(row.cells for row in rows), strict=True)
        ]
        self._is_headed = bool(headings)
        self._headings = headings or [""] * len(self._values)
        self._keys = list(map(_key, self._headings))
        self.filled = [at for at, values in enumerate(self._values) if values]

    def named(self, name: str) -> int:
        """By its heading, or by its number from 1."""
        found = [at for at, heading in enumerate(self._headings) if heading == name]
        found = found or [at for at, key in enumerate(self._keys) if key == _key(name)]
        if len(found) == 1:
            return found[0]
        if found:
            raise InputError(
                f"{self._table.name} has {len(found)} columns {name!r}.",
                f"Give the number of one: {', '.join(str(at + 1) for at in found)}.",
            )
        if name.isdecimal() and 0 < int(name) <= len(self._keys):
            return int(name) - 1
        names = [self._name(at) for at in range(len(self._keys))]
        raise InputError(f"{self._table.name} has no column {name!r}.", suggest(name, names))

    def of_labels(self, free: Sequence[int]) -> list[int]:
        """Scores with fractions, like a similarity, are no classes."""
        whole = [at for at in free if not any(map(_FRACTION.fullmatch, self._values[at]))]
        headed = [at for at in whole if self._keys[at] in _LABEL_HEADINGS]
        named = [at for at in whole if None not in class_ids(set(self._values[at]), self._classes)]
        repeating = [at for at in whole if not self._is_headed and free[1:] and self._repeats(at)]
        return [at for at in headed if self._keys[at] == "label"] or headed or named or repeating

    def of_texts(self, free: Sequence[int], may_pair: bool) -> list[int]:
        """One column, or the two of a pair."""
        keys = [self._keys[at] for at in free]
        for pair in _PAIRS if may_pair else ():
            if all(keys.count(key) == 1 for key in pair):
                return [free[keys.index(key)] for key in pair]
        if keys.count("text") == 1:
            return [free[keys.index("text")]]
        worded = [at for at in free if not all(map(_NUMBER.fullmatch, self._values[at]))]
        likely = [at for at in worded if self._keys[at] in TEXT_HEADINGS or self._is_prose(at)]
        if not (likely := likely or worded):
            raise _no_text(self._table)
        # A Python caller's tuples of two texts are pairs, as a tokenizer takes them.
        is_pair = self._table.headings == [] and len(worded) == 2 and may_pair
        if len(likely) > 1 and not is_pair:
            raise self.doubt("the text", "text", likely)
        return worded if is_pair else likely

    def doubt(self, what: str, role: str, candidates: Sequence[int]) -> InputError:
        first, second, *_ = (self._name(at) for at in candidates)
        other = (
            f"For pairs of texts, add --column {shlex.quote(f'pair={second}')} too."
            if role == "text"
            else "For none, add --column label= instead."
        )
        return InputError(
            f"{self._table.name} does not show which column has {what}: "
            f"{' or '.join(map(self._shown, candidates))}.",
            f"Name it, as with --column {shlex.quote(f'{role}={first}')}. {other}",
        )

    def notice(self, chosen: Mapping[str, int], count: int) -> str:
        noun = "pair" if "pair" in chosen else "text"
        own = " and ".join(self._shown(chosen[r]) for r in ("text", "pair") if r in chosen)
        labels = f"labels from {self._shown(chosen['label'])}" if "label" in chosen else "no labels"
        return (
            f"From {self._table.name}: {counted(count, noun)} from {own}, with {labels}. "
            "--column chooses others."
        )

    def _repeats(self, at: int) -> bool:
        values = self._values[at]
        return len(set(values)) < len(values) and not self._is_prose(at)

    def _is_prose(self, at: int) -> bool:
        """Words with spaces between them, or in a script that has none, unlike ids and dates."""
        values = self._values[at]
        sentences = (re.search(r"[^\W\d]\W*\s+\W*[^\W\d]|[\u0e00-\u9fff]{5}", v) for v in values)
        return 2 * sum(map(bool, sentences)) > len(values)

    def _name(self, at: int) -> str:
        is_own = self._headings[at] and self._headings.count(self._headings[at]) == 1
        return self._headings[at] if is_own else str(at + 1)

    def _shown(self, at: int) -> str:
        name = self._name(at)
        return repr(name) if name == self._headings[at] else f"column {name}"
