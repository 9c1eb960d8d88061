"""Asking the reference whether padding a dynamic dimension leaves a call's answers as they are.

A call must give the same answers padded as unpadded, from the start of the range to its end. Some
leaks show only on unusual values, as a maximum's does. So the answers must also stay the same when
the padding holds loud noise in every input but the masks. Where the reference also gives the
model's telltale tensors, those must stay the same too.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import combinations

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.padding import cropped, hides_a_whole_row, inside, padded
from tacticopt.core.records.buckets import Axes, Padding, Placement
from tacticopt.core.records.record import Dimension
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import HIDDEN_SCORE, Array, Arrays, ModelInfo, Shape, TensorSpec
from tacticopt.data.resizing import set_at
from tacticopt.data.shapes.ranges import DynamicDimensions, Position, moved
from tacticopt.tuning.validation.host_checks import Run

# The errors that rounding explains: at one shape, at two, and at two with less than FP32.
_AT_ONE_SHAPE, _AT_TWO_SHAPES, _COARSE = 1e-6, 1e-4, 2e-2
_ROWS = 2
# A size at which masks can differ, and runs are still cheap.
_SHORT = 7
_LOUD = 10

Fills = dict[str, int]
# The indexes of dimensions that are padded as one.
_Group = tuple[int, ...]


@dataclass(frozen=True)
class Proof:
    """In the model's layout. A padding's only size is the end of its range."""

    paddings: tuple[Padding, ...] = ()
    fills: Fills = field(default_factory=dict)
    # For each other dimension with a range, the reason.
    unpadded: dict[str, str] = field(default_factory=dict)


class _LeakError(Exception):
    """Its text says why a dimension is not padded."""


class _NoRunError(_LeakError):
    pass


class PaddingProbe:
    def __init__(
        self,
        model: ModelInfo,
        request: Request,
        run: Run,
        is_coarse: bool,
        dimensions: Sequence[Dimension],
        examples: Sequence[Arrays],
        picking: Sequence[str],
    ) -> None:
        """`dimensions` has what is known of each, and `examples` a few sets that ran.

        `picking` are the inputs that choose a place to read.
        """
        self._specs, self._run, self._known = model.inputs, run, dimensions
        self._examples, self._picking = list(examples), picking
        self._outputs = {spec.name for spec in model.outputs}
        self._space = space = DynamicDimensions(model.inputs, request.shapes)
        self._open = [at for at, each in enumerate(space.all) if each.sizes[0] < each.sizes[2]]
        self._masks = [spec for spec in model.inputs if spec.is_mask and spec.is_dynamic]
        self._tolerance = _COARSE if is_coarse else _AT_TWO_SHAPES
        self._across_shapes = Gate(model.outputs, {}, self._tolerance)
        plain = [replace(spec, selection=None) for spec in model.outputs]
        self._at_one_shape = Gate(plain, {}, _AT_ONE_SHAPE)

    def proof(self) -> Proof:
        """With the first values for the padding that let the most dimensions be padded."""
        proofs = []
        for fills in self._fills_to_try():
            proofs.append(self._with(fills))
            if not proofs[-1].unpadded:
                break
        return min(proofs, key=lambda each: len(each.unpadded))

    def _with(self, fills: Fills) -> Proof:
        found: dict[_Group, Padding] = {}
        failed: dict[int, _LeakError] = {}
        for index in self._open:
            try:
                found[index,] = self._padding((index,), fills)
            except _LeakError as error:
                failed[index] = error
        # A cache and its mask may have unrelated names, and yet run only if they grow together.
        stuck = [index for index, error in failed.items() if isinstance(error, _NoRunError)]
        for pair in combinations(stuck, 2):
            if failed.keys() >= {*pair} and len(set(map(self._span, pair))) == 1:
                try:
                    found[pair] = self._padding(pair, fills)
                    del failed[pair[0]], failed[pair[1]]
                except _LeakError as error:
                    failed |= dict.fromkeys(pair, error)
        try:
            self._check_together(found, fills)
        except _LeakError:
            for group in list(found)[1:]:
                del found[group]
                failed |= dict.fromkeys(group, _LeakError("it leaks beside another's padding"))
        reasons = {self._space.all[index].name: str(error) for index, error in failed.items()}
        return Proof(tuple(found.values()), fills, reasons)

    def _padding(self, group: _Group, fills: Fills) -> Padding:
        known, leader = self._known[group[0]], self._space.all[group[0]]
        if known.step > 1:
            raise _LeakError(f"the model runs only every {known.step} sizes")
        places: Axes = {}
        for name, axis in leader.places:
            places[name] = (*places.get(name, ()), axis)
        start = self._start(group)
        before, after = (self._space.point(moved(start, group, by)) for by in (0, 1))
        inputs = _growing(before, after, 1)
        # Where no input is a mask, a token that stands for padding may be one.
        hiding = [s for s in self._masks if s.name in inputs] or self._tokens(inputs)
        masks = {} if known.is_batch else {spec.name: inputs[spec.name][-1] for spec in hiding}
        padding = Padding(leader.name, places, inputs, masks=masks, sizes=leader.sizes[2:])
        try:
            return self._proved(padding, group, fills)
        except _LeakError as at_the_end:
            try:
                return self._proved(replace(padding, is_in_front=True), group, fills)
            except _LeakError:
                raise at_the_end from None

    def _proved(self, padding: Padding, group: _Group, fills: Fills) -> Padding:
        """The padding with its outputs' axes. The cheap cases come first."""
        span, is_batch = self._span(group[0]), self._known[group[0]].is_batch
        short = min(_SHORT, span - 1)
        # Every row of a batch costs the reference as much as a whole call.
        cheap = [(min(1, short), 1)] if is_batch else [(0, 1), (short, min(_SHORT, span - short))]
        # A model may switch at some length, which shows only if a call has several positions.
        starts = (short,) if is_batch else (0, min(1, short), short, span - 1)
        cases = [*cheap, *((start, span - start) for start in starts)]
        outputs: Axes | None = None
        for offset, amount in dict.fromkeys(cases):
            point = self._space.point(moved(self._start(group), group, offset))
            is_thorough = (offset, amount) in cheap
            has_run, with_noise = False, is_thorough or not offset
            for arrays in self._calls_at(point, padding, fills):
                if alone := self._unpadded_run(arrays, padding, fills):
                    has_run = True
                    outputs = self._check(
                        padding, amount, arrays, alone[0], fills, outputs, with_noise
                    )
                    if not is_thorough:
                        break
            if not has_run:
                raise _NoRunError("the reference does not run it alone at the ends of its range")
        assert outputs is not None
        proved = replace(padding, outputs=outputs)
        self._check_long_gaps(proved, group, fills)
        self._check_given(proved, fills, is_batch)
        return proved

    def _check(
        self,
        padding: Padding,
        amount: int,
        arrays: Arrays,
        expected: Arrays,
        fills: Fills,
        outputs: Axes | None,
        with_noise: bool,
    ) -> Axes:
        placement = Placement.of([(padding, amount)])
        whole = self._padded_run(padded(arrays, placement, fills))
        returned = {name: array for name, array in expected.items() if name in self._outputs}
        growing = _growing(_shapes(returned), _shapes(whole), amount)
        if outputs not in (None, growing):
            raise _LeakError("the outputs do not grow with it by one rule")
        placement = Placement.of([(replace(padding, outputs=growing), amount)])
        _compare(self._across_shapes, expected, found := cropped(whole, placement))
        self._compare_telltales(expected, whole, padding, amount)
        for sign in (1, -1) if with_noise else ():
            noisy = (
                self._with_noise(arrays, placement, fills, padding, sign, m) for m in (False, True)
            )
            whole = self._padded_run(*noisy)
            _compare(self._at_one_shape, found, cropped(whole, placement))
            self._compare_telltales(expected, whole, padding, amount)
        return growing

    def _compare_telltales(
        self, expected: Arrays, whole: Arrays, padding: Padding, amount: int
    ) -> None:
        """Those that can be cropped. Whole numbers may count the padding, and do no harm."""
        axes: Axes = {}
        specs = []
        for name, array in expected.items():
            if name not in self._outputs and array.dtype.kind == "f":
                with suppress(_LeakError):
                    axes |= _growing({name: array.shape}, _shapes(whole), amount)
                    specs.append(TensorSpec(name, array.dtype.name, (None,) * array.ndim))
        if specs:
            placement = Placement.of([(replace(padding, outputs=axes), amount)])
            _compare(Gate(specs, {}, self._tolerance), expected, cropped(whole, placement))

    def _check_long_gaps(self, padding: Padding, group: _Group, fills: Fills) -> None:
        """A position whose window holds only hidden ones attends to all, and to the padding too."""
        span = self._span(group[0])
        amount = max(1, span // 8)
        point = self._space.point(moved(self._start(group), group, span - amount))
        made_up = set_at(point, self._specs, None)
        has_masks = any(spec.name in padding.masks for spec in self._masks)
        for direction in (1, -1) if has_masks else ():
            arrays = made_up | self._masks_hiding(made_up, padding.masks, fills, 1, direction)
            if alone := self._unpadded_run(arrays, padding, fills):
                self._check(padding, amount, arrays, alone[0], fills, padding.outputs, False)

    def _check_given(self, padding: Padding, fills: Fills, is_batch: bool) -> None:
        """On a few rows of each example, at its own size."""
        for example in self._examples:
            position = self._space.position_of(example)
            few = tuple(map(self._with_few_rows, range(len(position)), position))
            arrays = set_at(self._space.point(few), self._specs, example)
            amount = 1 if is_batch else padding.shortfall(_shapes(arrays))
            if amount and (alone := self._unpadded_run(arrays, padding, fills)):
                self._check(padding, amount, arrays, alone[0], fills, padding.outputs, False)

    def _check_together(self, found: dict[_Group, Padding], fills: Fills) -> None:
        if len(found) < 2:
            return
        point = self._space.point(self._start([index for group in found for index in group]))
        amounts = [(each, min(_SHORT, self._span(group[0]))) for group, each in found.items()]
        for arrays in self._calls_at(point, amounts[-1][0], fills):
            if alone := self._unpadded_run(arrays, amounts[-1][0], fills):
                placement = Placement.of(amounts)
                whole = self._padded_run(padded(arrays, placement, fills))
                _compare(self._across_shapes, alone[0], cropped(whole, placement))
                return
        raise _LeakError

    def _unpadded_run(self, arrays: Arrays, padding: Padding, fills: Fills) -> list[Arrays] | None:
        """None also for a call that `load` would not pad."""
        is_hidden = hides_a_whole_row(arrays, padding.masks.items(), fills)
        return None if is_hidden else self._run([arrays])

    def _padded_run(self, *choices: Arrays) -> Arrays:
        """The outputs for the first of these that runs."""
        if not (found := next(filter(None, (self._run([each]) for each in choices)), None)):
            raise _NoRunError("the model does not run on padded inputs")
        return found[0]

    def _calls_at(
        self, point: dict[str, Shape], padding: Padding, fills: Fills
    ) -> Iterator[Arrays]:
        """With full masks, the user's, and masks that hide either end.

        Then with one value all along, and with places that count from the end.
        """
        made_up, own = (set_at(point, self._specs, like) for like in (None, self._examples[0]))
        full = self._masks_hiding(own, {}, fills, 0)
        yield own | full
        yield made_up | full
        if full:
            yield own
        for direction in (1, -1) if full else ():
            yield made_up | self._masks_hiding(own, padding.masks, fills, 0.5, direction)
            # Rows that are no batch are padded too. One of them is full, as in a batch of texts.
            if rows := [name for name in full if padding.masks.get(name) == 0 < own[name].ndim - 1]:
                holed = self._masks_hiding(own, {}, fills, 0.5, direction)
                for name in rows:
                    holed[name][:1] = full[name][:1]
                yield made_up | holed
        yield {
            name: _all_alike(a, padding.inputs.get(name, ())) for name, a in made_up.items()
        } | full
        if self._picking:
            yield made_up | full | {name: -np.ones_like(made_up[name]) for name in self._picking}

    def _masks_hiding(
        self, like: Arrays, axes: dict[str, int], fills: Fills, share: float, direction: int = 1
    ) -> Arrays:
        """Each hides that share of its positions from one end, but never the last of them."""
        masks = {s.name: np.full_like(like[s.name], not fills.get(s.name)) for s in self._masks}
        for name, mask in masks.items():
            along = np.moveaxis(mask, axes.get(name, -1), 0)[::direction]
            along[:-1][: int(share * len(along))] = fills.get(name, 0)
        return masks

    def _with_noise(
        self,
        arrays: Arrays,
        placement: Placement,
        fills: Fills,
        padding: Padding,
        sign: int,
        is_mild: bool,
    ) -> Arrays:
        whole = padded(arrays, placement, fills)
        for spec in self._specs:
            if (margins := placement.inputs.get(spec.name)) and spec.name not in padding.masks:
                array = arrays[spec.name]
                whole[spec.name] = _noise(spec, array, whole[spec.name].shape, sign, is_mild)
                inside(whole[spec.name], margins)[...] = array
        return whole

    def _fills_to_try(self) -> list[Fills]:
        usual = {spec.name: int(spec.shows_at_zero) for spec in self._masks}
        floats = [spec.name for spec in self._masks if spec.dtype.startswith("float")]
        tokens = [spec.name for spec in self._tokens(self._space.point(self._space.best))]
        counts = [s.name for s in self._specs if "int" in s.dtype and s.name not in usual]
        options = [
            usual,
            {name: 1 - value for name, value in usual.items()},
            usual | dict.fromkeys(floats, HIDDEN_SCORE),
            usual
            | {name: _commonest_last(each[name] for each in self._examples) for name in tokens},
            usual | dict.fromkeys(counts, 1),
        ]
        nonzero = [{name: value for name, value in each.items() if value} for each in options]
        return [each for index, each in enumerate(nonzero) if each not in nonzero[:index]]

    def _tokens(self, names: Axes) -> list[TensorSpec]:
        return [spec for spec in self._specs if spec.table_rows and spec.name in names][:1]

    def _start(self, group: Sequence[int]) -> Position:
        """The start of the group's range, with few rows, and the optimum of other dimensions.

        None of those is 1 if it can be more, since merging it with a padded axis would not show.
        """
        space = self._space
        return tuple(
            low if index in group else self._with_few_rows(index, max(best, min(_ROWS, high)))
            for index, (low, best, high) in enumerate(
                zip(space.low, space.best, space.high, strict=True)
            )
        )

    def _with_few_rows(self, index: int, size: int) -> int:
        return min(size, _ROWS) if self._known[index].is_batch else size

    def _span(self, index: int) -> int:
        return self._space.high[index] - self._space.low[index]


def _shapes(arrays: Arrays) -> dict[str, Shape]:
    return {name: array.shape for name, array in arrays.items()}


def _all_alike(array: Array, axes: Sequence[int]) -> Array:
    """With its first entry repeated along these axes."""
    for axis in axes:
        array = array.take(np.zeros(array.shape[axis], int), axis)
    return array


def _growing(before: dict[str, Shape], after: dict[str, Shape], amount: int) -> Axes:
    """The axes that have grown, all of which must have done so by `amount`."""
    found = {}
    for name, shape in before.items():
        growth = [new - old for old, new in zip(shape, after[name], strict=False)]
        if len(shape) != len(after[name]) or not set(growth) <= {0, amount}:
            raise _LeakError(f"{name!r} does not grow with it one for one")
        if any(growth):
            found[name] = tuple(axis for axis, more in enumerate(growth) if more)
    return found


def _compare(gate: Gate, expected: Arrays, found: Arrays) -> None:
    if not (accuracy := gate.judge([expected], [found])).passed:
        raise _LeakError(f"padding it changes {accuracy.worst.output!r}")


def _noise(spec: TensorSpec, like: Array, shape: Shape, sign: int, is_mild: bool) -> Array:
    """Of one sign, to win every maximum or minimum.

    Whole numbers may be indices or lengths. Mild noise keeps to values that they already have.
    """
    random = np.random.default_rng(1 + sign)
    if spec.table_rows:
        return random.integers(0, min(spec.table_rows, np.iinfo(like.dtype).max), shape, like.dtype)
    if like.dtype.kind == "b":
        return np.full(shape, sign > 0)
    if is_mild and like.dtype.kind != "f":
        extreme = (np.max if sign > 0 else np.min)(like) if like.size else 0
        return np.full(shape, extreme, like.dtype)
    limits = np.finfo(like.dtype) if like.dtype.kind == "f" else np.iinfo(like.dtype)
    noise = sign * _LOUD * float(np.abs(like).max(initial=1)) * random.uniform(0.5, 1, shape)
    return np.asarray(noise.clip(float(limits.min), float(limits.max))).astype(like.dtype)


def _commonest_last(arrays: Iterator[Array]) -> int:
    """In padded batches of text, that is the token for padding."""
    lasts = np.concatenate([np.atleast_1d(array)[..., -1:].ravel() for array in arrays])
    values, counts = np.unique(lasts, return_counts=True)
    return int(values[counts.argmax()]) if len(values) else 0
