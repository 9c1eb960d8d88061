"""One build for each precision, and which precisions may still give the winner.

The expert baseline's settings are built again with FP32 for the nodes that FP16 would spoil.
"""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.knobs import Settings, Value
from tacticopt.core.records.recipe import Recipe, quantized_type
from tacticopt.core.records.record import INHERITED, OPENING, Trial, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.space import overshoot

# A precision whose best is this much behind the leader's is not worth another build.
_HOPELESSLY_SLOW = 1.25
_CLEARLY_BEHIND = 1.03
# A precision this far above a size limit is dropped: weights dominate, whatever the knobs.
_HOPELESSLY_LARGE = 1.25


@dataclass(frozen=True)
class Precisions:
    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space, knob = history.space, history.space.accuracy_knob
        for precision in live_precisions(history):
            is_due = precision in (*knob.leads, *knob.fallbacks)
            if is_due and not any(map(space.is_exact, history.tried_in(precision))):
                bundle = _first_bundle(history, precision)
                yield history.proposal({**space.start, **bundle, knob.name: precision}, OPENING)


def _first_bundle(history: History, precision: Value) -> Settings:
    """All exact rewrites, or the leader's if they are likely to spoil this build."""
    space, best = history.space, history.best_settings
    # 8 bits are given up on one slow build, so that build must not carry a known handicap.
    if bundle_has_failed(history) or (quantized_type(precision) and _bundle_has_lost(history)):
        return space.exact_bundle | {k.name: best[k.name] for k in space.bundled if k.is_exact}
    return space.exact_bundle


def _bundle_has_lost(history: History) -> bool:
    """Whether the exact rewrites together are clearly behind at the leader's precision."""
    space, precision = history.space, history.precision_of(history.best_settings)
    own = [
        each for each in history.ranking if history.precision_of(each.trial.settings) == precision
    ]
    bundled = (each for each in own if space.bundle_of(each.trial.settings) == space.exact_bundle)
    fastest = next(bundled, None)
    return fastest is not None and fastest.screening_ms > _CLEARLY_BEHIND * own[0].screening_ms


def bundle_has_failed(history: History) -> bool:
    """Whether the exact rewrites together spoiled a precision that works without some of them."""
    space = history.space

    def is_bundle(trial: Trial) -> bool:
        return space.bundle_of(trial.settings) == space.exact_bundle

    def spoils(trial: Trial) -> bool:
        siblings = history.at_precision(history.precision_of(trial.settings))
        others = (t for t in siblings if not is_bundle(t) and t.recipe == trial.recipe)
        if trial.status == "failed":
            return any(other.status != "failed" for other in others)
        if wanders(trial.accuracy):
            return any(other.accuracy and not wanders(other.accuracy) for other in others)
        return not trial.is_accurate and any(other.is_accurate for other in others)

    return any(spoils(trial) for trial in history.telling if is_bundle(trial))


def leading_precision(history: History, precisions: list[Value]) -> Value:
    best = history.precision_of(history.best_settings)
    return best if best in precisions else precisions[0]


def live_precisions(history: History) -> list[Value]:
    """The values of the accuracy knob that are worth another build."""
    knob = history.space.accuracy_knob
    best: dict[Value, float] = {}
    for contender in history.ranking:
        best.setdefault(history.precision_of(contender.trial.settings), contender.screening_ms)
    leader = min(best.values(), default=0.0)
    live = [
        value
        for value in knob.values
        if (best[value] <= _HOPELESSLY_SLOW * leader if value in best else True)
        and not _has_lost_quantized(history, value)
        and (value in best or not (_is_ruled_out(history, value) or _must_wait(history, value)))
    ]
    fallbacks = [v for v in knob.fallbacks if v in best or not _is_ruled_out(history, v)]
    return live if live and not best.keys() & set(fallbacks) else live + fallbacks


def _has_lost_quantized(history: History, precision: Value) -> bool:
    """Until 8 bits lead, only their own stage spends builds on them."""
    leader = history.precision_of(history.best_settings) if history.ranking else precision
    if leader == precision or quantized_type(precision) not in history.space.offer.quantizable:
        return False
    own = history.at_precision(precision)
    return any(trial.screening_ms and trial.origin != INHERITED for trial in own)


def _must_wait(history: History, precision: Value) -> bool:
    """Whether a second choice, like BF16, must wait until the first fails or needs FP32 nodes."""
    knob = history.space.accuracy_knob
    first = knob.values[0]
    if precision not in knob.second_choices or first in knob.second_choices:
        return False
    own = [trial for trial in history.at_precision(first) if history.space.is_exact(trial.settings)]
    if any(trial.status == "passed" and not trial.recipe.fp32_nodes for trial in own):
        return True
    return not own or any(history.precision_of(each.settings) == first for each in history.waiting)


def _is_ruled_out(history: History, precision: Value) -> bool:
    """Whether a precision has failed too often or too widely to get another build.

    Trials with an inexact rewrite do not count, since the rewrite may be at fault. Accuracy misses
    and failed loads count only once the exact rewrites, which may fix them, have been tried.
    """
    space = history.space
    own = [trial for trial in history.at_precision(precision) if space.is_exact(trial.settings)]
    misses = [t.accuracy for t in own if t.accuracy and t.status == "rejected"]
    misses = [miss for miss in misses if not miss.passed]
    has_bundle = any(space.bundle_of(trial.settings) == space.exact_bundle for trial in own)
    cannot_load = any(t.failed_to_load for t in own) and all(t.status == "failed" for t in own)
    if not has_bundle and not bundle_has_failed(history):
        misses = []
    elif cannot_load:
        return True
    # Another build may scrape past a near miss, but never past a wide one.
    if len(misses) >= 2 or any(m.worst.error > 2 * m.tolerance for m in misses):
        return True
    excesses = [overshoot(trial, history.space.request) for trial in own if trial.excess]
    if len(excesses) >= 4 or min(excesses, default=0.0) > _HOPELESSLY_LARGE:
        return True
    return sum(trial.status == "failed" for trial in own) >= 3


@dataclass(frozen=True)
class GuardedExpert:
    """An unguarded expert cannot win, so its precision needs another build to stay in the race."""

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        expert = next((t for t in history.trials if t.unguarded and space.allows(t.settings)), None)
        if expert is None:
            return
        twin = Proposal(expert.settings, OPENING, recipe=Recipe(fp32_nodes=expert.unguarded))
        precision = history.precision_of(expert.settings)
        is_waiting = any(
            history.precision_of(each.settings) == precision for each in history.waiting
        )
        has_stand_in = any(
            space.can_win(t) or twin.repeats(t) for t in history.at_precision(precision)
        )
        if not (is_waiting or has_stand_in):
            yield twin
