"""A folder of pictures as a dataset, decoded batch by batch."""

import hashlib
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import chain, islice

import numpy as np

from tacticopt.core.arrays import check_shapes
from tacticopt.core.errors import InputError
from tacticopt.core.prefetch import prefetched
from tacticopt.core.samples import CLASS, INPUT_SIZE, OBJECTS
from tacticopt.core.saved_sets import ScaledPixels
from tacticopt.core.serial import digest
from tacticopt.core.tensors import Array, Arrays, Shape, ShapeRange, TensorSpec, accepted_range
from tacticopt.core.units import counted
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.label_files import read_label_file
from tacticopt.data.pictures.decoding import BrokenPictureError, open_picture
from tacticopt.data.pictures.labels import label_pictures
from tacticopt.data.pictures.listing import PictureFiles
from tacticopt.data.pictures.preprocessing import Frame, Prepared, open_preprocessor
from tacticopt.data.reading import Reading
from tacticopt.data.sample_dataset import SampleDataset

_THREADS = min(8, os.cpu_count() or 1)
_MOST_NAMED = 10
# An object of which a crop leaves less than this share is no longer there to be found.
_LEAST_VISIBLE = 0.25


class Pictures:
    def __init__(self, files: PictureFiles, specs: Sequence[TensorSpec], reading: Reading) -> None:
        assert reading.preprocess is not None
        self._root = files.root
        self._specs = specs
        self._preprocessor = open_preprocessor(reading.preprocess, specs, reading.folder)
        file = None if reading.labels is None else read_label_file(reading.labels)
        self._labels = labels = label_pictures(files, file)
        self.notices: Sequence[str] = [
            *files.stray_notices(file.path if file else None),
            *labels.notices,
        ]
        count = len(labels.names)
        self.classes = np.zeros(count) if labels.classes is None else labels.classes
        with self._naming_all_broken():
            self.digests = np.fromiter(map(self._digest, range(count)), "S16", count)
        self.recipe = ""
        self._ranges: dict[str, ShapeRange] = {}
        self._shapes: dict[str, Shape] = {}

    def examples(self) -> Iterable[Arrays]:
        """Only a user's function can tell a size that the model leaves open."""
        is_open = any(not isinstance(dim, int) for spec in self._specs for dim in spec.dims[1:])
        if not is_open or ":" not in self._preprocessor.name:
            return ()
        return [self._first_inputs()]

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        self._ranges = ranges
        self._shapes = {spec.name: accepted_range(spec, ranges).opt for spec in self._specs}
        first = self._first_inputs()
        # A function's result shows changes to settings that the hash of its code cannot see.
        is_own = ":" in self._preprocessor.name
        made = [hashlib.sha256(array.tobytes()).hexdigest() for array in first.values() if is_own]
        self.recipe = digest([self._preprocessor.identity, self._shapes, made])
        shape = max(self._shapes.values(), key=len)
        has_batch = len(shape) > 1 and (frame.has_batch if (frame := Frame.of(shape)) else True)
        return SampleDataset(self, max(1, shape[0]) if has_batch else 1)

    def batches(self, members: Sequence[Array]) -> Iterator[Batch]:
        threads = _THREADS if self._preprocessor.is_thread_safe else 0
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

    def _digest(self, index: int) -> bytes:
        labels = self._labels
        checksum = hashlib.sha256((self._root / labels.names[index]).read_bytes())
        if labels.objects is not None:
            checksum.update(b"objects" + labels.objects[index].tobytes())
        elif labels.classes is not None:
            checksum.update(f"class {labels.classes[index]}".encode())
        return checksum.digest()

    def _load(self, index: int) -> tuple[Prepared, Array]:
        """A picture's inputs, and its annotated objects where they lie in the input."""
        path = self._root / self._labels.names[index]
        picture = open_picture(path)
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
                "Replace or remove what is broken, and run the command again.",
            ) from error

    def _fault(self, name: str) -> str | None:
        try:
            open_picture(self._root / name)
        except BrokenPictureError as error:
            return str(error)
        return None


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
