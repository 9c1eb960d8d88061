"""A text file of picture paths, each with or without a label."""

import os
import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import path_from
from tacticopt.core.text import counted
from tacticopt.data.labels import LabelFile, table_of, text_lines
from tacticopt.data.pictures.listing import PictureFiles, absolute, is_picture
from tacticopt.data.reading import read_text


def read_path_list(path: Path, roots: Sequence[Path] = ()) -> tuple[PictureFiles, LabelFile | None]:
    """Paths start from the file's folder, or else from `roots`, its parent or the current one."""
    folder = path.parent.resolve()
    starts = [folder, *roots, folder.parent, Path.cwd()]
    rows = _rows(text_lines(read_text(path)), starts)
    columns = range(max(map(len, rows), default=0))
    rows = [row + [""] * (len(columns) - len(row)) for row in rows]
    counts = [sum(is_picture(row[at]) for row in rows) for at in columns]
    if not any(counts):
        raise InputError(
            f"{path} lists no picture that can be read.",
            "Write a path on each line, like images/cat.jpg, with or without a label after it.",
        )
    column = counts.index(max(counts))
    first = next(at for at, row in enumerate(rows) if re.search(r"\.\w{2,4}$", row[column]))
    heading, listed = rows[:first], [row for row in rows[first:] if is_picture(row[column])]
    strays = [row[column] for row in rows[first:] if not is_picture(row[column])]
    paths = _found(path, [row[column] for row in listed], starts)
    files = PictureFiles.of(paths, strays)
    # A further column of pictures, such as masks, holds no classes.
    others = [
        at for at in columns if not counts[at] and any(row[at] for row in (*heading[-1:], *listed))
    ]
    # Nor does the column of row numbers that pandas writes first.
    if not others or (others == [0] and heading and not heading[-1][0]):
        return files, None
    for row, picture in zip(listed, paths, strict=True):
        row[column] = files.name_of(picture)
    kept = sorted([column, *others])
    return files, LabelFile(path, [[row[at] for at in kept] for row in (*heading, *listed)])


def _rows(lines: Sequence[str], starts: Sequence[Path]) -> list[list[str]]:
    """A line that is a picture's whole path is not split, whatever commas and spaces it has."""
    whole = [line.strip().strip("\"'") for line in lines]
    pictures = list(filter(is_picture, whole))
    exists = (_file_at(start, text) for text in pictures for start in starts)
    if 2 * len(pictures) > len(lines) and any(exists):
        tables = ([[text]] if is_picture(text) else table_of([text]) for text in whole)
        return [row for table in tables for row in table]
    return table_of(lines)


def _found(path: Path, texts: Sequence[str], starts: Sequence[Path]) -> list[Path]:
    """All from one folder, lest a missing picture be replaced by another of its name."""
    lacking = []
    for start in dict.fromkeys(starts):
        paths = [_file_at(start, text) for text in texts]
        missing = [text for text, each in zip(texts, paths, strict=True) if each is None]
        if not missing:
            return list(filter(None, paths))
        lacking.append(missing)
    missing = min(lacking, key=len)
    raise InputError(
        f"{path} lists {counted(len(missing), 'picture')} that cannot be found, such as "
        f"{', '.join(missing[:3])}.",
        f"Write each path in full or from {starts[0]}, or remove its line.",
    )


def _file_at(start: Path, text: str) -> Path | None:
    # macOS stores accents apart from their letters.
    spellings = (text, *(unicodedata.normalize(form, text) for form in ("NFC", "NFD")))
    return next(filter(os.path.isfile, (absolute(path_from(start, s)) for s in spellings)), None)
