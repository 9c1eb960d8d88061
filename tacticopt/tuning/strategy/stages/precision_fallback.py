"""Mixed precision: the fewest nodes in FP32 with which FP16 or BF16 builds and passes the gate."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.record import DEFAULT, MIXED, Trial, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.probing import (
    MOST_PROBES,
    WORTH_REPAIRING,
    Prober,
    UntriedError,
    fewest,
    trial_to_repair,
)


@dataclass(frozen=True)
class PrecisionFallback:
    """Proposes the next probe for each allowed precision that has been tried and needs one."""

    # Stop once the probes outnumber the builds that are left for the other stages.
    leaves_half: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        precisions = space.accuracy_knob.values if space.offer.mixes_precisions else ()
        for precision in (each for each in precisions if each in ("fp16", "bf16")):
            probes = [trial for trial in history.at_precision(precision) if trial.origin == MIXED]
            most = min(MOST_PROBES, history.builds_left) if self.leaves_half else MOST_PROBES
            if len(probes) < most and (first := trial_to_repair(history, precision)):
                repair = _Repair(history, analysis, first)
                try:
                    repair.keep_in_fp32()
                except UntriedError as untried:
                    yield repair.proposal(untried, MIXED)


class _Repair(Prober):
    def __init__(self, history: History, analysis: Analysis, first: Trial) -> None:
        super().__init__(history, first)
        self._history = history
        self._analysis = analysis
        self._precision = history.precision_of(first.settings)

    def keep_in_fp32(self) -> None:
        """Mixed precision: keep the nodes beyond FP16's range in FP32, then bisect."""
        history, settings = self._history, self.first.settings
        if self.first.status == "failed":
            # BF16 is no faster than an FP16 engine that has passed.
            passed = {history.precision_of(each.trial.settings) for each in history.ranking}
            if self._precision == "bf16" and "fp16" in passed:
                return
            if not self.make_it_build(self._analysis.float_nodes(settings), self._keeping):
                return
        # The first trial may have inherited an earlier winner's recipe.
        precision = history.at_precision(self._precision)
        unrepaired = (t for t in precision if t is self.first or not t.recipe.fp32_nodes)
        if any(trial.is_accurate for trial in unrepaired):
            return
        plain = self._keeping(()) if self.unbuildable else self.probe(NO_RECIPE)
        doubtful = self._analysis.beyond_fp16(settings) if self._precision == "fp16" else []
        needed: list[str] = []
        if not doubtful or not self._keeping(doubtful).is_accurate:
            # Keeping more nodes in FP32 can at best reach the default baseline's accuracy.
            judged = (t for t in history.trials if t.status != "failed" and not wanders(t.accuracy))
            if any(trial.origin == DEFAULT and not trial.is_accurate for trial in judged):
                return
            needed, cleared = doubtful, set(doubtful)
            doubtful = [n for n in self._analysis.float_nodes(settings) if n not in cleared]
        if self._may_win(plain):
            fewest(doubtful, lambda nodes: self._keeping([*needed, *nodes]).is_accurate)

    def _may_win(self, trial: Trial) -> bool:
        history = self._history
        others = (
            c for c in history.ranking if history.precision_of(c.trial.settings) != self._precision
        )
        rival = next(others, None)
        if trial.status == "failed":
            return False
        return rival is None or WORTH_REPAIRING * history.screening_ms(trial) < rival.screening_ms

    def _keeping(self, nodes: Iterable[str]) -> Trial:
        kept = {*nodes, *self.unbuildable}
        ordered = tuple(
            node for node in self._analysis.float_nodes(self.first.settings) if node in kept
        )
        return self.probe(Recipe(fp32_nodes=ordered))
