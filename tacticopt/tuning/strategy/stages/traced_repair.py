"""Repair by tracing: one build shows where FP16 or BF16 goes wrong, and the next mends that."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.recipe import Recipe
from tacticopt.core.records.record import REPAIR, TRACE, Trial, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.precision_fallback import (
    Prober,
    UntriedError,
    halves,
    is_ahead,
    is_beyond_repair,
    range_repair,
    trial_to_repair,
)
from tacticopt.tuning.strategy.stages.precisions import bundle_has_failed

# One fault may hide another, which shows once a repair has taken away this much of the error.
_MOST_TRACES = 2
_PROGRESS = 0.7
# A trace and a repair.
_FEWEST_BUILDS = 2


@dataclass(frozen=True)
class TracedRepair:
    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        for precision in halves(history):
            if faulty := _faulty(history, precision):
                tracing = _Tracing(history, analysis, faulty)
                try:
                    tracing.run()
                except UntriedError as untried:
                    yield tracing.proposal(untried, TRACE if untried.recipe.traced else REPAIR)


def _faulty(history: History, precision: Value) -> Trial | None:
    """The engine to mend: the first of a precision that never passed, or one in new forms."""
    space, own = history.space, history.at_precision(precision)
    misses = [t for t in own if t.screening_ms and not (t.is_accurate or wanders(t.accuracy))]
    if accurate := [trial for trial in own if trial.is_accurate]:
        proven = [trial.recipe.forms for trial in accurate]
        return next((t for t in misses if t.recipe.forms and t.recipe.forms not in proven), None)
    first = trial_to_repair(history, precision)
    if first is None or first.status == "failed":
        return None
    # The rewrites, or the guards, may take the fault away.
    if space.bundle_of(first.settings) != space.exact_bundle and not bundle_has_failed(history):
        return None
    return next((t for t in misses if t.settings == first.settings and not t.unguarded), None)


class _Tracing(Prober):
    def __init__(self, history: History, analysis: Analysis, first: Trial) -> None:
        super().__init__(history, first)
        self._history, self._analysis = history, analysis
        self._best = first

    def run(self) -> None:
        history = self._history
        if not self._is_ahead(self.first):
            return
        # An overflow needs no trace, since a run on the host shows it.
        if math.isinf(self.first.error) and self._settles(
            [range_repair(history, self._analysis, self.first)]
        ):
            return
        for _ in range(0 if is_beyond_repair(history) else _MOST_TRACES):
            traced = self._best
            if self._settles(self._repairs()) or self._best.error >= _PROGRESS * traced.error:
                return

    def proposal(self, untried: UntriedError, origin: str) -> Proposal:
        expected = self._best.error if origin == TRACE else None
        return replace(super().proposal(untried, origin), predicted_error=expected)

    def _settles(self, repairs: Iterable[Recipe]) -> bool:
        """Try each in turn, until one is accurate or has lost the lead in speed."""
        base = self._best.recipe.for_accuracy
        for repair in repairs:
            trial = self.probe(base.with_repair(repair))
            if trial.is_accurate or (trial.screening_ms and not self._is_ahead(trial)):
                return True
            self._best = min(self._best, trial, key=lambda each: each.error)
        return False

    def _repairs(self) -> tuple[Recipe, ...]:
        """Those that the trace of the most accurate engine so far suggests."""
        history, recipe = self._history, self._best.recipe.for_accuracy
        for trace in (each for each in history.traces if each.settings == self._settings):
            if replace(trace.recipe, traced=()) == recipe:
                notes = history.notes.get(trace.number)
                return notes.repairs if notes else ()
        has_time = history.builds_left >= _FEWEST_BUILDS or not history.ranking
        if has_time and (tensors := self._analysis.tracer.tensors(self._settings)):
            raise UntriedError(replace(recipe, traced=tensors))
        return ()

    def _is_ahead(self, trial: Trial) -> bool:
        return is_ahead(self._history, trial, (each.trial for each in self._history.ranking))
