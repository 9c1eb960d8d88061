"""A dataset of single samples, which it shuffles, splits by class and stacks into batches."""

import hashlib
import math
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Protocol

import numpy as np

from tacticopt.core.records.tensors import Array
from tacticopt.data.dataset import Batch
from tacticopt.data.split import Split, stratified_parts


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
    def __init__(self, source: SampleSource, batch: int) -> None:
        self._source = source
        self._batch = batch
        # Sorted by hash: a shuffle that is the same whatever the samples' names and order.
        self._shuffled = shuffled = np.argsort(source.digests, kind="stable")
        self._parts = [shuffled[at] for at in stratified_parts(source.classes[shuffled], batch)]

    def __iter__(self) -> Iterator[Batch]:
        size = self._batch
        own = [part[at : at + size] for part in self._parts for at in range(0, len(part), size)]
        # A short batch is filled in front, with its own samples.
        filled = [np.r_[np.resize(rows, size - len(rows)), rows] for rows in own]
        for rows, batch in zip(own, self._source.batches(filled), strict=True):
            yield batch._replace(repeated=size - len(rows))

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
        return [math.ceil(len(part) / self._batch) for part in self._parts]
