"""The input sets that a search runs its candidates on, kept on disk."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from tacticopt.core.files import replacing
from tacticopt.core.knobs import PRECISION
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.request import Request
from tacticopt.core.saved_sets import SavedSets, save_sets
from tacticopt.core.tensors import Arrays, TensorSpec
from tacticopt.data.dataset import Batch, Dataset, InputSets
from tacticopt.data.resizing import has_shapes, points_to_check, points_to_time, set_at
from tacticopt.data.split import first_held_out
from tacticopt.data.synthetic import make_inputs


class ValidationSets:
    """The dataset's batches or synthetic ones, followed by resized sets for missing shapes."""

    def __init__(
        self, path: Path, dataset: Dataset | None, specs: Sequence[TensorSpec], request: Request
    ) -> None:
        self.is_synthetic = dataset is None
        # The sets before this index calibrate 8-bit builds.
        self.first_held_out = first_held_out(InputSets(dataset)) if dataset else 0
        self._labels: list[Arrays | None] = []
        self._timed: list[int] = []
        save_sets(path, self._in_one_pass(dataset, specs, request))
        self.all = SavedSets(path)

    @property
    def own_count(self) -> int:
        """The number of sets before the resized ones."""
        return len(self._labels)

    @property
    def given(self) -> SavedSets:
        return self.all[: 0 if self.is_synthetic else self.own_count]

    @property
    def timed(self) -> list[int]:
        """The index of the set that is timed at each served shape, or at the optimum."""
        return self._timed

    @property
    def labels(self) -> list[Arrays | None]:
        return [*self._labels, *[None] * (len(self.all) - self.own_count)]

    def drop(self, indexes: Collection[int]) -> None:
        """Remove resized sets that are not timed."""
        kept = [index for index in range(len(self.all)) if index not in indexes]
        with replacing(self.all.path) as draft:
            save_sets(draft, (each for n, each in enumerate(self.all) if n not in indexes))
        self._timed = [kept.index(index) for index in self._timed]
        self.all = SavedSets(self.all.path)

    def _in_one_pass(
        self, dataset: Dataset | None, specs: Sequence[TensorSpec], request: Request
    ) -> Iterator[Arrays]:
        may_calibrate = any(map(eight_bit_type, request.knobs.get(PRECISION, ())))
        first_judging = self.first_held_out if may_calibrate else 0
        points = points_to_check(request, specs)
        # For each of those shapes, the indexes of the sets that have it.
        found: list[list[int]] = [[] for _ in points]
        for index, batch in enumerate(dataset or map(Batch, make_inputs(specs, request.shapes))):
            self._labels.append(batch.labels)
            for point, indexes in zip(points, found, strict=True):
                if has_shapes(batch.inputs, point, specs):
                    indexes.append(index)
            yield batch.inputs
        for point, indexes in zip(points, found, strict=True):
            if not indexes or indexes[-1] < first_judging:
                indexes.append(index := index + 1)
                # Resized from the last batch, which is never used for calibration.
                yield set_at(point, specs, batch.inputs if dataset else None)
        self._timed = [found[points.index(point)][0] for point in points_to_time(request)]
