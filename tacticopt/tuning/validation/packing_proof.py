"""Asking the reference whether a model's answers depend on the positions that its mask hides.

The packed graph computes nothing there. So it must give the model's own answers on texts that are
mostly padding, when that padding holds tokens like any other, and when the packed graph hands its
pooling loud values for them.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.core.arrays.packing import Packer, with_lengths
from tacticopt.core.arrays.padding import shown
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.packing import POISON
from tacticopt.core.records.tensors import Arrays, TensorSpec, accepted_range
from tacticopt.data.resizing import Point, extent_of, set_at
from tacticopt.rewrites.pipeline import packed_graph, with_interface
from tacticopt.tuning.validation.host_checks import is_coarse, run_on_host

# The errors that rounding explains, with FP32 and with less.
_FINE, _COARSE = 1e-4, 2e-2
_ROWS = 5
# Loud enough to tip a threshold or win a maximum, and far from undoing a mask that is added.
_POISONS = (100, -100)


class PackingProbe:
    def __init__(
        self, source: BuildInput, examples: Sequence[Arrays], plugins: Sequence[str]
    ) -> None:
        """`examples` are a few sets that ran."""
        assert source.model.mask
        self._source, self._mask, self._specs = source, source.model.mask, source.model.inputs
        self._examples, self._plugins = examples, plugins
        self._run = run_on_host(source.path, plugins, source.interface.ignored_padding)
        self._tolerance = _COARSE if is_coarse(source.model) else _FINE

    def objection(self) -> str | None:
        """Why the model may not be packed."""
        source, packer = self._source, Packer(self._mask)
        try:
            graph = packed_graph(source, with_interface(source.as_given(), source.path), True)
        except BackendError as error:
            return error.cause
        run_packed, gate = run_on_host(graph, self._plugins), self._gate(source.model.outputs)
        has_run = False
        for number, arrays in enumerate(self._calls()):
            if not (expected := self._run([arrays])):
                continue
            try:
                given, _ = packer.admit(arrays)
            except InputError:
                return "its mask and its tokens differ in shape"
            poisons = _POISONS[: 1 if number else None]
            if not (found := run_packed([given | {POISON: np.array(p, "f")} for p in poisons])):
                return "the packed graph does not run"
            errors = gate.judge(expected * len(found), found).outputs
            if changed := [each.output for each in errors if each.error > self._tolerance]:
                return self._reason(changed)
            has_run = has_run or not number
        return None if has_run else "the reference does not run short texts"

    def check_ignorable(self) -> None:
        """Refuse `--ignore-padding` if it would blank positions that the model does not ignore."""
        mask, arrays = self._mask, self._short(self._few_rows(self._examples[0]))
        is_padding, changed = ~shown(arrays[mask.name], mask.fill), dict(arrays)
        for name in (name for name in mask.inputs if name != mask.name):
            changed[name] = arrays[name].copy()
            changed[name][is_padding] = np.roll(arrays[name], 1, axis=1)[is_padding]
        found = self._run([arrays, changed])
        gate = self._gate([s for s in self._source.model.outputs if s.name in mask.outputs])
        if not (found and gate.judge(found[:1], found[1:]).passed):
            raise InputError(
                f"--ignore-padding takes {mask.fill} in {mask.name!r} for padding, but the tokens "
                "at those positions change the outputs for the others.",
                "Leave it out, since this model does not ignore its padding.",
            )

    def _reason(self, changed: Sequence[str]) -> str:
        others = [name for name in changed if name not in self._mask.outputs]
        if others or self._source.request.ignore_padding:
            return f"{(others or changed)[0]!r} depends on the positions that the mask hides"
        return (
            f"{changed[0]!r} has values at the positions that the mask hides, which "
            "--ignore-padding would make zeros"
        )

    def _calls(self) -> Iterator[Arrays]:
        """The telling ones first, since a model that may not be packed should cost little."""
        first = self._few_rows(self._examples[0])
        yield (short := self._short(first))
        values = short[self._mask.name]
        odd = values.copy()
        odd[0], odd[-1] = values[0, ::-1], self._mask.fill
        yield short | {self._mask.name: odd}
        ranges = self._source.request.shapes
        for end in ("min", "max") if self._source.request.has_ranges else ():
            point = {name: getattr(each, end) for name, each in ranges.items()}
            yield self._short(self._few_rows(set_at(point, self._specs, first)))
        yield from map(self._few_rows, self._examples[:2])

    def _short(self, like: Arrays) -> Arrays:
        """Made-up tokens all along, under a mask that hides most of them."""
        mask = self._mask
        made_up = set_at(self._point_of(like), self._specs, None)
        is_float = {s.name: s.dtype.startswith("float") and not s.is_mask for s in self._specs}
        tokens = (s.name for s in self._specs if s.table_rows or is_float[s.name])
        arrays = like | {name: made_up[name] for name in tokens if name in mask.inputs}
        rows, width = like[mask.name].shape
        lengths = np.resize(np.maximum(1, [width // 2, 1, width // 3, width // 8, width - 1]), rows)
        return arrays | {mask.name: with_lengths(arrays[mask.name], mask, lengths.tolist())}

    def _few_rows(self, arrays: Arrays) -> Arrays:
        """As near to a few as the range allows, in every input that has the mask's rows."""
        ranges, point = self._source.request.shapes, dict(self._point_of(arrays))
        own = next(accepted_range(s, ranges) for s in self._specs if s.name == self._mask.name)
        rows = int(np.clip(_ROWS, own.min[0], own.max[0]))
        for name, each in ranges.items():
            if (each.min[:1], each.max[:1]) == (own.min[:1], own.max[:1]):
                point[name] = (rows, *point[name][1:])
        return set_at(point, self._specs, arrays)

    def _point_of(self, arrays: Arrays) -> Point:
        ranged = (spec for spec in self._specs if spec.name in self._source.request.shapes)
        return {spec.name: extent_of(spec, arrays[spec.name]) for spec in ranged}

    def _gate(self, outputs: Sequence[TensorSpec]) -> Gate:
        return Gate([replace(spec, selection=None) for spec in outputs], {}, self._tolerance)
