"""Reading `--labels FILE`: a table, a list in order, a list of class names, or COCO's JSON.

Class names that the model does not give are numbered in sorted order, so a misspelt one, which
shifts the others, is looked for.
"""

import csv
import os
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from statistics import median
from typing import Any, cast

import numpy as np

from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.files import StrPath, existing_file
from tacticopt.core.records.tensors import Array, format_shape
from tacticopt.core.text import counted
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.pictures.listing import is_picture
from tacticopt.data.reading import LabelsOption, read_json, read_text

FORMS = (
    "Give lines like `cat.jpg,281`, one class id a line in the samples' order, a JSON object or "
    "list or an .npy file of the same, or COCO's JSON."
)
HEADINGS = ("label", "labels", "class", "class_id", "target", "category", "category_id", "y")
_UNREAD = (".npz", ".pt", ".pth", ".pkl", ".pickle", ".mat", ".h5", ".parquet", ".xls", ".xlsx")
# How pandas, R and spreadsheets write an empty cell, in lower case.
_BLANKS = ("", "nan", "na", "<na>", "n/a", "#n/a", "null", "?")

_CURE = (
    "Spell each class one way, since an extra one shifts the numbers of the others. If they are "
    "two classes, give --labels with class ids."
)
# Each slip makes a name at least so many times rarer than its class, and than the usual class.
_RARER = 3
# Shorter words are often one letter apart, like cat and car.
_SHORTEST_DISTINCT = 4
_SHORTEST_WITH_TWO_SLIPS = 7
_LONGEST_SHOWN = 60
_NONE = ("", 0, 0)


@dataclass(frozen=True)
class LabelFile:
    path: Path
    # The cells of each line that is not empty.
    rows: list[list[str]] = field(default_factory=list)
    coco: dict[str, Any] | None = None
    # An array with several labels in each row, such as maps or transcripts.
    stack: Array | None = None
    # The id of each of the model's class names, if it has any.
    classes: Mapping[str, int] = field(default_factory=dict)

    @property
    def has_names(self) -> bool:
        """The first row may be a heading."""
        return any(_as_id(row[-1]) is None for row in self.rows[1:])

    def error(self, what: str, cure: str = FORMS) -> InputError:
        return InputError(f"{self.path.name} {what}.", cure)

    def in_order(self, count: int) -> tuple[Array, list[str]]:
        """One label for each sample, below a heading if there is one, and notices."""
        if self.stack is not None:
            if self.stack.size != count:
                raise self.error(
                    f"has labels of the shape {format_shape(self.stack.shape)} for {count} samples",
                    "Give one class for each sample. Maps and transcripts need one row for each, "
                    "and arrays as --inputs.",
                )
            return self.as_ids(list(map(str, self.stack.ravel().tolist())))
        if self.coco or any(len(row) != 1 for row in self.rows):
            raise self.error("names none of the samples, and is not a list of labels")
        labels = [row[0] for row in self.rows]
        if len(labels) == count + 1 and _as_id(labels[0]) is None:
            del labels[0]
        if len(labels) != count:
            raise self.error(f"has {len(labels)} labels for {count} samples")
        return self.as_ids(labels)

    def as_ids(self, labels: Sequence[str], places: Sequence[str] = ()) -> tuple[Array, list[str]]:
        """Names that the model does not give are numbered in sorted order. Also returns notices."""
        named = class_ids(labels, self.classes)
        if blanks := [at for at, x in enumerate(labels) if is_blank(x) and named[at] is None]:
            place = places[blanks[0]] if places else f"number {blanks[0] + 1}"
            raise self.error(
                f"has no label for {counted(len(blanks), 'sample')}, such as {place}",
                "Give each a class id, or -1 for one that is not to count.",
            )
        ids = [_as_id(label) for label in labels]
        if applies_to(labels, self.classes):
            ids = model_ids(labels, self.classes)
            if None in ids:
                label = labels[ids.index(None)][:_LONGEST_SHOWN]
                raise self.error(
                    f"has the label {label!r}, which is none of the model's classes",
                    f"{suggest(label, self.classes)} Or give class ids throughout.",
                )
        if all(each is None for each in ids) and all(re.search(r"[^\W\d]", x) for x in labels):
            if len(labels) > 1 and len(set(labels)) == 1:
                raise self.error(
                    f"gives every sample the label {labels[0]!r}, which shows no class's number",
                    "Give class ids, in a column headed `label`.",
                )
            notices = check_spelling(labels, self.path.name)
            names = [label.strip() for label in labels]
            return np.unique(names, return_inverse=True)[1].astype(np.int64), notices
        if None in ids:
            raise self.error(f"has the label {labels[ids.index(None)]!r}, which is no class id")
        return np.array(ids, np.int64), []


def read_label_file(given: LabelsOption) -> LabelFile:
    is_path = isinstance(given, str | os.PathLike)
    path = existing_file(cast(StrPath, given), "file of labels") if is_path else Path("`labels`")
    try:
        if isinstance(given, np.ndarray) and _is_stack(given):
            return LabelFile(path, stack=given)
        if not is_path:
            return _from_json(
                path, given if isinstance(given, dict) else np.ravel(cast(Any, given)).tolist()
            )
        if path.suffix.lower() in _UNREAD:
            raise InputError(f"Labels are not read from {path.suffix} files: {path.name}", FORMS)
        if path.suffix.lower() == ".npy":
            if _is_stack(array := np.load(path)):
                return LabelFile(path, stack=array)
            return LabelFile(path, [[str(label)] for label in array.ravel().tolist()])
        if path.suffix.lower() == ".json":
            return _from_json(path, read_json(path))
        return LabelFile(path, table_of(text_lines(read_text(path))))
    except (csv.Error, EOFError, ValueError) as error:
        raise InputError(f"{path.name} cannot be read: {error}", FORMS) from error


def with_labels(dataset: Dataset, file: LabelFile) -> tuple[Iterator[Batch], list[str]]:
    """Give each row of each batch the file's next label. Also returns notices."""
    sizes = [(next(iter(batch.inputs.values())).shape or (1,))[0] for batch in dataset]
    if file.stack is not None and len(file.stack) == sum(sizes):
        ids, notices = file.stack, list[str]()
    else:
        ids, notices = file.in_order(sum(sizes))
    pairs = zip(dataset, np.split(ids, np.cumsum(sizes)[:-1]), strict=True)
    return (Batch(batch.inputs, {CLASS: labels}) for batch, labels in pairs), notices


def class_ids(labels: Iterable[str], classes: Mapping[str, int]) -> list[int | None]:
    """By the model's class names, in any case and spacing. None for a label that is not one."""
    if not classes:
        return [None for _ in labels]
    keyed = {_key(name): at for name, at in classes.items()}
    return [classes[label] if label in classes else keyed.get(_key(label)) for label in labels]


def applies_to(labels: Iterable[str], classes: Mapping[str, int]) -> bool:
    """LABEL_0 and so on stand in for names that were not saved, so the labels may have those."""
    are_names = any(name != f"LABEL_{at}" for name, at in classes.items())
    return are_names or any(each is not None for each in class_ids(labels, classes))


def model_ids(labels: Sequence[str], classes: Mapping[str, int]) -> list[int | None]:
    """Each label as one of the model's names, or else as an id. None for one that is neither."""
    pairs = list(zip(class_ids(labels, classes), map(_as_id, labels), strict=True))
    if all(None in pair or pair[0] == pair[1] for pair in pairs):
        return [number if named is None else named for named, number in pairs]
    # A number names another class than it counts, as in ratings from 1, so all are read one way.
    # A negative one that is no name marks a sample with no class, and says nothing of the others.
    by_name = [number if named is None and (number or 0) < 0 else named for named, number in pairs]
    highest = max(classes.values())
    are_ids = all(number is not None and number <= highest for _, number in pairs)
    return [number for _, number in pairs] if are_ids and None in by_name else by_name


def is_blank(label: str) -> bool:
    return label.strip().lower() in _BLANKS


def _is_stack(labels: Array) -> bool:
    return labels.dtype.kind in "fiub" and labels.ndim > 1 and labels.size > len(labels)


def _from_json(path: Path, data: object) -> LabelFile:
    if isinstance(data, dict) and "annotations" in data:
        return LabelFile(path, coco=data)
    items = list(data.items()) if isinstance(data, dict) else data if isinstance(data, list) else []
    rows = [list(item) if isinstance(item, list | tuple) else [item] for item in items]
    if not rows or not all(isinstance(cell, str | Real | None) for row in rows for cell in row):
        raise ValueError("it is neither an object nor a list of labels, nor COCO's format.")
    return LabelFile(path, [["" if cell is None else str(cell) for cell in row] for row in rows])


def text_lines(text: str) -> list[str]:
    return [line for line in text.splitlines() if line.strip() and not line.startswith("#")]


def table_of(lines: Sequence[str]) -> list[list[str]]:
    for delimiter in "\t;,|":
        if 2 * sum(delimiter in line for line in lines) > len(lines):
            rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True)
            return [[cell.strip() for cell in row] for row in rows if "".join(row).strip()]
    return [[cell.strip().strip('"') for cell in _split_at_a_space(line)] for line in lines]


def _split_at_a_space(line: str) -> list[str]:
    """After a picture's name if there is one, since it and its class may both have spaces."""
    for word in re.finditer(r"\S+", line):
        if is_picture(word[0].strip('"')) and (rest := line[word.end() :].strip()):
            return [line[: word.end()], rest]
    return line.rsplit(None, 1)


def _as_id(text: str) -> int | None:
    """NumPy saves 2 as 2.0e+00, and a European spreadsheet as 2,0."""
    with suppress(ValueError):
        if (number := float(re.sub(r",(?=0{1,2}$)", ".", text))).is_integer() and abs(
            number
        ) < 2**31:
            return int(number) if "_" not in text else None
    return None


def check_spelling(labels: Iterable[str], where: str) -> list[str]:
    """Refuse two spellings of one class. Returns a notice for a pair that may be two classes."""
    counts = Counter(labels)

    def both(rare: str, common: str) -> str:
        shown = (f"{name!r} ({counted(counts[name], 'sample')})" for name in (rare, common))
        return f"{where} has the classes {' and '.join(shown)}"

    names: dict[str, str] = {}
    for name, _ in counts.most_common():
        if (common := names.setdefault(_plain(name), name)) != name:
            raise InputError(f"{both(name, common)}, which differ in case or spacing alone.", _CURE)
    notices = []
    for rare, common, slips in _near_pairs(names):
        usual = median(count for name, count in counts.items() if name != rare)
        is_swap = sorted(rare) == sorted(common)
        is_distinct = is_swap or len(common) >= _SHORTEST_DISTINCT
        if is_distinct and min(usual, counts[common]) >= _RARER**slips * counts[rare]:
            raise InputError(f"{both(rare, common)}, and the first looks misspelt.", _CURE)
        is_rare = max(usual, counts[common]) >= 2 * counts[rare]
        if is_rare or (slips == 1 and (is_swap or len(rare) != len(common))):
            notices.append(f"{both(rare, common)}. If one is misspelt, mend it: both count.")
    return notices[:3]


def _key(name: str) -> int | str:
    return _plain(name) if (number := _as_id(name)) is None else number


def _plain(name: str) -> str:
    """Single letters keep their case, as in a data set of handwriting."""
    text = unicodedata.normalize("NFKC", name).strip()
    return text if len(text) == 1 else re.sub(r"[\s_\0\u200b]|(?<=\D)-(?=\D)", "", text.casefold())


def _near_pairs(names: Mapping[str, str]) -> Iterator[tuple[str, str, int]]:
    """A name, a more common one, and the slips between them. `names` has the most common first."""
    from rapidfuzz.distance import OSA
    from rapidfuzz.process import extractOne

    # Names that differ in a number or in a lone letter, like `grade_a`, are counted off on purpose.
    series: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for plain, name in names.items():
        earlier = series[tuple(re.findall(r"\d+|(?<![^\W_])[^\W_](?![^\W_])", name))]
        most = 1 if len(plain) < _SHORTEST_WITH_TWO_SLIPS else 2
        other, slips, _ = (
            extractOne(plain, earlier, scorer=OSA.distance, score_cutoff=most) or _NONE
        )
        # Two letters in front make an opposite, like unripe.
        is_opposite = slips == 2 and (plain.endswith(other) or other.endswith(plain))
        if len(other) > 2 and not is_opposite:
            yield name, names[other], slips
        earlier.append(plain)
