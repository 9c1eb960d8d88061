"""Comparing a module with its export. The gate cannot, since its reference is the export.

A trace keeps one side of every branch: on a size, on a value, or on whether gradients are on.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import random_operators
from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import shapes_value
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.tensors import Arrays, ModelInfo
from tacticopt.core.serial import digest
from tacticopt.data.resizing import Point, points_to_time, set_at
from tacticopt.data.shapes.ranges import DynamicDimensions, Position, moved
from tacticopt.frontends.calls import ModuleError
from tacticopt.frontends.model_file import Export, Original
from tacticopt.reference.outputs import compute_reference, keeping_open
from tacticopt.request.resolve import Resolved

if TYPE_CHECKING:
    from tacticopt.frontends.assumptions import Assumption
    from tacticopt.frontends.eager import Eager

# The least error that is held against an export: in FP32, and with fewer digits on either side.
_FINE, _COARSE = 1e-3, 3e-2
# Inputs are shaken by so much, to see whether rounding alone may explain an error.
_FINE_SHAKE, _COARSE_SHAKE = 1e-6, 1e-3
_SHAKES = 3
# So many sizes around a range's ends and an assumption's numbers are tested for other branches.
_SCANNED = 64
# Of the sizes that break an assumption, so many are run, and fewer after each further trace.
_BROKEN = 16
_MOST_TRACES = 8
_STRIDES = (8, 16, 32, 64)
_OTHER_OUTPUTS = "it returns another number of tensors"


def check_export(
    export: Export, path: Path, model: ModelInfo, resolved: Resolved, progress: Progress
) -> None:
    """Refuse a module that its export does not stand for. A pass is noted beside the export."""
    request = resolved.request
    asked = [request.inputs_sha256, request.shapes, request.served, request.tolerance]
    note = path.with_name(f"checked-{digest([export.behaviour, asked])[:24]}")
    if export.behaviour and note.exists():
        return
    original = export.original()
    progress.stage(f"Comparing {original.eager.name} with its export")
    comparison = _Comparison(original, path, model, resolved, progress)
    with keeping_open():
        comparison.check(original.eager)
        for source in original.sources:
            comparison.check_source(source)
    if not comparison.has_compared:
        progress.notice(
            f"{original.eager.name} and its export did not both run on any input, so they were "
            "not compared. Compare the engine's outputs with tacticopt.compare."
        )
        return
    # A store that cannot be written can still answer.
    with suppress(OSError):
        note.touch()


class _Comparison:
    def __init__(
        self,
        original: Original,
        path: Path,
        model: ModelInfo,
        resolved: Resolved,
        progress: Progress,
    ) -> None:
        self._original, self._path, self._model, self._progress = original, path, model, progress
        self._request, self._dataset = resolved.request, resolved.dataset
        self._space = DynamicDimensions(model.inputs, self._request.shapes)
        self._tolerance = max(_FINE, min(self._request.tolerance, DEFAULT_TOLERANCE) / 2)
        if model.has_halves or original.eager.may_use_tf32:
            self._tolerance = _COARSE if model.has_halves else DEFAULT_TOLERANCE
        self._first = next((batch.inputs for batch in self._dataset or ()), None)
        self._random = np.random.default_rng(0)
        self._can_open = True
        self.has_compared = False

    def check(self, module: "Eager") -> None:
        with module.inferring():
            self._check_stateless(module)
            for where, arrays, is_given in self._cases():
                try:
                    fault = self._fault(module, arrays)
                except ModuleError as error:
                    if is_given:
                        raise InputError(
                            f"{module.name} fails {where}: {error}", "Give inputs that it takes."
                        ) from error
                else:
                    if fault:
                        raise self._refusal(module, where, fault, is_given)

    def check_source(self, source: "Eager") -> None:
        """One without weights may be another instance of the class, so it must agree somewhere."""
        agrees, refusal = source.has_weights, None
        with source.inferring():
            self._check_stateless(source)
            for where, arrays, is_given in self._cases():
                with suppress(ModuleError):
                    # It was in another mode for the trace, such as a detector's for exports.
                    if (fault := self._fault(source, arrays)) == _OTHER_OUTPUTS:
                        return
                    if fault:
                        refusal = refusal or self._refusal(source, where, fault, is_given)
                    agrees |= not fault
                if agrees and refusal:
                    raise refusal

    def _check_stateless(self, module: "Eager") -> None:
        def differ(before: Arrays, after: Arrays) -> bool:
            return bool(self._misses(before, after, _FINE / 10))

        for position in (self._small, self._space.best):
            first = self._set_at(position)
            made_up = set_at(self._space.point(position), self._model.inputs, None)
            # Floats are louder, so that a running maximum moves.
            second = {
                name: np.roll(3 * array if array.dtype.kind == "f" else made_up[name], 1)
                for name, array in first.items()
            }
            with suppress(ModuleError):
                module.check_stateless(first, second, differ)
                module.check_arguments(first, second)
                return

    def _cases(self) -> Iterator[tuple[str, Arrays, bool]]:
        """Each set to compare on, where it is in words, and whether the user gave it."""
        for number, batch in enumerate(self._dataset or ()):
            self._progress.advance("Comparing", number + 1, len(self._dataset or ()))
            yield f"on input set {number}", batch.inputs, True
        # A set that is given may be blank, and then shows nothing.
        if self._space.all or not self._first or _is_blank(self._first):
            seen = set()
            for position in chain(self._positions(), self._on_other_branches()):
                if position not in seen:
                    seen.add(position)
                    arrays = self._set_at(position)
                    shapes = shapes_value({name: array.shape for name, array in arrays.items()})
                    yield f"at {shapes}", arrays, False

    @property
    def _small(self) -> Position:
        """The least sizes, but for 0 and 1, at which much is the same."""
        return tuple(max(low, min(2, high)) for low, _, high in (d.sizes for d in self._space.all))

    def _positions(self) -> Iterator[Position]:
        space = self._space
        yield from (space.best, space.high, space.low)
        yield from map(space.position, points_to_time(self._request))
        for index, dimension in enumerate(space.all):
            low, best, high = dimension.sizes
            sizes = {low, low + 1, low + 2, low // 8 * 8 + 8}
            # Large sizes are dear on the first axis, and code seldom branches on them there.
            if dimension.places[0][1]:
                sizes |= {low // stride * stride + stride for stride in _STRIDES}
                sizes |= {low + 3, best - 1, best + 1, (low + high) // 2 | 1, high - 1, high}
            # A trace notes no condition on a size of 1.
            for base in (self._small, space.low):
                yield from self._along(base, index, sizes)
        # Dimensions that are tied to each other move only together.
        for by in (1, 2):
            yield tuple(map(min, moved(space.low, range(len(space.all)), by), space.high))

    def _on_other_branches(self) -> Iterator[Position]:
        """Where the trace does not hold. A new one there tells if that side branches again."""
        traces, bases = [self._original.assumptions(None)], [self._small, self._space.best]
        for count in range(1, _MOST_TRACES + 1):
            others = self._not_held(traces, bases)
            chosen = [*others][:1]
            for assumption in traces[-1]:
                if broken := [each for each in others if not assumption.holds(others[each])]:
                    places = np.linspace(0, len(broken) - 1, _BROKEN // count).round().astype(int)
                    chosen += (broken[place] for place in places)
            yield from chosen
            if count == _MOST_TRACES or not (base := next(filter(self._runs, chosen), None)):
                return
            try:
                traces.append(self._original.assumptions(others[base]))
            except InputError:
                # That side has no export, so only its runs can tell of it.
                return
            # With a condition that cannot be worked out, every trace would lead back here.
            if not all(each.holds(others[base]) for each in traces[-1]):
                return
            bases.append(base)

    def _not_held(
        self, traces: list[list["Assumption"]], bases: list[Position]
    ) -> dict[Position, Point]:
        """The positions in line with a base at which none of the traces holds."""
        numbers = {number for trace in traces for each in trace for number in each.numbers}
        found: dict[Position, Point] = {}
        for index, dimension in enumerate(self._space.all):
            marks = (*dimension.sizes[::2], *numbers)
            sizes = {mark + by for mark in marks for by in range(-_SCANNED, _SCANNED + 1)}
            for base in bases:
                found |= {each: self._space.point(each) for each in self._along(base, index, sizes)}
        return {
            position: point
            for position, point in found.items()
            if not any(all(each.holds(point) for each in trace) for trace in traces)
        }

    def _runs(self, position: Position) -> bool:
        with suppress(ModuleError):
            self._original.eager.run(self._set_at(position))
            return True
        return False

    def _along(self, base: Position, index: int, sizes: set[int]) -> Iterator[Position]:
        low, _, high = self._space.all[index].sizes
        return (moved(base, [index], n - base[index]) for n in sorted(sizes) if low <= n <= high)

    def _set_at(self, position: Position) -> Arrays:
        point, specs = self._space.point(position), self._model.inputs
        if self._first and not _is_blank(self._first):
            return set_at(point, specs, self._first)
        return set_at(point, specs, None)

    def _fault(self, module: "Eager", arrays: Arrays) -> str | None:
        """How the export differs. Where it does not run, the check of the range has its say."""
        expected, found = module.run(arrays), None
        with suppress(InputError):
            found = self._can_open and compute_reference(self._path, [arrays], False)
            self._can_open = self.has_compared or bool(found)
        if not found:
            return None
        self.has_compared = True
        if not expected:
            return _OTHER_OUTPUTS
        if not (misses := self._misses(expected, found[0], self._tolerance)):
            return None
        if drawn := self._misses(expected, module.run(arrays, seed=1), self._tolerance):
            if not random_operators(self._model):
                raise InputError(
                    f"{module.name} draws random numbers in evaluation mode, as dropout does "
                    "with training=True, or if it was traced in training mode.",
                    "Turn that off, with eval() before any trace, or pass the noise to forward.",
                )
            # A search judges the random numbers in its turn.
            misses = {name: each for name, each in misses.items() if name not in drawn}
        # An output may hang on a tie, or on the last digits of its inputs.
        for _ in range(_SHAKES if misses else 0):
            shaken = self._misses(expected, module.run(self._shaken(arrays)), self._tolerance)
            misses = {
                name: each
                for name, each in misses.items()
                if name not in shaken or 3 * shaken[name].error < each.error
            }
        if not (worst := max(misses.values(), key=lambda each: each.error, default=None)):
            return None
        if worst.error == np.inf:
            return f"{worst.output!r} {worst.detail}"
        return f"the {worst.gate} error of {worst.output!r} is {worst.error:.2g}"

    def _shaken(self, arrays: Arrays) -> Arrays:
        size = _FINE_SHAKE if self._tolerance < DEFAULT_TOLERANCE else _COARSE_SHAKE
        return arrays | {
            name: np.asarray(array * self._random.normal(1, size, array.shape), array.dtype)
            for name, array in arrays.items()
            if array.dtype.kind == "f"
        }

    def _misses(self, expected: Arrays, found: Arrays, tolerance: float) -> dict[str, OutputError]:
        specs = [
            each for each in self._model.outputs if each.name in expected.keys() & found.keys()
        ]
        if not specs:
            return {}
        errors = Gate(specs, {}, tolerance).judge([expected], [found]).outputs
        return {each.output: each for each in errors if not each.error <= tolerance}

    def _refusal(self, module: "Eager", where: str, fault: str, is_given: bool) -> InputError:
        cure = (
            "Make forward independent of the size, or leave that axis as in the example."
            if self._space.all and not is_given
            else "Write a branch on values with torch.where or torch.cond, or give "
            "torch.jit.script(module), which keeps both sides."
        )
        cure += " Nor may forward depend on earlier calls, or on whether gradients are on."
        if module.zeroes_padding:
            cure += (
                " Without them, a TransformerEncoder zeroes masked positions, unless it is made "
                "with enable_nested_tensor=False."
            )
        return InputError(f"The export of {module.name} is wrong {where}: {fault}.", cure)


def _is_blank(arrays: Arrays) -> bool:
    """Whether these are only placeholders for the shapes, like `torch.zeros`."""
    return all((array == array.flat[0]).all() for array in arrays.values() if array.size)
