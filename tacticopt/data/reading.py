"""How inputs are read: the options, the limits that only a mistake reaches, and text files."""

import json
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from tacticopt.core.errors import InputError
from tacticopt.core.files import StrPath
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.tensors import (
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
    format_shape,
)
from tacticopt.data.pictures.listing import PREPROCESS_CHOICES
from tacticopt.data.processor import Preprocess, Processor

LARGEST_TENSOR_GIB = 16
LONGEST_PICTURE_SIDE = 100_000
# For a user's preprocessing, which may scale the short side up and the long one with it.
THINNEST_PICTURE = 1000
DEEPEST_NESTING = 100
LARGEST_YAML_KIB = 1024
MOST_YAML_ALIASES = 16
LONGEST_LOADER = 10_000_000
# What a loader may yield without a length, or beyond the one that it states.
MOST_UNANNOUNCED_ITEMS = 100_000
MOST_UNANNOUNCED_GIB = 4

# A file, a label for each sample in order, or a label for each picture's name.
LabelsOption = StrPath | Iterable[Any]
# `ROLE=NAME` items, or a dict of names by role.
ColumnsOption = str | Iterable[str] | Mapping[str, str | int | None]

_NO_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))


def too_deeply_nested(path: Path) -> InputError:
    return InputError(
        f"{path} is nested more than {DEEPEST_NESTING} levels deep, which is the limit.",
        "Check that it is the right file, and write it again.",
    )


def check_tensor_bytes(what: str, shape: Shape, dtype: DTypeLike) -> None:
    if math.prod(shape) * np.dtype(dtype).itemsize > LARGEST_TENSOR_GIB << 30:
        raise InputError(
            f"{what} at {format_shape(shape)} is larger than {LARGEST_TENSOR_GIB} GiB.",
            "Check the shapes for a typing error.",
        )


def check_input_sizes(specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]) -> None:
    """Check each input at its maximum shape, for which an engine allocates memory."""
    for spec in specs:
        largest = accepted_range(spec, ranges).max
        check_tensor_bytes(f"Input {spec.name!r}", largest, spec.dtype)


@dataclass(frozen=True)
class Reading:
    # The shapes that were given so far.
    ranges: dict[str, ShapeRange] = field(default_factory=dict)
    preprocess: Preprocess | None = None
    # What pictures get if no `preprocess` is given: the entry's own, or one that arrays may share.
    usual_preprocess: Preprocess | None = None
    labels: LabelsOption | None = None
    # Where a `module:function` is looked for first.
    folder: Path = Path()
    progress: Progress = field(default_factory=Progress)
    columns: ColumnsOption = ()
    # The model's, where they are known.
    outputs: Sequence[TensorSpec] = ()

    @property
    def processor(self) -> Processor | None:
        given = self.usual_preprocess if self.preprocess is None else self.preprocess
        return given if isinstance(given, Processor) else None

    @property
    def classes(self) -> dict[str, int]:
        """The processor's class names, unless the model was trained further for other classes."""
        if not self.processor:
            return {}
        classes = self.processor.recipes.classes
        widths = [spec.dims[-1] for spec in self.outputs if spec.dims]
        if not widths or (classes and max(classes.values()) + 1 in widths):
            return classes
        # transformers calls the new classes so, unless it is told their names.
        counts = [spec.dims[1] for spec in self.outputs if len(spec.dims) == 2]
        count = min((each for each in counts if isinstance(each, int)), default=0)
        return {f"LABEL_{at}": at for at in range(count)}

    def refuse_preprocess(self) -> None:
        """Arrays may have been made by a model's own processor."""
        if self.preprocess is not None and not self.processor:
            raise InputError(
                "--preprocess is for a folder of pictures, and the inputs are arrays or a loader.",
                "Leave it out, and give the arrays as the model takes them. Or give a folder of "
                f"pictures as --inputs, with one of {PREPROCESS_CHOICES}.",
            )


def read_text(path: Path) -> str:
    """Windows shells write UTF-16, and its editors a byte-order mark."""
    try:
        data = path.read_bytes()
        return data.decode(json.detect_encoding(data))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.", "Check the path.") from error
    except UnicodeError as error:
        raise InputError(f"{path.name} is not UTF-8 text.", "Save it as UTF-8.") from error


def read_json(path: Path) -> Any:
    """The depth is checked first, since the parser recurses and can overflow the stack."""
    text = read_text(path)
    marks = text.encode().replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NO_STRUCTURE)
    brackets = re.sub(rb'"[^"]*"', b"", marks.replace(b'""', b""))
    depths = accumulate(1 if bracket in b"[{" else -1 for bracket in brackets)
    if any(depth > DEEPEST_NESTING for depth in depths):
        raise too_deeply_nested(path)
    return json.loads(text)
