"""Pictures as a dataset, decoded batch by batch."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import chain, islice
from pathlib import Path

import numpy as np

from tacticopt.core.arrays.checks import check_shapes
from tacticopt.core.arrays.saved_sets import CLASS, INPUT_SIZE, OBJECTS, ScaledPixels
from tacticopt.core.arrays.streaming import prefetched
from tacticopt.core.errors import InputError
from tacticopt.core.files import existing_file, path_from
from tacticopt.core.records.tensors import (
    Array,
    Arrays,
    Shape,
    ShapeRange,
    TensorSpec,
    accepted_range,
)
from tacticopt.core.serial import digest
from tacticopt.core.text import counted
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.labels import LabelFile, read_label_file
from tacticopt.data.pictures.decoding import BrokenPictureError, open_picture, survey_pictures
from tacticopt.data.pictures.labels import LabelSource, label_pictures
from tacticopt.data.pictures.listing import YAML_SUFFIXES, PictureFiles
from tacticopt.data.pictures.preprocessing import Frame, Prepared, open_preprocessor
from tacticopt.data.pictures.yolo_labels import YoloLabels
from tacticopt.data.reading import LabelsOption, Reading
from tacticopt.data.sample_dataset import SampleDataset

_THREADS = min(8, os.cpu_count() or 1)
_MOST_NAMED = 10
_JPEG = b"\xff\xd8"
# An object of which a crop leaves less than this share is no longer there to be found.
_LEAST_VISIBLE = 0.25


class Pictures:
    def __init__(
        self,
        files: PictureFiles,
        own_labels: LabelSource | None,
        specs: Sequence[TensorSpec],
        reading: Reading,
    ) -> None:
        assert reading.preprocess is not None
        self._root = files.root
        self._specs = specs
        self._preprocessor = open_preprocessor(reading.preprocess, specs, reading.folder)
        source = own_labels if reading.labels is None else _given_labels(reading.labels)
        self._labels = labels = label_pictures(files, source, reading.classes)
        count = len(labels.names)
        self.classes = np.zeros(count) if labels.classes is None else labels.classes
        self.digests, is_jpeg = np.empty(count, "S16"), np.empty(count, bool)
        with self._naming_all_broken():
            for index, name in enumerate(labels.names):
                content = (self._root / name).read_bytes()
                self.digests[index] = self._digest(index, content)
                is_jpeg[index] = content.startswith(_JPEG)
            # A JPEG is neither deep nor transparent.
            others = (labels.names[at] for at in self.digests.argsort() if not is_jpeg[at])
            self._survey = survey_pictures(self._root, others, _THREADS)
        if isinstance(source, YoloLabels):
            files = replace(files, strays=[n for n in files.strays if not n.endswith(".txt")])
        self.notices: Sequence[str] = [
            *files.notices,
            *files.stray_notices(source.path if isinstance(source, LabelFile) else None),
            *labels.notices,
            *self._survey.notices,
        ]
        self.recipe = ""
        self._ranges: dict[str, ShapeRange] = {}
        self._shapes: dict[str, Shape] = {}

    def examples(self) -> Iterable[Arrays]:
        """Only a function or a processor can tell a size that the model leaves dynamic."""
        is_dynamic = any(not isinstance(dim, int) for spec in self._specs for dim in spec.dims[1:])
        if not is_dynamic or not self._preprocessor.has_own_size:
            return ()
        return [self._first_inputs()]

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        self._ranges = ranges
        self._shapes = {spec.name: accepted_range(spec, ranges).opt for spec in self._specs}
        first = self._first_inputs()
        # A function's result shows changes to settings that the hash of its code cannot see.
        is_own = self._preprocessor.is_users_code
        made = [hashlib.sha256(array.tobytes()).hexdigest() for array in first.values() if is_own]
        self.recipe = digest(
            [self._preprocessor.identity, self._shapes, made, *self._survey.choices]
        )
        shape = max(self._shapes.values(), key=len)
        has_batch = len(shape) > 1 and (frame.has_batch if (frame := Frame.of(shape)) else True)
        return SampleDataset(self, max(1, shape[0]) if has_batch else 1)

    def batches(self, members: Sequence[Array]) -> Iterator[Batch]:
        threads = 0 if self._preprocessor.is_users_code else _THREADS
        pictures = prefetched(self._load, chain.from_iterable(members), threads)
        for indexes in members:
            with self._naming_all_broken():
                loaded = list(islice(pictures, len(indexes)))
            names = tuple(self._labels.names[index] for index in indexes)
            try:
                inputs, packed = _stacked([prepared.inputs for prepared, _ in loaded])
                check_shapes(inputs, self._specs, self._ranges)
            except InputError as error:
                raise InputError(
                    f"From the picture {names[0]} and its batch: {error.cause}",
                    "Make --preprocess return the model's size and layout for every picture.",
                ) from error
            labels = None if self._labels.classes is None else {CLASS: self.classes[indexes]}
            if self._labels.objects is not None:
                rows = [np.insert(found, 0, row, axis=1) for row, (_, found) in enumerate(loaded)]
                labels = {OBJECTS: np.concatenate(rows), INPUT_SIZE: np.array(loaded[0][0].size)}
            yield Batch(inputs, labels, names, packed=packed)

    def _first_inputs(self) -> Arrays:
        with self._naming_all_broken():
            prepared, _ = self._load(int(self.digests.argmin()))
        return _stacked([prepared.inputs])[0]

    def _digest(self, index: int, content: bytes) -> bytes:
        labels = self._labels
        checksum = hashlib.sha256(content)
        if labels.objects is not None:
            checksum.update(b"objects" + labels.objects[index].tobytes())
        elif labels.classes is not None:
            checksum.update(f"class {labels.classes[index]}".encode())
        return checksum.digest()

    def _load(self, index: int) -> tuple[Prepared, Array]:
        """A picture's inputs, and its annotated objects where they lie in the input."""
        path = self._root / self._labels.names[index]
        picture = open_picture(path, self._survey.whites)
        try:
            prepared = self._preprocessor.prepare(picture, self._shapes)
        except InputError as error:
            raise InputError(f"For {path}: {error.cause}", error.cure) from error
        if self._labels.objects is None:
            return prepared, np.zeros(0)
        return prepared, _placed(self._labels.objects[index], picture.size, prepared)

    @contextmanager
    def _naming_all_broken(self) -> Iterator[None]:
        """After a failure, look at every picture, so that one run names all that need mending."""
        try:
            yield
        except (BrokenPictureError, OSError) as error:
            found = filter(None, prefetched(self._fault, self._labels.names, _THREADS))
            faults = list(found) or [str(error)]
            headline = f"{counted(len(faults), 'picture')} cannot be read:"
            raise InputError(
                "\n  ".join([headline, *faults[:_MOST_NAMED]]),
                "Replace, convert or remove each, and run the command again.",
            ) from error

    def _fault(self, name: str) -> str | None:
        try:
            open_picture(self._root / name, {})
        except BrokenPictureError as error:
            return str(error)
        return None


def _given_labels(given: LabelsOption) -> LabelSource:
    if isinstance(given, str | os.PathLike) and os.fspath(given):
        path = path_from(Path(), os.fspath(given))
        if os.path.isdir(path):  # noqa: PTH112, as Path raises on a name that is too long
            return YoloLabels(path)
        if path.suffix.lower() in YAML_SUFFIXES:
            from tacticopt.data.pictures.yolo_yaml import read_yolo_labels

            return read_yolo_labels(existing_file(path, "file of labels"))
    return read_label_file(given)


def _stacked(
    pictures: Sequence[Mapping[str, Array | ScaledPixels]],
) -> tuple[Arrays, dict[str, ScaledPixels]]:
    inputs, packed = {}, {}
    for name, first in pictures[0].items():
        parts = (picture[name] for picture in pictures)
        arrays = [part.pixels if isinstance(part, ScaledPixels) else part for part in parts]
        if len({array.shape for array in arrays}) > 1:
            raise InputError(f"Input {name!r} has another shape for each picture.")
        inputs[name] = np.concatenate(arrays) if arrays[0].ndim else arrays[0]
        if isinstance(first, ScaledPixels):
            packed[name] = ScaledPixels(inputs[name], first.scaling)
            inputs[name] = packed[name].floats()
    return inputs, packed


def _placed(objects: Array, picture_size: tuple[int, int], prepared: Prepared) -> Array:
    """Move annotated boxes with their picture, which the file may describe at another size."""
    described = np.where(objects[:, 4:6] > 0, objects[:, 4:6], picture_size)
    corner, size = np.tile(prepared.placement[:2], 2), np.tile(prepared.placement[2:], 2)
    whole = corner + objects[:, :4] / np.tile(described, 2) * size
    visible = np.clip(whole, 0, np.tile(prepared.size, 2))
    areas = [(boxes[:, 2:] - boxes[:, :2]).prod(axis=1) for boxes in (visible, whole)]
    return np.asarray(np.hstack([visible, objects[:, 6:]])[areas[0] > _LEAST_VISIBLE * areas[1]])
