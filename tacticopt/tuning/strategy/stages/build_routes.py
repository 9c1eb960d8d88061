"""Build routes: try each value alone on the same base, then combine the values that gained."""

from collections.abc import Iterator
from dataclasses import dataclass

from tacticopt.core.records.knobs import Settings, Value
from tacticopt.core.records.record import OPTUNA, REPEAT, ROUTE
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal

_CLEAR_GAIN = 1.01
# After this many builds, routes that nobody asked for take turns with Optuna and the repeats.
_HEAD_START = 6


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

    limit = (time_of(base) or float("inf")) / _CLEAR_GAIN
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
