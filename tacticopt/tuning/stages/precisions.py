"""Which values of the knob that decides accuracy may still give the winner."""

from tacticopt.core.knobs import Value
from tacticopt.tuning.constraints import overshoot
from tacticopt.tuning.proposal import History

# A precision whose best is this much behind the leader's is not worth another build.
_HOPELESSLY_SLOW = 1.25
# Its weights take most of an engine, whatever the other knobs say.
_HOPELESSLY_LARGE = 1.25


def live_families(history: History) -> list[Value]:
    knob = history.space.accuracy_knob
    best: dict[Value, float] = {}
    for contender in history.ranking:
        best.setdefault(history.family_of(contender.trial.settings), contender.screening_ms)
    leader = min(best.values(), default=0.0)
    live = [
        value
        for value in knob.values
        if (best[value] <= _HOPELESSLY_SLOW * leader if value in best else True)
        and (value in best or not _is_ruled_out(history, value))
    ]
    fallbacks = [v for v in knob.fallbacks if v in best or not _is_ruled_out(history, v)]
    return live if live and not best.keys() & set(fallbacks) else live + fallbacks


def _is_ruled_out(history: History, family: Value) -> bool:
    own = history.of_family(family)
    misses = [t.accuracy for t in own if t.accuracy and t.status == "rejected"]
    misses = [miss for miss in misses if not miss.passed]
    # Another build may scrape past a near miss, but never past a wide one.
    if len(misses) >= 2 or any(m.worst.error > 2 * m.tolerance for m in misses):
        return True
    excesses = [overshoot(trial, history.space.request) for trial in own if trial.excess]
    if len(excesses) >= 4 or min(excesses, default=0.0) > _HOPELESSLY_LARGE:
        return True
    return sum(trial.status == "failed" for trial in own) >= 3
