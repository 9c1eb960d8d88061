"""The checks of a search that need only ONNX Runtime, so that `convert` can make them too."""

import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import random_operators
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import InputError, RefusedOperatorError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.commands import shapes_value
from tacticopt.core.records.interface import Interface
from tacticopt.core.records.record import Dimension
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Arrays, ModelInfo, ShapeRange, TokenMask
from tacticopt.data.resizing import extent_of
from tacticopt.data.shapes.ranges import DynamicDimension, DynamicDimensions
from tacticopt.data.synthetic import make_inputs
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import (
    check_reference,
    compute_reference,
    keeping_open,
    write_reference,
)
from tacticopt.tuning.validation.range_probe import RangeProbe

_MOST_CHECKED = 64
_FEW = 3
_REPEATED_SETS = 16

# The outputs for each of these input sets, or None if one of them does not run. Any further
# tensors among them are telltales.
Run = Callable[[Sequence[Arrays]], list[Arrays] | None]
# The axis of a dimension, in each tensor that has it.
_Axes = Mapping[str, int]

# The errors that rounding explains: at one shape, at two, and at two with less than FP32.
_AT_ONE_SHAPE, _AT_TWO_SHAPES, _COARSE = 1e-6, 1e-3, 2e-2
_LOUD = 1000
_ROWS = 3


@dataclass(frozen=True)
class Findings:
    dimensions: tuple[Dimension, ...]
    notices: tuple[str, ...] = ()


def check_on_host(source: BuildInput, sets: ValidationSets) -> list[str]:
    """Refuse a model that does not run on these shapes and inputs. Otherwise return notices."""
    model, request = source.model, source.request
    inputs, outputs = (source.scratch / f"checked-{side}.npz" for side in ("in", "out"))
    with keeping_open():
        notices = check_range(source, sets)
        needed = sorted({*range(min(sets.own_count, _MOST_CHECKED)), *sets.timed})
        save_sets(inputs, (sets.all[index] for index in needed))
        if not write_reference(source.path, inputs, outputs, sets.is_synthetic):
            return ["ONNX Runtime cannot run this model, so its shapes are not checked."]
        probe = RangeProbe(source, sets)
        notices += probe.notices(probe.steps())
    reference = SavedSets(outputs)
    notices += check_reference(reference)
    gate = Gate(model.outputs, request.gates, request.tolerance)
    # The timed sets at the end of this reference are out of step with `sets`.
    check_repeatable(source, sets, reference[: sets.own_count], gate)
    return notices


def check_range(source: BuildInput, sets: ValidationSets, plugins: Sequence[str] = ()) -> list[str]:
    """Refuse a range that the model cannot run, and mend the resized sets that are invalid."""
    probe = RangeProbe(source, sets, plugins)
    broken = {index: each for index in sets.resized if probe.failure_on(each := sets.all[index])}
    probe.check_ends()
    changes = {
        index: valid
        for index, arrays in broken.items()
        if (valid := probe.made_valid(arrays)) or index not in sets.timed
    }
    if changes:
        sets.mend(changes)
    dropped = (broken[index] for index, valid in changes.items() if not valid)
    points = [shapes_value({name: a.shape for name, a in arrays.items()}) for arrays in dropped]
    return [
        f"No valid inputs could be made for {point}, so accuracy is not checked there. Add a set "
        "of about those shapes to --inputs."
        for point in dict.fromkeys(points)
    ]


def ask_host(
    source: BuildInput, sets: ValidationSets, reference: SavedSets, plugins: Sequence[str]
) -> Findings:
    """Which dynamic dimensions are batches, and what runs inside the range."""
    dimensions = batches_on_host(
        source.path, source.model, source.request, *telling_sets(sets, reference), plugins
    )
    probe = RangeProbe(source, sets, plugins)
    steps = probe.steps([each.is_batch for each in dimensions])
    stepped = (replace(each, step=step) for each, step in zip(dimensions, steps, strict=True))
    return Findings(tuple(stepped), probe.notices(steps))


def batches_on_host(
    path: Path,
    model: ModelInfo,
    request: Request,
    inputs: Sequence[Arrays],
    outputs: Sequence[Arrays],
    plugins: Sequence[str],
) -> tuple[Dimension, ...]:
    if not DynamicDimensions(model.inputs, request.shapes).all:
        return ()
    # Not at the top, since a night with no change needs no ONNX, whose import takes long.
    from tacticopt.model.telltales import Telltales

    with tempfile.TemporaryDirectory() as folder:
        exposed = Telltales(path).exposed(Path(folder))
        run = run_on_host(exposed, plugins, Interface(model, request).ignored_padding)
        return BatchProbe(model, request, run, is_coarse(model)).dimensions(inputs, outputs)


def run_on_host(path: Path, plugins: Sequence[str], ignored: TokenMask | None = None) -> Run:
    def run(asked: Sequence[Arrays]) -> list[Arrays] | None:
        with suppress(InputError):
            return compute_reference(path, asked, True, plugins, ignored)
        return None

    return run


def is_coarse(model: ModelInfo) -> bool:
    return model.has_halves or bool(model.quantized)


def telling_sets(sets: ValidationSets, reference: SavedSets) -> tuple[SavedSets, SavedSets]:
    """The inputs and outputs of the timed sets, the first few and the resized ones."""
    indexes = dict.fromkeys([*sets.timed, *range(min(sets.own_count, _FEW)), *sets.resized])
    return sets.all.select(indexes), reference.select(indexes)


def check_repeatable(
    source: BuildInput,
    sets: ValidationSets,
    reference: SavedSets,
    gate: Gate,
    plugins: Sequence[str] = (),
    keeps_seeds: bool = False,
) -> None:
    """Refuse a random model that fails the gate against itself, as every candidate would."""
    if not random_operators(model := source.model):
        return
    count = min(len(reference), _REPEATED_SETS)
    first = sets.all[:count]
    inputs, outputs = (source.scratch / f"again-{side}.npz" for side in ("in", "out"))
    # Every new session repeats a seed's random numbers, so only a second pass differs.
    save_sets(inputs, first if keeps_seeds else chain(first, first))
    ignored = source.interface.ignored_padding
    if not write_reference(
        source.path, inputs, outputs, sets.is_synthetic, plugins, ignored=ignored
    ):
        return
    again = SavedSets(outputs)[-count:]
    if (accuracy := gate.judge(reference[:count], again, sets.samples(range(count)))).passed:
        return
    raise RefusedOperatorError(
        f"{model.file_name} draws random numbers ({', '.join(random_operators(model))}), and a "
        f"second run fails the accuracy gate against the first: {accuracy}."
        + ("" if keeps_seeds else " TensorRT ignores a seed in the model."),
        "Export it with the noise as an input, give --inputs that turn the noise off, "
        "or search with a --gate module:function that allows for the noise.",
    )


# Asking the reference whether a dynamic dimension is a batch. It is one if rows that run together
# give what they give apart. Kernels differ by shape, so that comparison must allow for rounding. A
# second one need not, and so finds the faintest coupling: a row must keep its outputs when its
# neighbours change.


class _NoBatchError(Exception):
    """Its text says why."""


class BatchProbe:
    def __init__(self, model: ModelInfo, request: Request, run: Run, is_coarse: bool) -> None:
        """`is_coarse` if the reference computes with fewer digits than FP32 has."""
        self._model, self._run = model, run
        self._open = DynamicDimensions(model.inputs, request.shapes).all
        self._across_shapes = Gate(model.outputs, {}, _COARSE if is_coarse else _AT_TWO_SHAPES)
        plain = [replace(spec, selection=None) for spec in model.outputs]
        self._at_one_shape = Gate(plain, {}, _AT_ONE_SHAPE)

    def dimensions(
        self, inputs: Sequence[Arrays], outputs: Sequence[Arrays]
    ) -> tuple[Dimension, ...]:
        """An answer for each dynamic dimension, given a few sets that ran, with their outputs."""
        examples = list(inputs) if self._open else []
        answers = []
        for dimension in self._open:
            axes = dict(dimension.places)
            try:
                output_axes = self._ask(dimension, examples)
                self._check_largest(axes, output_axes, inputs, outputs)
            except _NoBatchError as objection:
                answers.append(Dimension(dimension.name, axes, objection=str(objection)))
            else:
                answers.append(Dimension(dimension.name, axes, output_axes))
                # One row is enough to ask about the other dimensions.
                examples = [_row(each, axes, 0) for each in examples if _count(each, axes)]
        return tuple(answers)

    def _ask(self, dimension: DynamicDimension, examples: Sequence[Arrays]) -> dict[str, int]:
        """The dimension's axis in each output."""
        axes = dict(dimension.places)
        holds_shape = any(spec.holds_shape for spec in self._model.inputs if spec.name in axes)
        given = [] if holds_shape else [each for each in examples if _count(each, axes)]
        if not given or len(axes) < len(dimension.places):
            raise _NoBatchError("it does not count rows")
        own = _row(given[0], axes, 0)
        if not (alone := self._run([own])):
            raise _NoBatchError("the reference does not run one row")
        # A model whose range ends at 2 need not run a third row.
        count = 2 if dimension.sizes[2] == 2 else _ROWS
        for left, right in self._neighbours(own, given, axes):
            batches = _batches([left, own, right], axes, count)
            if found := self._run([left, right, *batches]):
                break
        else:
            raise _NoBatchError(f"the reference does not run {count} different rows")
        returned = {s.name: alone[0][s.name] for s in self._model.outputs if s.name in alone[0]}
        output_axes = {
            n: _grown_axis(n, a.shape, found[2][n].shape, count) for n, a in returned.items()
        }
        apart = _batches([found[0], alone[0], found[1]], output_axes, count)
        _compare(self._across_shapes, apart, found[2:])
        _check_no_summary(alone[0], found)

        def own_outputs(together: Sequence[Arrays]) -> list[Arrays]:
            return [_row(each, output_axes, 1 - start) for start, each in enumerate(together)]

        # A class id may change for only one of the two signs.
        are_floats = all(array.dtype.kind == "f" for array in returned.values())
        for factor in (_LOUD,) if are_floats else (_LOUD, -_LOUD):
            for scale in (factor, 1):
                rows = [_scaled(right, axes, scale), own, _scaled(left, axes, scale)]
                if changed := self._run(_batches(rows, axes, count)):
                    _compare(self._at_one_shape, own_outputs(found[2:]), own_outputs(changed))
                    break
        return output_axes

    def _neighbours(
        self, own: Arrays, given: Sequence[Arrays], axes: _Axes
    ) -> Iterator[tuple[Arrays, Arrays]]:
        """Pairs of rows that differ from this one. The later ones are likelier to be valid."""
        specs = [spec for spec in self._model.inputs if spec.name in axes]
        shapes = {spec.name: extent_of(spec, own[spec.name]) for spec in specs}
        ranges = {name: ShapeRange(shape, shape, shape) for name, shape in shapes.items()}
        # The first made-up set may be the given one, and only later ones have padded masks.
        left, right = (own | each for each in make_inputs(specs, ranges, _ROWS)[-2:])
        # A row's length, count or step is the same in all made-up sets.
        numbers = (n for n in axes if left[n].size == 1 and left[n].dtype.kind in "iu")
        if halved := {name: left[name] // 2 for name in numbers}:
            yield left | halved, right
        yield left, right
        lasts = (_row(each, axes, -1) for each in given)
        alike = [e for e in lasts if all(e[name].shape == own[name].shape for name in axes)]
        left, right = (own | {name: each[name] for name in axes} for each in (alike[0], alike[-1]))
        left, right = _scaled(left, axes, 0.5), _scaled(right, axes, 0.75)
        if any(not np.array_equal(each[n], own[n]) for each in (left, right) for n in axes):
            yield left, right

    def _check_largest(
        self, axes: _Axes, output_axes: _Axes, inputs: Sequence[Arrays], outputs: Sequence[Arrays]
    ) -> None:
        """Some rows meet only in a larger batch, as under a shift or a limit on capacity."""
        count, index = max((_count(each, axes), index) for index, each in enumerate(inputs))
        if count <= _ROWS:
            return
        given, together = inputs[index], outputs[index]
        if any(together[name].shape[at : at + 1] != (count,) for name, at in output_axes.items()):
            raise _NoBatchError(f"its outputs do not have a row for each of {count}")
        if apart := self._run([_row(given, axes, place) for place in (0, -1)]):
            _compare(self._across_shapes, apart, [_row(together, output_axes, p) for p in (0, -1)])


def _compare(gate: Gate, expected: Sequence[Arrays], found: Sequence[Arrays]) -> None:
    if not (accuracy := gate.judge(expected, found)).passed:
        raise _NoBatchError(f"a row of {accuracy.worst.output!r} depends on the other rows")


def _check_no_summary(alone: Arrays, others: Sequence[Arrays]) -> None:
    """A telltale that keeps its size and changes with the rows is made from all of them."""
    for name, array in alone.items():
        found = [each[name] for each in others]
        if all(each.shape == array.shape for each in found) and not all(
            np.allclose(each, array, _AT_TWO_SHAPES, equal_nan=True) for each in found
        ):
            raise _NoBatchError(f"{name!r} is computed over all rows, and the outputs depend on it")


def _grown_axis(name: str, alone: Sequence[int], together: Sequence[int], count: int) -> int:
    for axis, size in enumerate(alone):
        if size == 1 and tuple(together) == (*alone[:axis], count, *alone[axis + 1 :]):
            return axis
    raise _NoBatchError(f"{name!r} does not have a row for each row of the inputs")


def _count(arrays: Arrays, axes: _Axes) -> int:
    return int(min(arrays[name].shape[axis] for name, axis in axes.items()))


def _row(arrays: Arrays, axes: _Axes, index: int) -> Arrays:
    return arrays | {name: arrays[name].take([index], axis) for name, axis in axes.items()}


def _batches(rows: Sequence[Arrays], axes: _Axes, count: int) -> list[Arrays]:
    """Every run of `count` rows, joined."""
    runs = [rows[start : start + count] for start in range(len(rows) - count + 1)]
    if any(len({each[name].shape for each in rows}) > 1 for name in axes):
        raise _NoBatchError("the shapes of its outputs depend on a row's values")
    return [
        run[0] | {n: np.concatenate([each[n] for each in run], axis) for n, axis in axes.items()}
        for run in runs
    ]


def _scaled(arrays: Arrays, axes: _Axes, factor: float) -> Arrays:
    floats = (name for name in axes if arrays[name].dtype.kind == "f")
    with np.errstate(over="ignore"):
        return arrays | {name: arrays[name] * factor for name in floats}
