"""The `Dataset` protocol, and its implementation for named arrays and the labels among them."""

import hashlib
import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Protocol

import numpy as np

from tacticopt.core.arrays.checks import as_array, check_shapes
from tacticopt.core.arrays.saved_sets import CLASS, Samples, ScaledPixels
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, ShapeRange, TensorSpec, accepted_range
from tacticopt.data.disk_arrays import in_memory, outlines
from tacticopt.data.split import Split, calibration_sets

# The keys under which a dict of inputs may hold its labels.
LABEL_KEYS = ("labels", "label", "target", "targets")


class Batch(NamedTuple):
    # The arrays have the model's input names and types.
    inputs: Arrays
    labels: Arrays | None = None
    names: tuple[str, ...] = ()
    # So many leading rows repeat other samples, to fill the batch.
    repeated: int = 0
    # The inputs that were made from 8-bit pictures, in the form in which they go to disk.
    packed: Mapping[str, ScaledPixels] | None = None

    @property
    def samples(self) -> Samples:
        first = next(iter(self.inputs.values()), np.zeros(()))
        size = len(first) if first.ndim > 1 else 0
        return Samples(self.labels, self.names, self.repeated, size=size)


class Dataset(Protocol):
    def __iter__(self) -> Iterator[Batch]:
        """Yield the same batches every time, holding about one batch in memory."""

    def __len__(self) -> int: ...

    def fingerprint(self) -> str:
        """A hash of the content, so that moving or repacking the files keeps the stored entry."""

    def split(self) -> Split:
        """The batches for each purpose. Every part sees every class, as far as can be told."""

    def can_calibrate(self) -> bool:
        """Whether any sample is left for calibration that validation does not have too."""


class Inputs(Protocol):
    """A user's samples, before the engine's shapes are known."""

    notices: Sequence[str]

    def examples(self) -> Iterable[Arrays]:
        """The input sets from which dynamic dimensions may take their sizes."""

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        """The same samples, in batches that an engine for these shapes accepts."""


@dataclass(frozen=True)
class InputSets:
    """A dataset without its labels."""

    dataset: Dataset

    def __len__(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Arrays]:
        return (batch.inputs for batch in self.dataset)


class ArrayDataset:
    """Batches as the user made them."""

    notices: Sequence[str] = ()

    def __init__(self, batches: Callable[[], Iterable[Batch]], specs: Sequence[TensorSpec]) -> None:
        self._batches = batches
        self._specs = specs

    def __iter__(self) -> Iterator[Batch]:
        return iter(self._batches())

    def __len__(self) -> int:
        return self._summary[0]

    def fingerprint(self) -> str:
        return self._summary[1]

    def split(self) -> Split:
        return Split.interleaved(len(self))

    def can_calibrate(self) -> bool:
        return any(calibration_sets(InputSets(self), self.split().calibration))

    def examples(self) -> Iterable[Arrays]:
        return InputSets(
            ArrayDataset(lambda: (Batch(outlines(b.inputs)) for b in self), self._specs)
        )

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        """A stack of more samples than one batch is cut into batches."""

        def batches() -> Iterator[Batch]:
            for stack in self:
                for batch in _cut_into_batches(stack, self._specs, ranges):
                    check_shapes(batch.inputs, self._specs, ranges)
                    labels = batch.labels and in_memory(batch.labels)
                    yield batch._replace(inputs=in_memory(batch.inputs), labels=labels)

        return ArrayDataset(batches, self._specs)

    @cached_property
    def _summary(self) -> tuple[int, str]:
        """The number of batches and the fingerprint, from one pass. Stored keys hold this hash."""
        count, checksum = 0, hashlib.sha256()
        for batch in self:
            count += 1
            for name, array in (*batch.inputs.items(), *(batch.labels or {}).items()):
                checksum.update(repr((name, array.dtype.name, array.shape)).encode())
                checksum.update(np.ascontiguousarray(array).data)
        return count, checksum.hexdigest()


def _cut_into_batches(
    stack: Batch, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
) -> Iterator[Batch]:
    arrays = stack.inputs
    accepted = {spec.name: accepted_range(spec, ranges) for spec in specs}
    batch_sizes = {
        name: accepted[name].opt[0]
        for name, array in arrays.items()
        if array.ndim == len(accepted[name].max) > 0
        and accepted[name].opt[0] > 0
        and len(array) > accepted[name].max[0]
        and accepted[name].contains((accepted[name].opt[0], *array.shape[1:]))
    }
    counts = {math.ceil(len(arrays[name]) / size) for name, size in batch_sizes.items()}
    if len(counts) != 1:
        yield stack
        return
    samples, leading = min((size, name) for name, size in batch_sizes.items())
    # The last batch reaches back as far as it must to be full, so that no sample is dropped.
    for end in range(1, counts.pop() + 1):
        inputs = {name: arrays[name][: end * size][-size:] for name, size in batch_sizes.items()}
        labels = {n: each[: end * samples][-samples:] for n, each in (stack.labels or {}).items()}
        repeated = max(0, end * samples - len(arrays[leading]))
        yield Batch(arrays | inputs, labels or None, repeated=repeated)


def label_key(keys: Container[str], specs: Sequence[TensorSpec]) -> str | None:
    names = [spec.name for spec in specs]
    return next((key for key in LABEL_KEYS if key in keys and key not in names), None)


def as_labels(given: object) -> Array:
    try:
        return as_array("The label", given)
    except InputError as error:
        raise InputError(
            error.cause,
            "Give class ids, or the inputs alone. For a detector's boxes, give a folder of "
            "pictures as --inputs and COCO's JSON as --labels.",
        ) from error


def labelled(inputs: Arrays, labels: Array) -> Batch:
    labels, rows = labels.reshape(labels.shape or 1), (next(iter(inputs.values())).shape or (1,))[0]
    if len(labels) != rows:
        raise InputError(
            f"it has {len(labels)} labels for {rows} samples.", "Give a label for each sample."
        )
    return Batch(inputs, {CLASS: labels})


def partly_labelled() -> InputError:
    return InputError("Only some of the inputs have labels.", "Label all of them, or none.")
