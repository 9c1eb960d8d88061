"""Layer-wise accuracy debugging for a search: which tensors to trace, and what their errors mean.

A trace is an inaccurate engine built again with inner tensors as outputs. Where their error jumps,
a block needs FP32. If the trace is accurate, its outputs have undone a fusion that is wrong.
"""

import math
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from tacticopt.accuracy.jumps import ErrorFlow, tensor_errors
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.record import Trial
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.text import counted
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.model.ir_model import read_ir
from tacticopt.model.trace_points import Block, TracePoints, thinned
from tacticopt.reference.activations import watch
from tacticopt.reference.outputs import compute_reference
from tacticopt.rewrites.pipeline import rewritten_graph, traced_graph

_MOST_TENSORS = 200
_MOST_BYTES = 512 << 20
# A trace with so many times less error than its engine has not reproduced the fault.
_MENDED = 3.0
# How many blocks before a jump each repair keeps too, since the block may amplify their rounding.
_DEPTHS = (0, 1, 3)
# The relative error that any layer may have.
_ROUNDING = {"FP16": 2.0**-11, "BF16": 2.0**-8}
# The share of the tolerance to aim at, and the most of the error's sources to keep in FP32.
_AIM = 0.8
_LARGEST_SHARE = 0.8


@dataclass(frozen=True)
class _Observed:
    blocks: dict[str, Block]
    flow: ErrorFlow

    def keeping(self, tensors: Collection[str], cause: str) -> Recipe:
        nodes = (n for name, block in self.blocks.items() if name in tensors for n in block.nodes)
        return Recipe(tuple(dict.fromkeys(nodes)), cause=cause)


class Tracer:
    def __init__(self, source: BuildInput, sets: ValidationSets, progress: Progress) -> None:
        self._source, self._sets, self._progress = source, sets, progress
        self._points, self._fitting = cache(TracePoints), cache(self._find_fitting)

    def tensors(self, settings: Settings) -> tuple[str, ...]:
        """Those to trace. There are none if ONNX Runtime cannot compute them."""
        return self._fitting(rewritten_graph(self._source, settings))

    def repairs(self, trace: Trial, index: int, found: Arrays) -> tuple[Recipe, ...]:
        """The cheapest first, each with its cause. `found` is the trace's result on that set."""
        points = self._points(rewritten_graph(self._source, trace.settings))
        tensors, precision = trace.recipe.traced, str(trace.settings[PRECISION]).upper()
        untraced = trace.predicted_error or math.inf
        if _MENDED * trace.error < untraced:
            compared = f"the error is {_worded(untraced)}, and {trace.error:.2g} with it undone"
            return _wrong_fusion(points.fusions(tensors), precision, compared)
        graph = traced_graph(self._source, trace.settings, tensors)
        worst, ignored = self._sets.all.select([index]), self._source.interface.ignored_padding
        if not (reference := compute_reference(graph, worst, False, ignored=ignored)):
            raise BackendError("ONNX Runtime cannot compute the traced tensors.")
        errors = tensor_errors(reference, [found])
        blocks = points.blocks({*tensors, *points.outputs}.intersection(errors))
        flow = ErrorFlow(errors, {name: block.sources for name, block in blocks.items()})
        tolerance, observed = self._source.request.tolerance, _Observed(blocks, flow)
        if jumps := flow.jumps(tolerance, _ROUNDING[precision]):
            return _sudden_loss(observed, jumps, precision)
        return _gradual_loss(observed, 1 - (_AIM * tolerance / untraced) ** 2, precision)

    def _find_fitting(self, graph: Path) -> tuple[str, ...]:
        if not (tensors := self._points(graph).tensors):
            return ()
        self._progress.stage("Choosing the tensors to trace")
        sets = self._sets.all
        largest = max(range(len(sets)), key=lambda index: sum(sets.bytes_needed(index).values()))
        try:
            seen = watch(read_ir(graph), graph.parent, tensors, sets.select([largest]))
        except InputError:
            return ()
        sizes = {name: 4 * each.size for name, each in (seen or {}).items() if each.size}
        return tuple(thinned(sizes, _MOST_TENSORS, _MOST_BYTES))


def _wrong_fusion(
    fusions: dict[str, tuple[str, ...]], precision: str, compared: str
) -> tuple[Recipe, ...]:
    kinds = list(fusions.values())
    likeliest = f"In {precision}, TensorRT wrongly fuses {next(iter(fusions))}: {compared}."
    unknown = f"In {precision}, TensorRT gets a fusion wrong: {compared}."
    return (
        Recipe(barriers=kinds[0], cause=likeliest),
        Recipe(barriers=_all_of(kinds[: (len(kinds) + 1) // 2]), cause=unknown),
        Recipe(barriers=_all_of(kinds), cause=unknown),
        # FP32 gets other kernels, for a TensorRT that sees through a barrier.
        Recipe(kinds[0], cause=likeliest),
    )


def _sudden_loss(observed: _Observed, jumps: list[str], precision: str) -> tuple[Recipe, ...]:
    blocks, flow = observed.blocks, observed.flow
    worst = max(jumps, key=flow.errors.__getitem__)
    others = f", and in {counted(len(jumps) - 1, 'other block')}" * (len(jumps) > 1)
    cause = (
        f"{precision} loses accuracy in {blocks[worst].name}, where the error jumps from "
        f"{flow.incoming[worst]:.2g} to {_worded(flow.errors[worst])}{others}."
    )
    kept, repairs = set(jumps), []
    readers = {name for name, block in blocks.items() if kept.intersection(block.sources)}
    for depth in range(_DEPTHS[-1] + 1):
        # A tensor that is out of range needs FP32 in its readers too.
        with_readers = math.isinf(flow.errors[worst]) or depth == _DEPTHS[-1]
        if depth in _DEPTHS:
            repairs.append(observed.keeping(kept | readers if with_readers else kept, cause))
        kept |= {source for name in kept for source in blocks[name].sources}
    return tuple(repairs)


def _gradual_loss(observed: _Observed, excess: float, precision: str) -> tuple[Recipe, ...]:
    """`excess` is the share of the squared error that has to go."""
    blocks = counted(len(observed.blocks), "block")
    cause = f"{precision}'s rounding adds up over {blocks}, and none of them is at fault alone."
    shares = (min(_LARGEST_SHARE, share) for share in (excess, (1 + excess) / 2))
    return tuple(observed.keeping(observed.flow.largest_steps(each), cause) for each in shares)


def _all_of(groups: Iterable[Iterable[str]]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(node for group in groups for node in group))


def _worded(error: float) -> str:
    return f"{error:.2g}" if math.isfinite(error) else "NaN or infinity"
