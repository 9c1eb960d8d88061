"""The input sets that a search runs its candidates on: in the engine's types, on disk, labelled."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from tacticopt.core.arrays.saved_sets import (
    SavedSamples,
    SavedSets,
    ScaledPixels,
    save_sets,
    writing_sets,
)
from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing
from tacticopt.core.records.input_types import to_engine, unscaled
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.request import TASK_GATES, InputType, Request
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.resizing import (
    Point,
    extent_of,
    has_shapes,
    points_to_check,
    points_to_time,
    set_at,
)
from tacticopt.data.split import Split, calibration_sets, find_copies, row_hashes
from tacticopt.data.synthetic import make_inputs

# Resizing in floats overshoots at a few edges. More values than this beyond 0 to 255 are no pixels.
_MOST_CLIPPED = 0.02
# In steps of a pixel: further from a whole number than FP16's rounding explains.
_OFF_GRID = 0.15
_MOST_OFF_GRID = 0.5
# With fewer, a channel has at most 256 levels by chance.
_FEWEST_VALUES = 1024
_FEWEST_LEVELS = 16

# A search for overflows runs on the host, and so on no more of a dataset than this.
_MOST_WATCHED = 64
# So many samples tell a shape at which many answers change from one flip by chance.
_FEWEST_AT_A_SHAPE = 16


class EngineInputs:
    """Converts batches, and refuses those that the engine's scaling cannot have made."""

    def __init__(self, types: Mapping[str, InputType], notify: Callable[[str], object]) -> None:
        self._types = types
        self._notify = notify
        self._seen: set[str] = set()

    def __call__(self, batch: Batch) -> Arrays:
        arrays = dict(batch.inputs)
        for name, kind in self._types.items():
            if (packed := (batch.packed or {}).get(name)) and _has_scaling(packed, kind):
                pixels = np.moveaxis(packed.pixels, -3, -1) if kind.is_transposed else packed.pixels
                arrays[name] = np.ascontiguousarray(pixels)
                continue
            if kind.is_pixels and arrays[name].size:
                self._check(name, arrays[name], kind)
            arrays[name] = to_engine(name, arrays[name], kind)
        return arrays

    def _check(self, name: str, array: Array, kind: InputType) -> None:
        pixels = unscaled(array, kind)
        if np.mean((pixels < -0.5) | (pixels > 255.5)) > _MOST_CLIPPED:
            raise InputError(
                f"Input {name!r} is not pictures with the engine's scaling: its pixels would run "
                f"from {pixels.min():.0f} to {pixels.max():.0f}, and uint8 holds 0 to 255.",
                "Give the --preprocess that made these inputs, or use --input-type fp16.",
            )
        is_first = name not in self._seen
        self._seen.add(name)
        if not is_first or np.mean(np.abs(pixels - np.rint(pixels)) > _OFF_GRID) < _MOST_OFF_GRID:
            return
        # The gate cannot see this: the engine is right on these inputs, and wrong on real pixels.
        channel = pixels[..., 0] if len(kind.factors) > 1 else pixels
        if channel.size >= _FEWEST_VALUES and _FEWEST_LEVELS <= len(np.unique(channel)) <= 256:
            raise InputError(
                f"Input {name!r} holds 8-bit pictures, but not with the scaling of --preprocess.",
                "Give the --preprocess that made these inputs. It may be a module:function.",
            )
        self._notify(
            f"Input {name!r} does not hold whole pixels under the scaling of --preprocess, so "
            "rounding it counts against the tolerance. Unless it was resized as floats, check "
            "--preprocess: an engine with the wrong scaling can pass the gate."
        )


def _has_scaling(packed: ScaledPixels, kind: InputType) -> bool:
    """Whether a picture's own bytes are what the engine takes."""
    channels = len(kind.factors)
    scaling = packed.scaling.reshape(2, -1)[:, :channels].tolist()
    return kind.is_pixels and scaling == [list(kind.factors), list(kind.terms)]


def save_batches(
    path: Path,
    batches: Iterable[Batch],
    own_count: int,
    progress: Progress | None,
    last: Collection[int] = (),
) -> tuple[SavedSets, SavedSets]:
    """Write the inputs, and beside them the `Samples`. Batches past `own_count` are resized.

    Of equal samples, the first is the original. The batches in `last` are searched last.
    """
    samples_path = path.with_suffix(".samples.npz")
    # The dataset is one group, and so are the resized sets of each shape.
    groups: dict[object, dict[int, tuple[list[int], int]]] = defaultdict(dict)
    with writing_sets(path) as inputs, writing_sets(samples_path) as samples:
        for index, batch in enumerate(batches):
            arrays: dict[str, Array | ScaledPixels] = {**batch.inputs, **(batch.packed or {})}
            inputs.add(arrays)
            rows = batch.samples._replace(is_resized=index >= own_count)
            samples.add(rows.as_arrays())
            group = rows.is_resized and tuple(array.shape for array in batch.inputs.values())
            groups[group][index] = row_hashes(arrays, rows.rows), rows.repeated
            if progress and index < own_count:
                progress.advance("Preparing the inputs", index + 1, own_count)
    copies: dict[int, tuple[int, ...]] = {}
    for hashed in groups.values():
        order = sorted(hashed, key=set(last).__contains__)
        if any(found := find_copies(map(hashed.__getitem__, order))):
            copies.update(zip(order, found, strict=True))
    if copies:
        every = enumerate(SavedSamples(SavedSets(samples_path)))
        with replacing(samples_path) as draft:
            save_sets(
                draft, (each._replace(copies=copies.get(at)).as_arrays() for at, each in every)
            )
    return SavedSets(path), SavedSets(samples_path)


def _also_saved(batches: Iterable[Batch], path: Path, convert: EngineInputs) -> Iterator[Batch]:
    with writing_sets(path) as writer:
        for batch in batches:
            writer.add(convert(batch))
            yield batch


def _other_rows(batch: Batch, resized: Batch) -> Iterator[Arrays]:
    """The batch with further samples in front, where `resized` has too few to show a share."""
    rows, size = batch.samples.size, resized.samples.size
    volumes = [sum(array.size for array in each.inputs.values()) for each in (batch, resized)]
    if not size or volumes[1] >= volumes[0]:
        return
    stacks = [name for name, array in batch.inputs.items() if array.shape[:1] == (rows,)]
    for first in range(size, min(rows, _FEWEST_AT_A_SHAPE) - size + 1, size):
        yield batch.inputs | {name: np.roll(batch.inputs[name], -first, axis=0) for name in stacks}


class ValidationSets:
    """The dataset's batches or synthetic ones, followed by resized sets for missing shapes."""

    def __init__(
        self,
        path: Path,
        dataset: Dataset | None,
        specs: Sequence[TensorSpec],
        request: Request,
        progress: Progress | None = None,
        made_up: Iterable[Batch] | None = None,
    ) -> None:
        """`made_up` takes the place of noise, where there is no dataset."""
        self.is_synthetic = dataset is None
        self._is_noise = self.is_synthetic and made_up is None
        batches = dataset or list(made_up or map(Batch, make_inputs(specs, request.shapes)))
        # The number of sets before the resized ones.
        self.own_count = len(batches)
        self.split = dataset.split() if dataset else Split(selection=range(self.own_count))
        if dataset and not any(map(quantized_type, request.knobs.get(PRECISION, ()))):
            self.split = self.split.without_calibration()
        # The index of the set that is timed at each served shape, or at the optimum.
        self.timed: list[int] = []
        # The shapes of each of the user's sets.
        self.own_points: list[Point] = []
        every = self._with_resized(batches, specs, request)
        self.notices: list[str] = []
        self._for_engine = EngineInputs(request.input_types, self.notices.append)
        if request.input_types:
            every = _also_saved(every, path, self._for_engine)
        # `all` is for the model. `for_engines`, at `path`, has the types of `--input-type`.
        given = path.with_suffix(".given.npz") if request.input_types else path
        self.all, self._samples = save_batches(
            given, every, self.own_count, progress, self.split.held_out
        )
        self.for_engines = SavedSets(path) if request.input_types else self.all

    @property
    def resized(self) -> range:
        return range(self.own_count, len(self.all))

    @property
    def watched(self) -> SavedSets:
        """The sets on which activations are watched."""
        own = sorted((*self.split.calibration, *self.split.selection))
        is_small = self.own_count <= _MOST_WATCHED
        return self.all if is_small else self.all.select([*own[:_MOST_WATCHED], *self.resized])

    def for_calibration(self) -> Iterator[Arrays]:
        given = self.all[: 0 if self.is_synthetic else self.own_count]
        return calibration_sets(given, self.split.calibration)

    def samples(self, indexes: Iterable[int]) -> SavedSamples:
        return SavedSamples(self._samples.select(indexes))

    def mend(self, changes: Mapping[int, Arrays | None]) -> None:
        """Replace resized sets. None removes one, which must not be timed."""
        kept = [index for index in range(len(self.all)) if changes.get(index, True)]
        # Without `--input-type`, the two are one file.
        files: dict[Path, Callable[[Batch], Arrays]] = {
            self.for_engines.path: self._for_engine,
            self.all.path: lambda batch: batch.inputs,
        }
        for path, convert in files.items():
            saved = SavedSets(path)
            sets = (convert(Batch(new)) if (new := changes.get(i)) else saved[i] for i in kept)
            with replacing(path) as draft:
                save_sets(draft, sets)
        self.for_engines = SavedSets(self.for_engines.path)
        self.timed = [kept.index(index) for index in self.timed]
        self.all, self._samples = SavedSets(self.all.path), self._samples.select(kept)

    def _with_resized(
        self, batches: Iterable[Batch], specs: Sequence[TensorSpec], request: Request
    ) -> Iterator[Batch]:
        points = points_to_check(request, specs)
        # For each of those shapes: the first set that has it, and whether any such set validates.
        firsts: dict[int, int] = {}
        validated = set()
        for index, batch in enumerate(batches):
            for place, point in enumerate(points):
                if has_shapes(batch.inputs, point, specs):
                    firsts.setdefault(place, index)
                    if index not in self.split.calibration:
                        validated.add(place)
            if not self.is_synthetic:
                ranged = (spec for spec in specs if spec.name in request.shapes)
                self.own_points.append({s.name: extent_of(s, batch.inputs[s.name]) for s in ranged})
            yield batch
        kinds = set() if self.is_synthetic else set(request.gates.values())
        counts_answers = kinds.intersection(TASK_GATES) and not any(":" in each for each in kinds)
        for place, point in enumerate(points):
            if place not in validated:
                firsts.setdefault(place, index := index + 1)
                # Resized from the last batch, which is never used for calibration.
                resized = Batch(set_at(point, specs, None if self._is_noise else batch.inputs))
                yield resized
                for like in _other_rows(batch, resized) if counts_answers else ():
                    index += 1
                    yield Batch(set_at(point, specs, like))
        self.timed = [firsts[points.index(point)] for point in points_to_time(request)]
