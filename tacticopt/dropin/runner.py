"""A loaded part: which calls its engine takes, and the engine's answer as PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch

from tacticopt.core.records.tensors import format_shape
from tacticopt.deploy.engine import Engine
from tacticopt.dropin.calls import Call
from tacticopt.dropin.decoders import POSITIONS
from tacticopt.dropin.effects import maker_of
from tacticopt.dropin.spans import Shapes, sizes_in
from tacticopt.store.bundles import Part, Span

_REMEMBERED_SHAPES = 4096


class Runner:
    def __init__(self, part: Part, engine: Engine) -> None:
        self.part, self.engine, self.calls = part, engine, 0
        self.make_result = maker_of(part.effects)
        self.is_on_gpu = engine.record.target.backend != "cpu"
        types = {spec.name: getattr(torch, spec.dtype) for spec in engine.inputs}
        self._inputs = [(name, types[name]) for name in part.inputs]
        self._outputs = [(o.name, getattr(torch, o.dtype), o.device != "cpu") for o in part.outputs]
        self._orders = [
            (place, each.order, tuple(map(each.order.index, sorted(each.order))))
            for place, each in enumerate(part.outputs)
            if each.order
        ]
        dimensions = {each.name: each for each in engine.record.dimensions or ()}
        self._steps = {name: each.step for name, each in dimensions.items()}
        # The search has asked the reference whether rows give together what they give apart.
        self._rows: Span | None = None
        self._row_axes: list[int] = []
        for span in part.spans:
            known = dimensions.get(span.name)
            if known and known.is_batch and len(known.outputs) == len(part.outputs):
                self._rows, self._row_axes = span, [known.outputs[o.name] for o in part.outputs]
                break
        self._misfits: dict[Shapes, str] = {}

    def obstacle(self, call: Call) -> str:
        """Why the engine does not take the call, or nothing."""
        if (misfit := self._misfits.get(call.shapes)) is None:
            if len(self._misfits) >= _REMEMBERED_SHAPES:
                self._misfits.clear()
            misfit = self._misfits[call.shapes] = self._misfit(call.shapes)
        if call.added and POSITIONS in call.added and not self.part.adds_positions:
            return "it has no positions, and the recorded calls had"
        return misfit

    def outputs(self, call: Call) -> list[Any]:
        """For a call with no obstacle. Nothing waits for a GPU, and the tensors are new."""
        rows = self._rows
        if not rows or call.shapes[rows.places[0].tensor][rows.places[0].axis] <= rows.high:
            outputs = self._run(call.tensors)
        else:
            outputs = self._in_pieces(call, rows)
        # The caller may take a view that only the module's own layout allows.
        for place, order, back in self._orders:
            outputs[place] = outputs[place].permute(order).contiguous().permute(back)
        return outputs

    def _in_pieces(self, call: Call, rows: Span) -> list[Any]:
        split = {at.tensor: call.tensors[at.tensor].split(rows.high, at.axis) for at in rows.places}
        pieces = [
            self._run([split[at][piece] if at in split else t for at, t in enumerate(call.tensors)])
            for piece in range(len(split[rows.places[0].tensor]))
        ]
        columns = zip(zip(*pieces, strict=True), self._row_axes, strict=True)
        return [torch.cat(column, axis) for column, axis in columns]

    def _run(self, tensors: Sequence[Any]) -> list[Any]:
        given, device = {}, None
        for (name, dtype), tensor in zip(self._inputs, tensors, strict=True):
            if tensor.dtype is not dtype:
                tensor = tensor.to(dtype)
            if is_cuda := tensor.is_cuda:
                device = device or tensor.device
            given[name] = tensor if is_cuda and self.is_on_gpu else tensor.numpy(force=True)
        found, outputs = self.engine(given), []
        for name, dtype, is_cuda in self._outputs:
            if not isinstance(tensor := found[name], torch.Tensor):
                tensor = torch.from_numpy(tensor)
            if tensor.dtype is not dtype or tensor.is_cuda is not is_cuda:
                tensor = tensor.to((device or "cuda") if is_cuda else "cpu", dtype)
            outputs.append(tensor)
        return outputs

    def _misfit(self, shapes: Shapes) -> str:
        part = self.part
        if (sizes := sizes_in(shapes, part.shapes, part.spans)) is None:
            pairs = zip(part.inputs, shapes, strict=True)
            listed = ", ".join(f"{name} {format_shape(shape)}" for name, shape in [*pairs][:4])
            return f"no engine takes its shapes ({listed})"
        for span in part.spans:
            size = sizes[span.name]
            if span is self._rows and span.high < size <= span.most:
                size = size % span.high or span.high
            if not span.low <= size <= span.high or (size - span.low) % self._steps.get(
                span.name, 1
            ):
                return (
                    f"no engine takes its shapes ({span.name} is {sizes[span.name]}, and was tuned "
                    f"from {span.low} to {span.high})"
                )
        return ""
