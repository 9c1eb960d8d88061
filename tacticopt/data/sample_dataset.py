"""Datasets that shuffle and stack single samples, or keep on disk what can be read only once."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, cycle, pairwise
from typing import Protocol

import numpy as np

from tacticopt.core.arrays.checks import check_shapes
from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.arrays.streaming import Spool, Spooled
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, ShapeRange, TensorSpec, accepted_range
from tacticopt.data.dataset import ArrayDataset, Batch, Dataset, partly_labelled
from tacticopt.data.disk_arrays import in_spool, spooled
from tacticopt.data.split import Split, stratified_parts

# A batch's inputs in the model's order, and last its labels if it has any.
_Stored = tuple[Spooled, ...]


class SampleSource(Protocol):
    # A hash of each sample with its label, as fixed-width bytes.
    digests: Array
    # Each sample's class, or one class for all.
    classes: Array
    # What else decides the batches' content, such as the preprocessing.
    recipe: str

    def batches(self, members: Sequence[Array]) -> Iterator[Batch]:
        """Yield a batch for each array of sample indexes."""


class SampleDataset:
    def __init__(self, source: SampleSource, batch: int, sizes: Sequence[int] = ()) -> None:
        """Batches take the `sizes` in turn, if there are any. None is smaller than `batch`."""
        self._source = source
        self._batch = batch
        # Sorted by hash: a shuffle that is the same whatever the samples' names and order.
        self._shuffled = shuffled = np.argsort(source.digests, kind="stable")
        self._parts = [shuffled[at] for at in stratified_parts(source.classes[shuffled], batch)]
        turns = cycle(sizes or [batch])
        self._members = [list(_cut(part, turns)) for part in self._parts]

    def __iter__(self) -> Iterator[Batch]:
        size = self._batch
        own = list(chain.from_iterable(self._members))
        # A short batch is filled in front, with its own samples.
        filled = [np.r_[np.resize(rows, max(0, size - len(rows))), rows] for rows in own]
        for rows, batch in zip(own, self._source.batches(filled), strict=True):
            yield batch._replace(repeated=max(0, size - len(rows)))

    def __len__(self) -> int:
        return sum(self._batch_counts())

    def fingerprint(self) -> str:
        checksum = hashlib.sha256(f"{self._source.recipe} {self._batch}".encode())
        checksum.update(self._source.digests[self._shuffled].tobytes())
        return checksum.hexdigest()

    def split(self) -> Split:
        ends = accumulate(self._batch_counts(), initial=0)
        calibration, selection, held_out = (range(start, end) for start, end in pairwise(ends))
        return Split(calibration, selection, held_out)

    def can_calibrate(self) -> bool:
        digests, (calibration, *others) = self._source.digests, self._parts
        return not np.isin(digests[calibration], digests[np.concatenate(others)]).all()

    def _batch_counts(self) -> list[int]:
        return list(map(len, self._members))


def _cut(part: Array, sizes: Iterator[int]) -> Iterator[Array]:
    while len(part):
        rows, part = np.split(part, [next(sizes)])
        yield rows


class SpooledDataset(ArrayDataset):
    def __init__(
        self, batches: Iterable[Batch], specs: Sequence[TensorSpec], notices: Sequence[str] = ()
    ) -> None:
        self.notices = notices
        super().__init__(lambda: map(self._read, self._stored), specs)
        self._spool = Spool()
        self._stored: list[_Stored] = [
            tuple(
                spooled(self._spool, a)
                for a in (*batch.inputs.values(), *(batch.labels or {}).values())
            )
            for batch in batches
        ]
        if not self._stored:
            raise InputError(
                "The inputs yield nothing.",
                "A generator can be read only once: make a new one for each call.",
            )
        if len(set(map(len, self._stored))) > 1:
            raise partly_labelled()

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        stored, accepted = self._stored, accepted_range(self._specs[0], ranges)
        forms = {tuple((part.shape[1:], part.dtype) for part in each) for each in stored}
        are_stacks = all(len({part.shape[:1] for part in each} | {()}) == 2 for each in stored)
        if len(forms) == 1 and are_stacks and accepted.opt and accepted.opt[0]:
            is_short = any(each[0].shape[0] < accepted.min[0] for each in stored)
            if is_short or len(stored[0]) > len(self._specs):
                rows = _Rows(self._spool, stored, self._specs, ranges)
                return SampleDataset(rows, accepted.opt[0])
        return super().fitted(ranges)

    def _read(self, stored: _Stored) -> Batch:
        return _batch_of([in_spool(self._spool, part) for part in stored], self._specs)


class _Rows:
    """The rows of spooled batches, as single samples."""

    def __init__(
        self,
        spool: Spool,
        stored: Sequence[_Stored],
        specs: Sequence[TensorSpec],
        ranges: dict[str, ShapeRange],
    ) -> None:
        self._spool, self._stored, self._specs, self._ranges = spool, stored, specs, ranges
        self._starts = np.cumsum([0, *(each[0].shape[0] for each in stored)])
        if not (count := int(self._starts[-1])):
            raise InputError("The inputs hold no sample.", "Give batches that are not empty.")
        self.recipe = repr([(part.shape[1:], part.dtype.name) for part in stored[0]])
        self.digests, self.classes = np.empty(count, "S16"), np.zeros(count)
        for index in range(count):
            arrays = self._sample(index)
            self.digests[index] = hashlib.sha256(b"".join(a.tobytes() for a in arrays)).digest()
            if len(arrays) > len(specs) and arrays[-1].size == 1 and arrays[-1].dtype.kind != "f":
                self.classes[index] = arrays[-1].item()

    def batches(self, members: Sequence[Array]) -> Iterator[Batch]:
        for indexes in members:
            columns = zip(*map(self._sample, indexes), strict=True)
            batch = _batch_of([np.stack(column) for column in columns], self._specs)
            check_shapes(batch.inputs, self._specs, self._ranges)
            yield batch._replace(names=tuple(f"sample {index}" for index in indexes))

    def _sample(self, index: int) -> list[Array]:
        batch = int(np.searchsorted(self._starts, index, side="right")) - 1
        row = int(index - self._starts[batch])
        return [self._spool.read(part, row) for part in self._stored[batch]]


def _batch_of(arrays: Sequence[Array], specs: Sequence[TensorSpec]) -> Batch:
    inputs: Arrays = {spec.name: array for spec, array in zip(specs, arrays, strict=False)}
    return Batch(inputs, {CLASS: arrays[-1]} if len(arrays) > len(specs) else None)
