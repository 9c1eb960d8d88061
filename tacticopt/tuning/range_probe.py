"""Asking ONNX Runtime at which sizes of a range the model runs."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import combinations

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.shape_text import range_options, shapes_value
from tacticopt.core.source import Source
from tacticopt.core.tensors import Arrays
from tacticopt.data.open_dimensions import OpenDimensions, Position, moved
from tacticopt.data.resizing import points_to_time, set_at
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import compute_reference
from tacticopt.tuning.shape_advice import shapes_that_run

# So many steps from the start of a range. A stride that rounds up shows at the first two, and one
# that rounds down at the others.
_INSIDE = (1, 2, 21, 63)
_POWERS_OF_TWO = {1 << exponent for exponent in range(9)}
_ABOUT_MEMORY = re.compile(r"(?i)(failed to|cannot) allocate|bad_alloc")
_MADE_UP, _RESIZED, _ZEROS, _ONES = "made up", "resized", "zeros", "ones"


class RangeProbe:
    """A size is at fault only if no values run there, of several that are valid at another size."""

    def __init__(self, source: Source, sets: ValidationSets, plugins: Sequence[str] = ()) -> None:
        self._source, self._sets, self._plugins = source, sets, plugins
        self._specs = source.interface.model_inputs
        self._space = OpenDimensions(source.model.inputs, source.request.shapes)
        self._failures: dict[tuple[Position, str], str | None] = {}
        self._running: set[Position] = set()

    def failure_on(self, arrays: Arrays) -> str | None:
        """ONNX Runtime's complaint, if it has one."""
        try:
            compute_reference(self._source.path, [arrays], True, self._plugins)
        except InputError as error:
            return error.cause.partition(" inputs: ")[2]
        self._running.add(self._space.position_of(arrays))
        return None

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

    def _fillings(self) -> list[str]:
        """Only indices, lengths and masks are likely to be invalid."""
        are_floats = all(s.dtype.startswith("float") or s.holds_shape for s in self._specs)
        own = [] if self._sets.is_synthetic else [_RESIZED]
        return [*own, _MADE_UP, *(() if are_floats else (_ZEROS, _ONES))]

    def _failure(self, position: Position, filling: str) -> str | None:
        if (position, filling) not in self._failures:
            like = self._sets.all[0] if filling == _RESIZED else None
            arrays = set_at(self._space.point(position), self._specs, like)
            if filling in (_ZEROS, _ONES):
                for name in (spec.name for spec in self._specs if not spec.holds_shape):
                    arrays[name] = np.full_like(arrays[name], filling == _ONES)
            self._failures[position, filling] = self.failure_on(arrays)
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
        for position in (timed, space.best, space.low, space.high):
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
        """Bisect, in each step that a stride may impose."""
        sign, reach = int(math.copysign(1, distance)), 0

        def runs(offset: int) -> bool:
            return self._runs(moved(start, group, sign * offset))

        for step in sorted({*_divisors(start[group[0]]), *_POWERS_OF_TWO}):
            good, last = reach // step + 1, abs(distance) // step
            if good > last or not (runs(last * step) or runs(good * step)):
                continue
            good, bad = (last, last) if runs(last * step) else (good, last)
            while bad - good > 1:
                middle = (good + bad) // 2
                good, bad = (middle, bad) if runs(middle * step) else (good, middle)
            reach = good * step
        return moved(start, group, sign * reach)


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
