"""A part's inputs, computed from the model's own by ONNX Runtime, and the ranges that they need."""

import json
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import numpy as np

from tacticopt.core.arrays.checks import check_shapes
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import InputError
from tacticopt.core.files import replacing
from tacticopt.core.records.commands import Sizes
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Arrays, ModelInfo, ShapeRange, TensorSpec, format_shape
from tacticopt.core.serial import digest
from tacticopt.data.dataset import Batch, Dataset
from tacticopt.data.resizing import extent_of, has_shapes, points_to_check, points_to_time, set_at
from tacticopt.data.shapes.dimensions import Symbol, symbols_of
from tacticopt.data.shapes.resolve import SampleShapes
from tacticopt.data.split import Split
from tacticopt.data.synthetic import make_inputs

# Begins the name of a dimension whose size depends on the inputs' values, or on chance.
BY_DATA = "by_data_"
# Other inputs will give such a dimension other sizes than the samples did.
_ROOM = 2

# Each tensor's shape, or for a shape tensor its values.
_Outline = dict[str, list[int]]


class CannotOpenError(InputError):
    """ONNX Runtime lacks an operator that comes before the part."""


def run_piece(
    path: Path, sets: Iterable[Arrays], folder: Path, made_up: bool, plugins: Sequence[str]
) -> SavedSets:
    """The outputs lie in `folder`, until the next run there."""
    # ONNX Runtime is slow to import, which a cached search is spared.
    from tacticopt.reference.outputs import write_reference

    save_sets(inputs := folder / "given.npz", sets)
    # A plugin may be TensorRT's, which ONNX Runtime cannot load.
    for libraries in dict.fromkeys([(), tuple(plugins)]):
        if write_reference(path, inputs, folder / "made.npz", made_up, libraries):
            inputs.unlink()
            return SavedSets(folder / "made.npz")
    raise CannotOpenError(
        f"ONNX Runtime cannot run what comes before --from in {path.name}.",
        "Give the part's own inputs with --inputs, as arrays under its tensors' names.",
    )


class InnerInputs:
    """Nothing is computed until it is read, and so nothing for a cached search."""

    def __init__(
        self,
        part: ModelInfo,
        dataset: Dataset | None,
        ranges: dict[str, ShapeRange],
        plugins: Sequence[str],
        progress: Progress,
    ) -> None:
        """`dataset` and `ranges` are the whole model's."""
        assert part.whole
        self._whole, self._specs, self._progress = part.whole, part.inputs, progress
        self._dataset, self._ranges, self._plugins = dataset, ranges, plugins
        given = {spec.name for spec in part.given.inputs}
        self._starts = [spec.name for spec in part.inputs if spec.name not in given]

    def __iter__(self) -> Iterator[Batch]:
        names = [spec.name for spec in self._specs]
        for index, batch in enumerate(self._outer):
            arrays = batch.inputs | (self._computed[index] if self._starts else {})
            packed = {name: each for name, each in (batch.packed or {}).items() if name in names}
            yield batch._replace(inputs={n: arrays[n] for n in names}, packed=packed or None)

    def sizes(self, notes: Path, stated: Iterable[Symbol]) -> dict[Symbol, Sizes]:
        """Those that the part's dynamic dimensions need. What was measured is kept in `notes`."""
        specs = [spec for spec in self._specs if spec.is_dynamic or spec.holds_shape]
        sizes = {
            symbol: column
            for spec in self._whole.model.inputs
            if (own := self._ranges.get(spec.name))
            for symbol, column in zip(
                symbols_of(spec), zip(own.min, own.opt, own.max, strict=True), strict=True
            )
            if symbol
        }
        if {*sizes, *stated} >= {symbol for spec in specs for symbol in symbols_of(spec) if symbol}:
            return sizes
        typical, every = (
            SampleShapes(specs, (_like(each, specs) for each in outlines)).sizes(specs, ())
            for outlines in self._noted_outlines(notes)
        )
        for symbol, (low, usual, high) in every.items():
            if str(symbol).startswith(BY_DATA):
                low, high = min(low, max(1, low // _ROOM)), max(1, high * _ROOM)
            sizes.setdefault(symbol, (low, typical.get(symbol, (0, usual))[1], high))
        return sizes

    def made_up(self, ranges: dict[str, ShapeRange]) -> Iterable[Batch]:
        return _MadeUp(self, self._specs, ranges)

    def dataset(self, ranges: dict[str, ShapeRange]) -> Dataset:
        assert self._dataset is not None
        return _InnerDataset(self, self._dataset, self._specs, ranges)

    @cached_property
    def _outer(self) -> Iterable[Batch]:
        specs = self._whole.model.inputs
        return self._dataset or [Batch(arrays) for arrays in make_inputs(specs, self._ranges)]

    @cached_property
    def _folder(self) -> str:
        folder = tempfile.TemporaryDirectory()
        # Datasets read from it for as long as they live, and so no block can own it.
        weakref.finalize(self, folder.cleanup)
        return folder.name

    @cached_property
    def _before(self) -> tuple[Path, tuple[str, ...]]:
        """The model up to the part, and its inputs."""
        from tacticopt.cuts.wiring import Wiring, seeded

        self._progress.stage("Computing the part's inputs from the model's")
        wiring = Wiring(Path(self._whole.path))
        piece, path = wiring.piece(self._starts), Path(self._folder, wiring.path.name)
        wiring.save(seeded(wiring.extract(piece, {})), path)
        return path, piece.inputs

    @cached_property
    def _computed(self) -> SavedSets:
        return self._run(batch.inputs for batch in self._outer)

    def _run(self, sets: Iterable[Arrays]) -> SavedSets:
        (path, names), folder = self._before, Path(tempfile.mkdtemp(dir=self._folder))
        own = ({name: arrays[name] for name in names} for arrays in sets)
        return run_piece(path, own, folder, self._dataset is None, self._plugins)

    def _noted_outlines(self, notes: Path) -> list[list[_Outline]]:
        fingerprint = self._dataset and self._dataset.fingerprint()
        note = notes / f"shapes-{digest([fingerprint, self._ranges])[:24]}.json"
        with suppress(OSError, ValueError):
            return list(json.loads(note.read_bytes()))
        outlines = self._outlines()
        # A store that cannot be written can still answer.
        with suppress(OSError), replacing(note) as draft:
            draft.write_text(json.dumps(outlines))
        return outlines

    def _outlines(self) -> list[list[_Outline]]:
        """Those at the model's optimum, and all, which include the ends of the model's range."""
        from tacticopt.reference.outputs import keeping_open

        specs, request = self._whole.model.inputs, Request(shapes=self._ranges)
        (optimum,), lacking = points_to_time(request), points_to_check(request)
        typical, every = list[_Outline](), list[_Outline]()

        def note(given: Arrays, computed: Arrays) -> None:
            arrays = given | computed
            every.append({s.name: list(extent_of(s, arrays[s.name])) for s in self._specs})
            if has_shapes(given, optimum, specs):
                typical.append(every[-1])

        with keeping_open():
            for batch, computed in zip(self._outer, self._computed, strict=True):
                note(batch.inputs, computed)
                lacking = [each for each in lacking if not has_shapes(batch.inputs, each, specs)]
            for point in lacking:
                given = set_at(point, specs, batch.inputs if self._dataset else None)
                try:
                    note(given, *self._run([given]))
                except InputError:
                    self._progress.notice(
                        "The model does not run on inputs that are resized to an end of its "
                        "range, so the part's range may not reach that far."
                    )
        return [typical, every]


class _MadeUp:
    def __init__(
        self, batches: Iterable[Batch], specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
    ) -> None:
        self._batches, self._specs, self._ranges = batches, specs, ranges

    def __iter__(self) -> Iterator[Batch]:
        """A set outside the user's range is resized, since no user asked for that set."""
        optimum = {name: each.opt for name, each in self._ranges.items()}
        try:
            batches = list(self._batches)
        except CannotOpenError:
            batches = list(map(Batch, make_inputs(self._specs, self._ranges)))
        for batch in batches:
            fits = not _beyond(batch.inputs, self._specs, self._ranges)
            yield batch if fits else Batch(set_at(optimum, self._specs, batch.inputs))


class _InnerDataset:
    def __init__(
        self,
        batches: Iterable[Batch],
        outer: Dataset,
        specs: Sequence[TensorSpec],
        ranges: dict[str, ShapeRange],
    ) -> None:
        self._batches, self._outer, self._specs, self._ranges = batches, outer, specs, ranges

    def __iter__(self) -> Iterator[Batch]:
        for batch in self._batches:
            if spec := _beyond(batch.inputs, self._specs, self._ranges):
                shape = format_shape(extent_of(spec, batch.inputs[spec.name]))
                raise InputError(
                    f"On these inputs the model makes {spec.name!r} {shape}, and the engine is "
                    f"for {self._ranges[spec.name]}.",
                    "Search with a wider range for it, or with none, to have it worked out.",
                )
            check_shapes(batch.inputs, self._specs, self._ranges)
            yield batch

    def __len__(self) -> int:
        return len(self._outer)

    def fingerprint(self) -> str:
        return self._outer.fingerprint()

    def split(self) -> Split:
        return self._outer.split()

    def can_calibrate(self) -> bool:
        return self._outer.can_calibrate()


def _beyond(
    arrays: Arrays, specs: Sequence[TensorSpec], ranges: dict[str, ShapeRange]
) -> TensorSpec | None:
    ranged = (spec for spec in specs if spec.name in ranges)
    return next(
        (s for s in ranged if not ranges[s.name].contains(extent_of(s, arrays[s.name]))), None
    )


def _like(outline: _Outline, specs: Sequence[TensorSpec]) -> Arrays:
    """Arrays of these shapes, which take no memory."""
    return {
        s.name: np.array(outline[s.name]) if s.holds_shape else np.broadcast_to(0, outline[s.name])
        for s in specs
    }
