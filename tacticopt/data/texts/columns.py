"""Which columns of a table hold the text, its pair and the label. A doubtful one is asked for."""

import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.text import counted
from tacticopt.data.labels import class_ids, is_blank
from tacticopt.data.reading import ColumnsOption
from tacticopt.data.texts.headings import split_headings
from tacticopt.data.texts.names import (
    ID_HEADINGS,
    LABEL_HEADINGS,
    PAIR_HEADINGS,
    PAIRS,
    TEXT_HEADINGS,
    is_number,
    key_of,
)
from tacticopt.data.texts.tables import NESTED, Row, Table, most

ROLES = ("text", "pair", "label")
_FRACTION = re.compile(r"-?\d*[.,]\d*[1-9]\d*")
# Three words in a row, or a script that has no spaces, unlike a name or a date.
_SENTENCE = re.compile(r"[^\W\d][,;:.!?]? [^\W\d]\S* [^\W\d]|[\u0e00-\u9fff]{5}")
_SPACELESS = re.compile(r"[\u0e00-\u9fff]")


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
    headings, rows = split_headings(table, asked.values(), classes)
    columns = _Columns(table, headings, rows, classes)
    chosen = {role: columns.named(name) for role, name in asked.items() if name}
    if len(set(chosen.values())) < len(chosen):
        raise InputError("--column gives one column two roles.", "Name a column for each.")
    free = [at for at in columns.filled if at not in chosen.values()]
    labels = columns.of_labels(free)
    if "text" not in chosen:
        others = [at for at in range(len(rows[0].cells)) if at not in (*chosen.values(), *labels)]
        found = columns.of_texts(others, "pair" not in asked)
        chosen |= zip(ROLES, found, strict=False)
    if "label" not in asked and wants_labels:
        labels = [at for at in labels if at not in chosen.values()]
        if len(labels) > 1:
            raise columns.doubt("the labels", "label", labels)
        chosen |= zip(["label"], labels, strict=False)
    for role, at in chosen.items():
        columns.check_flat(role, at)
    own = [chosen[role] for role in ("text", "pair") if role in chosen]
    if not (kept := [row for row in rows if all(row.cells[at] for at in own)]):
        raise table.no_text()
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


class _Columns:
    def __init__(
        self, table: Table, headings: list[str], rows: list[Row], classes: Mapping[str, int]
    ) -> None:
        self._table, self._rows, self._classes = table, rows, classes
        self._values = [
            [cell for cell in column if not is_blank(cell)]
            for column in zip(*(row.cells for row in rows), strict=True)
        ]
        # pandas' numbers say nothing about a column.
        self._is_headed = any(heading and not heading.isdecimal() for heading in headings)
        self._headings = headings or [""] * len(self._values)
        self._keys = list(map(key_of, self._headings))
        self.filled = [at for at, values in enumerate(self._values) if values]

    def named(self, name: str) -> int:
        """By its heading, or by its number from 1."""
        found = [at for at, heading in enumerate(self._headings) if heading == name]
        found = found or [at for at, key in enumerate(self._keys) if key == key_of(name)]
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
        if headed := [at for at in whole if self._is_called(at, LABEL_HEADINGS)]:
            return [at for at in headed if self._keys[at] == "label"] or headed
        named = [at for at in whole if None not in class_ids(set(self._values[at]), self._classes)]
        if named:
            # The names may be a model's answers, beside the true classes.
            return [at for at in whole if at in named or self._has_class_ids(at)]
        if self._is_headed or not free[1:]:
            return []
        return [at for at in whole if self._repeats(at) or self._has_class_ids(at)]

    def of_texts(self, free: Sequence[int], may_pair: bool) -> list[int]:
        """One column, or the two of a pair."""
        keys = [self._keys[at].rpartition(".")[2] for at in free]
        pairs = [pair for pair in PAIRS if all(keys.count(key) == 1 for key in pair)]
        if may_pair and len(pairs) == 1:
            return [free[keys.index(key)] for key in pairs[0]]
        unnumbered = [at for at in free if not all(map(is_number, self._values[at]))]
        worded = [at for at in unnumbered if not self._has_ids(at)]
        headed = [at for at in free if self._is_called(at, TEXT_HEADINGS)]
        if headed := [at for at in headed if at in worded or self._keys[at] == "text"]:
            rivals = [at for at in worded if at not in headed and self._may_be_text(at)]
            likely = headed + rivals if may_pair else headed
        else:
            # A Python caller's tuples of two texts are pairs, as a tokenizer takes them.
            if self._table.headings == [] and len(worded) == 2 and may_pair:
                return worded
            # A table's only column may hold anything.
            likely = worded or [at for at in unnumbered if self.filled == [at]]
        if not likely:
            raise self._table.no_text()
        if len(likely) > 1:
            raise self.doubt("the text", "text", sorted(likely))
        return likely

    def check_flat(self, role: str, at: int) -> None:
        if row := next((row for row in self._rows if row.cells[at] == NESTED), None):
            raise InputError(
                f"In {self._table.name}, {self._table.unit} {row.number} has a list or an object "
                f"in {self._shown(at)}, where the {role} should be.",
                "Give each sample one class, or add --column label= to judge without labels."
                if role == "label"
                else "Join each text into one string, or name another column with --column.",
            )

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

    def _is_called(self, at: int, names: Sequence[str]) -> bool:
        """Any part of a name like `data.text` counts."""
        return any(part in names for part in self._keys[at].split("."))

    def _may_be_text(self, at: int) -> bool:
        """Beside a column that is headed as the text."""
        is_label = not set(LABEL_HEADINGS).isdisjoint(re.split(r"[._]", self._keys[at]))
        return self._keys[at] in PAIR_HEADINGS or (self._is_prose(at) and not is_label)

    def _has_ids(self, at: int) -> bool:
        """By its heading, or as single words with digits, which dates are too."""
        values = self._values[at]
        if self._is_called(at, TEXT_HEADINGS):
            return False
        is_headed = re.split(r"[._]", self._keys[at])[-1] in ID_HEADINGS
        return is_headed or all(
            re.search(r"\d", each) and " " not in each and not _SPACELESS.search(each)
            for each in values
        )

    def _has_class_ids(self, at: int) -> bool:
        """A first column that counts the rows has none."""
        values = self._values[at]
        is_index = at == 0 and values == list(map(str, range(len(values))))
        ids = map(str, range(-1, max(2, len(self._classes))))
        return not is_index and set(values) <= set(ids)

    def _repeats(self, at: int) -> bool:
        values = self._values[at]
        are_phrases = most(" " in each for each in values)
        is_text = are_phrases or NESTED in values or self._is_prose(at)
        return len(set(values)) < len(values) and not is_text

    def _is_prose(self, at: int) -> bool:
        return most(map(_SENTENCE.search, self._values[at]))

    def _name(self, at: int) -> str:
        is_own = self._headings[at] and self._headings.count(self._headings[at]) == 1
        return self._headings[at] if is_own else str(at + 1)

    def _shown(self, at: int) -> str:
        name = self._name(at)
        return repr(name) if name == self._headings[at] else f"column {name}"
