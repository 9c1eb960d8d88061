"""Coordinate search: try each knob's leads, or each build route, singly and then combined.

A lead is one of a knob's likely best values.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.knobs import Settings, Value
from tacticopt.core.records.record import OPENING, OPTUNA, REPEAT, ROUTE
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.precisions import leading_precision, live_precisions

_CLEAR_GAIN = 1.005
_CLEAR_ROUTE_GAIN = 1.01
# After this many builds, routes that nobody asked for take turns with Optuna and the repeats.
_HEAD_START = 6


@dataclass(frozen=True)
class Leads:
    only_structural: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        if not (history.is_graph_settled and (precisions := live_precisions(history))):
            return
        precision = leading_precision(history, precisions)
        siblings = history.tried_in(precision)
        base = {**history.best_settings, space.accuracy_knob.name: precision}
        for knob in space.knobs:
            is_own = not (knob is space.accuracy_knob or knob.is_bundled or knob.needs_quantization)
            if is_own and (knob.is_structural or not self.only_structural):
                untried = (v for v in knob.leads if all(s[knob.name] != v for s in siblings))
                changed = (space.with_effect(knob, {**base, knob.name: v}) for v in untried)
                yield from (history.proposal(settings, OPENING) for settings in changed)


@dataclass(frozen=True)
class CombinedLeads:
    """Combines the leads that gained in separate, parallel builds.

    Skipped where builds vary, since noise would decide which leads gained.
    """

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        if history.space.offer.builds_vary or not history.ranking:
            return
        combined = history.proposal(combine_gains(history), OPENING)
        if not any(map(combined.repeats, history.trials)):
            yield combined


def combine_gains(history: History) -> Settings:
    """The best settings, with every change of one knob that has gained somewhere."""
    space, passed = history.space, [t for t in history.trials if history.space.can_win(t)]
    leading = [k.name for k in space.knobs if k.leads and k is not space.accuracy_knob]
    gains: list[tuple[float, str, Value]] = []
    for before, after in itertools.permutations(passed, 2):
        changed = [name for name, value in after.settings.items() if value != before.settings[name]]
        gain = history.screening_ms(before) / history.screening_ms(after)
        is_lead = len(changed) == 1 and changed[0] in leading and before.recipe == after.recipe
        if is_lead and gain > _CLEAR_GAIN:
            gains.append((gain, changed[0], after.settings[changed[0]]))
    start, best = space.start, history.best_settings
    ranked = sorted(gains, key=lambda each: each[0])
    return best | {name: value for _, name, value in ranked if best[name] == start[name]}


@dataclass(frozen=True)
class BuildRoutes:
    only_if_asked_for: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        is_due = space.routes_were_asked_for or not self.only_if_asked_for
        if not (is_due and space.routes and history.ranking):
            return
        base = _base(history)
        tried = [trial.settings for trial in history.comparable]
        untried = [each for each in (base, *_singles(history, base)) if each not in tried]
        origins = [each.origin for each in history.trials] + [p.origin for p in history.pending]
        beyond = -1 if space.routes_were_asked_for else origins.count(ROUTE) - _HEAD_START
        if beyond >= origins.count(OPTUNA) + origins.count(REPEAT):
            return
        # The end of a long listing may never come, so the gains are also combined on the way.
        if not untried or beyond >= 0:
            best = {name: values[0] for name, values in promising_routes(history).items()}
            untried = [base | best, *untried] if base | best not in tried else untried
        yield from (history.proposal(settings, ROUTE) for settings in untried)


def promising_routes(history: History) -> dict[str, list[Value]]:
    """Return each route's values that gained, best first, followed by the base's value."""
    if not history.space.routes:
        return {}
    base = _base(history)

    def time_of(settings: Settings) -> float | None:
        own = (t for t in history.comparable if t.settings == settings and t.status == "passed")
        return min(map(history.screening_ms, own), default=None)

    limit = (time_of(base) or float("inf")) / _CLEAR_ROUTE_GAIN
    found = {}
    for knob in history.space.routes:
        times = {value: time_of(base | {knob.name: value}) or limit for value in knob.values}
        gaining = sorted((v for v in times if times[v] < limit), key=times.__getitem__)
        found[knob.name] = [*gaining, base[knob.name]]
    return found


def _base(history: History) -> Settings:
    """Return the settings that were best when this stage began, with no route changed."""
    first = next((trial.settings for trial in history.trials if trial.origin == ROUTE), None)
    start = history.space.start
    return (first or history.best_settings) | {k.name: start[k.name] for k in history.space.routes}


def _singles(history: History, base: Settings) -> Iterator[Settings]:
    for knob in history.space.routes:
        yield from (base | {knob.name: v} for v in knob.values if v != base[knob.name])
