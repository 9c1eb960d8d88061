"""Texts as a dataset, in batches like a service's: of mixed sizes, each as long as its longest."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence
from statistics import median_high

import numpy as np

from tacticopt.core.arrays.saved_sets import CLASS
from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays, ShapeRange, TensorSpec, accepted_range
from tacticopt.core.serial import digest
from tacticopt.core.text import counted
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.reading import Reading
from tacticopt.data.sample_dataset import SampleDataset
from tacticopt.data.shapes.ranges import DynamicDimensions
from tacticopt.data.texts.labels import labelled
from tacticopt.data.texts.tables import Table
from tacticopt.data.texts.tokens import Encoder, feeds_of
from tacticopt.data.traffic import spread


class Texts:
    def __init__(self, table: Table, specs: Sequence[TensorSpec], reading: Reading) -> None:
        processor = reading.processor
        assert processor
        self._text, self._feeds, self._specs = processor.for_texts(), feeds_of(specs), specs
        samples, labels = labelled(table, reading, processor.recipes.classifies_texts)
        self._samples, self._labels = samples, labels
        self._ids = next(spec for spec in specs if self._feeds[spec.name] == "ids")
        self._encoder = Encoder(self._text)
        self._whole = self._encoder.encode(samples.texts, None)
        self._check_vocabulary(processor.name)
        self.classes = np.zeros(len(self._whole)) if labels is None else labels
        hashed = zip(self._whole, self.classes.tolist(), strict=True)
        self.digests = np.array(
            [hashlib.sha256(t.tobytes() + repr(label).encode()).digest() for t, label in hashed],
            "S16",
        )
        self.notices: Sequence[str] = samples.notices
        self.recipe = ""
        self._tokens, self._shortest = self._whole, 1

    def examples(self) -> Iterable[Arrays]:
        return ()

    def typical_length(self, batch: int) -> int:
        """That of the median batch of this size."""
        lengths = [len(self._whole[at][0]) for at in self.digests.argsort(kind="stable")]
        return median_high(max(lengths[at : at + batch]) for at in range(0, len(lengths), batch))

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        accepted = accepted_range(self._ids, ranges)
        longest = min(accepted.max[1], self._text.longest or accepted.max[1])
        self._shortest, self._tokens = accepted.min[1], list(self._whole)
        if cut := [at for at, each in enumerate(self._whole) if each.shape[1] > longest]:
            self._cut(cut, longest)
        sizes = [accepted.opt[0]]
        if accepted.min[0] < accepted.max[0]:
            space = DynamicDimensions([self._ids], ranges)
            sizes = [point[self._ids.name][0] for point in spread(space, [1] * len(space.all))]
        sizes, text = [max(1, size) for size in sizes], self._text
        padding = text.pad_id, text.pad_type_id, text.pads_left, text.cuts_left
        self.recipe = digest([self._feeds, padding, sizes, accepted.min, longest])
        return SampleDataset(self, max(1, accepted.min[0]), sizes)

    def batches(self, members: Sequence[Array]) -> Iterator[Batch]:
        for indexes in members:
            made = self._encoder.padded([self._tokens[at] for at in indexes], self._shortest)
            inputs = {s.name: made[self._feeds[s.name]].astype(s.dtype) for s in self._specs}
            labels = None if self._labels is None else {CLASS: self._labels[indexes]}
            yield Batch(inputs, labels, tuple(self._samples.places[at] for at in indexes))

    def _cut(self, indexes: Sequence[int], longest: int) -> None:
        texts = [self._samples.texts[at] for at in indexes]
        if longest < self._encoder.added_tokens(len(texts[0]) > 1) + len(texts[0]):
            raise InputError(
                f"A sequence of {longest} leaves no room for a text beside the special tokens.",
                "Give a longer one, like --dim sequence=1:64:256.",
            )
        for at, tokens in zip(indexes, self._encoder.encode(texts, longest), strict=True):
            self._tokens[at] = tokens
        limit = "the model's limit" if longest == self._text.longest else "the end of the range"
        self.notices = [
            *self._samples.notices,
            f"Cut to {longest} tokens, which is {limit}: {counted(len(indexes), 'text')} of "
            f"{len(self._whole):,}. Have your tokenizer do the same, with truncation=True and "
            f"max_length={longest}.",
        ]

    def _check_vocabulary(self, name: str) -> None:
        highest = max(int(each[0].max(initial=0)) for each in self._whole)
        if (rows := self._ids.table_rows) and highest >= rows:
            raise InputError(
                f"{name} makes ids up to {highest:,}, but the model has {rows:,} tokens.",
                "Give the tokenizer that the model was trained with, as --preprocess.",
            )
