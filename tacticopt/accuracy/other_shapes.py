"""The check of an engine at other shapes, for the outputs that a task metric judges.

A resized batch has no labels, and too few samples of its own for a share. So it need only be about
as near to its reference, by the default gate, as the first real batch is.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace

from tacticopt.accuracy.metrics.protocol import Metric
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Arrays

_TIMES_THE_USUAL = 3
# Eight bits may reach this error and keep their answers.
_ALWAYS_ALLOWED = 0.25


class OtherShapes:
    def __init__(self, default_metrics: Callable[[], list[Metric]]) -> None:
        self._default_metrics = default_metrics
        self._first: tuple[Arrays, Arrays] | None = None
        self._resized: list[Metric] = []

    def add(self, reference: Arrays, candidate: Arrays, is_resized: bool) -> None:
        if not is_resized:
            self._first = self._first or (reference, candidate)
            return
        self._resized = self._resized or self._default_metrics()
        for metric in self._resized:
            metric.update(reference, candidate, None)

    def failures(self) -> Iterator[OutputError]:
        for resized, usual in zip(self._resized, self._default_metrics(), strict=False):
            if self._first:
                usual.update(*self._first, None)
            for found, expected in zip(resized.result(), usual.result(), strict=True):
                if found.error > max(_ALWAYS_ALLOWED, _TIMES_THE_USUAL * expected.error):
                    detail = ", ".join(filter(None, [found.detail, "at another of its shapes"]))
                    yield replace(found, detail=detail)
