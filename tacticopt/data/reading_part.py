"""The options that say how `--inputs` is read."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.tensors import ShapeRange
from tacticopt.core.user_code import Function
from tacticopt.data.pictures.listing import PREPROCESS_CHOICES

# A file, a label for each sample in order, or a label for each picture's name.
LabelsOption = StrPath | Iterable[Any]


@dataclass(frozen=True)
class Reading:
    # The shapes that were given so far.
    ranges: dict[str, ShapeRange] = field(default_factory=dict)
    preprocess: str | Function | None = None
    # What pictures get if no `preprocess` is given: the entry's own, or one that arrays may share.
    usual_preprocess: str | Function | None = None
    labels: LabelsOption | None = None
    # Where a `module:function` is looked for first.
    folder: Path = Path()
    progress: Progress = field(default_factory=Progress)

    def refuse_preprocess(self) -> None:
        if self.preprocess is not None:
            raise InputError(
                "--preprocess is for a folder of pictures, and the inputs are arrays or a loader.",
                "Leave it out, and give the arrays as the model takes them. Or give a folder of "
                f"pictures as --inputs, with one of {PREPROCESS_CHOICES}.",
            )
