"""The check of an engine at other shapes, for the outputs that a task metric judges.

Resized sets have no labels, and few samples. So an engine fails there if more answers change than
chance can explain, or if any change while its outputs are far noisier than on a real batch.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tacticopt.accuracy.intervals import chance_of_at_least, wilson
from tacticopt.accuracy.metrics.protocol import Metric
from tacticopt.accuracy.metrics.task import Changes, TaskMetric
from tacticopt.core.arrays.samples import Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Arrays

# How often an engine that is just within the tolerance may fail by chance.
_BY_CHANCE = 1e-3
# The decisions of one sample tend to fail together.
_MOST_FROM_ONE_SAMPLE = 20
# Limits on the default gate's error: a floor, and a multiple of the error on a real batch. Eight
# bits may reach the first floor and keep their answers.
_GARBAGE = 0.25, 3
_IF_ANSWERS_CHANGE = 0.05, 10

_Pair = tuple[Arrays, Arrays]


@dataclass
class _Shape:
    first: _Pair
    # For each task metric that can count changes, one that sees only this shape's sets.
    counting: dict[TaskMetric, TaskMetric] = field(default_factory=dict)
    rows: int = 0
    copies: int = 0


class OtherShapes:
    def __init__(
        self, tasks: Sequence[TaskMetric], default_metrics: Callable[[TaskMetric], list[Metric]]
    ) -> None:
        self._tasks, self._default_metrics = tasks, default_metrics
        self._first: _Pair | None = None
        self._shapes: dict[object, _Shape] = {}

    def add(self, reference: Arrays, candidate: Arrays, samples: Samples) -> None:
        if not self._tasks:
            return
        if not samples.is_resized:
            self._first = self._first or (reference, candidate)
            return
        key = samples.size, *(array.shape for array in reference.values())
        if (shape := self._shapes.get(key)) is None:
            siblings = {task: each for task in self._tasks if (each := task.sibling())}
            shape = self._shapes[key] = _Shape((reference, candidate), siblings)
        shape.rows += max(1, samples.rows)
        shape.copies += len(samples.copies or ())
        for sibling in shape.counting.values():
            # An output may be too small to read at the end of its range.
            with suppress(InputError):
                sibling.add(reference, candidate, samples._replace(copies=None))

    def failures(self) -> Iterator[OutputError]:
        for task in self._tasks if self._shapes else ():
            usual = self._default_errors(task, self._first)
            for shape in self._shapes.values():
                for found in self._failures_at(shape, task, usual):
                    detail = ", ".join(filter(None, [found.detail, "at another of its shapes"]))
                    yield replace(found, detail=detail)

    def _failures_at(
        self, shape: _Shape, task: TaskMetric, usual: Sequence[OutputError]
    ) -> Iterator[OutputError]:
        limits = [_GARBAGE]
        if sibling := shape.counting.get(task):
            share, decisions = sibling.changes()
            allowed = max(task.tolerance, _at_most(task.changes()))
            trials = min(decisions, _MOST_FROM_ONE_SAMPLE * sibling.samples)
            trials = math.ceil(trials * (1 - shape.copies / shape.rows))
            is_sure = chance_of_at_least(round(share * trials, 6), trials, allowed) < _BY_CHANCE
            if sibling.is_faulty or (share > allowed and is_sure):
                yield from sibling.result()
                return
            if share > allowed:
                limits.append(_IF_ANSWERS_CHANGE)
            elif decisions and task.may_shift:
                return
        for found, real in zip(self._default_errors(task, shape.first), usual, strict=True):
            if any(found.error > max(floor, times * real.error) for floor, times in limits):
                yield found

    def _default_errors(self, task: TaskMetric, pair: _Pair | None) -> list[OutputError]:
        metrics = self._default_metrics(task)
        if pair:
            for metric in metrics:
                metric.update(*pair, None)
        return [error for metric in metrics for error in metric.result()]


def _at_most(changes: Changes) -> float:
    """The share that the engine may be changing on real sets. With labels it may be high."""
    share, decisions = changes
    return wilson(min(share, 1) * decisions, decisions)[1] if share and decisions else 0.0
