"""Asking ONNX Runtime at which sizes of a range the model runs."""

import math
import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations, product
from typing import Literal, NamedTuple

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.commands import range_options, shapes_value
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.data.resizing import points_to_time, set_at
from tacticopt.data.shapes.ranges import DynamicDimensions, Position, moved
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import compute_reference
from tacticopt.request.shape_advice import shapes_that_run

# So many steps from the start of a range. A stride that rounds up shows at the first two, and one
# that rounds down at the others.
_INSIDE = (1, 2, 21, 63)
# Beside the divisors of a size that runs, for models that take one more than a multiple.
_STRIDES = (2, 4, 8, 16, 32, 64, 128)
_ABOUT_MEMORY = re.compile(r"(?i)(failed to|cannot) allocate|bad_alloc")


class _Filling(NamedTuple):
    """Values for a shape: the user's resized, or made up."""

    is_resized: bool
    # What takes the place of the indices, lengths and masks among them: made-up ones, or a number.
    counts: Literal["kept", "made up", 0, 1] = "kept"


_MADE_UP, _RESIZED = _Filling(is_resized=False), _Filling(is_resized=True)


class RangeProbe:
    """A size is at fault only if no values run there, of several that are valid at another size."""

    def __init__(
        self, source: BuildInput, sets: ValidationSets, plugins: Sequence[str] = ()
    ) -> None:
        self._source, self._sets, self._plugins = source, sets, plugins
        self._specs = source.interface.model_inputs
        self._space = DynamicDimensions(source.model.inputs, source.request.shapes)
        self._failures: dict[tuple[Position, _Filling], str | None] = {}
        self._running: set[Position] = set()
        # The inputs whose valid values may depend on the sizes.
        self._counts = [
            spec.name
            for spec in self._specs
            if spec.dtype in ("bool", "int32", "int64")
            and not (spec.holds_shape or spec.table_rows)
        ]
        # Hiding the frames would excuse a size at which no full sequence runs.
        self._extents = [spec.name for spec in self._specs if _says_what_is_padding(spec)]
        self._resizes = not sets.is_synthetic

    def failure_on(self, arrays: Arrays) -> str | None:
        """ONNX Runtime's complaint, if it has one."""
        try:
            compute_reference(self._source.path, [arrays], True, self._plugins)
        except InputError as error:
            return error.cause.partition(" inputs: ")[2]
        self._running.add(self._space.position_of(arrays))
        return None

    def made_valid(self, arrays: Arrays) -> Arrays | None:
        """The set with other indices, lengths and masks, on which the model runs."""
        others = (self._with_counts(arrays, filling) for filling in self._other_counts())
        return next((each for each in others if not self.failure_on(each)), None)

    def check_ends(self) -> None:
        """Refuse a range at whose ends or timed shapes the model does not run."""
        space = self._space
        timed = map(space.position, points_to_time(self._source.request))
        for position in (*timed, space.low, space.high) if space.all else ():
            if not self._runs(position) and self._is_at_fault(position):
                raise self._refusal(position)

    def steps(self, are_batches: Sequence[bool] = ()) -> list[int]:
        """For each dimension, the distance between sizes that run. Refuses other gaps."""
        space = self._space
        # A batch runs at every size, and is cheapest with one row.
        rows = [index for index, is_batch in enumerate(are_batches) if is_batch]
        corners = (space.low, space.best, space.high)
        low, best, high = (
            tuple(1 if index in rows else size for index, size in enumerate(each))
            for each in corners
        )
        if self._may_run_only_padded(low, high):
            self._resizes = False
            self._running.clear()
            if not self._runs(high):
                raise self._refusal(tuple(map(max, high, space.low)))
        steps, gap = self._survey(low, best, high)
        if gap:
            raise self._refusal(tuple(map(max, gap[1], space.low)))
        return steps

    def notices(self, steps: Sequence[int]) -> tuple[str, ...]:
        return tuple(
            f"The model does not run at every size of {each.name}. It runs at "
            f"{_listed(each.sizes[0], each.sizes[2], step)}, so pad your inputs to one of those."
            for each, step in zip(self._space.all, steps, strict=True)
            if step > 1
        )

    def _may_run_only_padded(self, low: Position, high: Position) -> bool:
        """A model that counts the positions of real tokens runs any length of the user's sets."""
        has_tokens = self._extents or any(spec.table_rows for spec in self._specs)
        if not (self._resizes and has_tokens) or low == high:
            return False
        # The user's own sets vouch for their sizes, whose ends may never come together.
        opened = (index for index, size in enumerate(high) if size > low[index])
        if all(any(own[i] == high[i] for own in self._own_positions) for i in opened):
            return False
        failure = self._failure(high, _MADE_UP)
        is_too_long = bool(failure and not _ABOUT_MEMORY.search(failure))
        return is_too_long and not self._failure(low, _MADE_UP)

    def _survey(
        self, low: Position, best: Position, high: Position
    ) -> tuple[list[int], tuple[int, Position] | None]:
        """The steps, and a dimension with a position that fails with no step to explain it."""
        steps = [1] * len(low)
        spans = {i: high[i] - low[i] for i in range(len(low)) if high[i] - low[i] > 1}
        together = (
            tuple(size + _inside(offset, spans.get(i, 1)) for i, size in enumerate(low))
            for offset in _INSIDE
        )
        if not spans or all(map(self._runs, together)) or not self._can_tell():
            return steps, None
        start = low if self._runs(low) else best
        for index, span in spans.items():
            base = moved(start, [index], low[index] - start[index])
            failed = [d for d in _offsets(span, 1) if not self._runs(moved(base, [index], d))]
            # One that cannot go from end to end alone is tied to another, as a mask is to a cache.
            if not failed or not all(self._runs(moved(base, [index], d)) for d in (0, span)):
                continue
            if not (step := self._step(base, index, best[index] - low[index], span, failed)):
                return steps, (index, moved(base, [index], failed[0]))
            steps[index] = step
        return steps, None

    def _step(
        self, base: Position, index: int, to_best: int, span: int, failed: Sequence[int]
    ) -> int | None:
        for step in _divisors(math.gcd(to_best, span)):
            # Two sizes alone make no pattern, unless they are multiples.
            is_pattern = step < span or base[index] % step == 0
            if is_pattern and all(offset % step for offset in failed):
                offsets = _offsets(span, step) or [span]
                if all(self._runs(moved(base, [index], offset)) for offset in offsets):
                    return step
        return None

    def _runs(self, position: Position) -> bool:
        return position in self._running or any(
            self._failure(position, filling) is None for filling in self._fillings()
        )

    def _fillings(self) -> list[_Filling]:
        own = [_RESIZED] if self._resizes else []
        return [*own, _MADE_UP, *self._other_counts()]

    def _other_counts(self) -> list[_Filling]:
        is_resized = self._resizes
        others = [_Filling(is_resized, "made up"), _Filling(is_resized, 1), _Filling(is_resized, 0)]
        return others[0 if is_resized else 1 :] if self._counts else []

    def _with_counts(self, arrays: Arrays, filling: _Filling) -> Arrays:
        if filling.counts == "kept":
            return arrays
        made_up = set_at(self._space.point(self._space.position_of(arrays)), self._specs, None)
        if filling.counts != "made up":
            others = set(self._counts).difference(self._extents)
            made_up |= {name: np.full_like(arrays[name], filling.counts) for name in others}
        return arrays | {name: made_up[name] for name in self._counts}

    def _failure(self, position: Position, filling: _Filling) -> str | None:
        if (position, filling) not in self._failures:
            like = self._sets.all[0] if filling.is_resized else None
            arrays = set_at(self._space.point(position), self._specs, like)
            self._failures[position, filling] = self.failure_on(self._with_counts(arrays, filling))
        return self._failures[position, filling]

    def _is_at_fault(self, position: Position) -> bool:
        if _ABOUT_MEMORY.search(self._failure(position, _MADE_UP) or "") or not self._can_tell():
            return False
        # The ends of a range that --inputs span may combine sizes that never come together.
        own = self._own_positions
        return not all(
            any(each[index] == size and self._ran(each) for each in own)
            for index, size in enumerate(position)
        )

    def _can_tell(self) -> bool:
        """Whether any values that were not the user's own are valid for the model."""
        anchor = self._anchor
        made_up = [filling for filling in self._fillings() if filling != _RESIZED]
        return anchor is not None and any(self._failure(anchor, each) is None for each in made_up)

    @cached_property
    def _own_positions(self) -> dict[Position, int]:
        """Each position of the user's sets, with the index of a set that has it."""
        given = self._sets.all[: 0 if self._sets.is_synthetic else self._sets.own_count]
        return {self._space.position_of(arrays): index for index, arrays in enumerate(given)}

    def _ran(self, own: Position) -> bool:
        return own in self._running or not self.failure_on(self._sets.all[self._own_positions[own]])

    @cached_property
    def _anchor(self) -> Position | None:
        """A position that runs, if any is found."""
        space, source = self._space, self._source
        timed = space.position_of(self._sets.all[self._sets.timed[0]])
        self.failure_on(self._sets.all[self._sets.timed[0]])
        rounded = (
            tuple(
                size + (-size % stride if d.places[0][1] else 0)
                for d, size in zip(space.all, space.best, strict=True)
            )
            for stride in _STRIDES
        )
        for position in (timed, space.best, space.low, space.high, *rounded):
            if self._runs(position):
                return position
        point = shapes_that_run(source.path, source.model, self._plugins)
        return space.position(point) if point and self._runs(space.position(point)) else None

    def _refusal(self, failing: Position) -> InputError:
        space, anchor = self._space, self._anchor
        assert anchor
        best = self._nearest(anchor, space.best)
        low = self._nearest(best, tuple(map(min, best, space.low)))
        high = self._nearest(best, tuple(map(max, best, space.high)))
        steps, gap = self._survey(low, best, high)
        if gap:
            # Keep the sizes that are next to the optimum, up to the first that fails.
            low, high = (self._unbroken(best, gap[0], end) for end in (low, high))
        multiples = "".join(
            f" It takes {each.name} at {_listed(first, last, step)}."
            for each, first, last, step in zip(space.all, low, high, steps, strict=True)
            if step > 1
        )
        options = range_options(self._source.model.inputs, space.ranges(low, best, high))
        return InputError(
            f"{self._source.model.file_name} does not run at {shapes_value(space.point(failing))}, "
            f"which is in the range: {self._failure(failing, _MADE_UP)}",
            "Tracing may fix a size that is declared open. Export the model so that it takes "
            f"these sizes, or keep to those that run.{multiples} This range runs: {options}",
        )

    def _unbroken(self, best: Position, index: int, end: Position) -> Position:
        distance, sign = abs(end[index] - best[index]), 1 if end[index] > best[index] else -1
        fails = (
            d for d in range(1, distance + 1) if not self._runs(moved(best, [index], sign * d))
        )
        return moved(end, [index], -sign * (distance + 1 - next(fails, distance + 1)))

    def _nearest(self, start: Position, goal: Position) -> Position:
        """A position that runs, as far from `start` towards `goal` as can be found."""
        if self._runs(goal):
            return goal
        # The batch is last, since it makes every later run dearer. Tied dimensions move in pairs.
        indexes = range(len(start) - 1, -1, -1)
        for group in (*combinations(indexes, 1), *combinations(indexes, 2)):
            distances = [goal[index] - start[index] for index in group]
            if min(distances) * max(distances) > 0:
                start = self._furthest(start, group, min(distances, key=abs))
        return start

    def _furthest(self, start: Position, group: Sequence[int], distance: int) -> Position:
        step = int(math.copysign(self._stride(group[0]), distance))
        counts = range(1, distance // step + 1)

        def fails(count: int) -> bool:
            return not self._runs(moved(start, group, count * step))

        reach = (
            len(counts) if counts and not fails(counts[-1]) else bisect(counts, False, key=fails)
        )
        return moved(start, group, reach * step)

    def _stride(self, index: int) -> int:
        """The least distance at which sizes run again and again, with failures between them."""
        anchor = self._anchor
        assert anchor

        def runs(offset: int) -> bool:
            return anchor[index] + offset > 0 and self._runs(moved(anchor, [index], offset))

        strides = sorted({*_divisors(anchor[index]), *_STRIDES} - {1})
        for sign, stride in product((1, -1), strides):
            if stride <= max(_STRIDES) and runs(sign * stride):
                has_gaps = not all(runs(sign * offset) for offset in _offsets(stride, 1))
                if has_gaps and runs(2 * sign * stride) and runs(3 * sign * stride):
                    return stride
        return 1


def _says_what_is_padding(spec: TensorSpec) -> bool:
    role = spec.role
    is_shown = role and role.kind in ("length", "mask") and role.value is not None
    return bool(is_shown) or "mask" in spec.name.lower()


def _inside(offset: int, span: int) -> int:
    """The offset, wrapped so that it lies between the ends, if any size does."""
    return (offset - 1) % (span - 1) + 1 if span > 1 else 0


def _offsets(span: int, step: int) -> list[int]:
    return sorted({step * _inside(offset, span // step) for offset in _INSIDE} - {0})


def _divisors(number: int) -> Iterator[int]:
    return (each for each in range(1, number + 1) if number % each == 0)


def _listed(low: int, high: int, step: int) -> str:
    sizes = range(low, high + 1, step)
    if len(sizes) > 3:
        return f"{sizes[0]}, {sizes[1]} and so on in steps of {step}"
    return ", ".join(map(str, sizes))
