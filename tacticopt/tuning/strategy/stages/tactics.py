"""Tactic search: choose tactics by their time inside the engine, not timed in isolation.

A survey build lists each layer's runner-up tactics. Probe k forces the k-th runner-up on every hot
layer at once, and is profiled. A splice then forces each layer's fastest tactic. All of these
builds are candidates, so the race decides.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import median

from tacticopt.core.records.recipe import Tactic
from tacticopt.core.records.record import ON_TACTICS, RUNNERS_UP, SPLICE, SURVEY, Trial
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal

_PROBES_A_SPLICE = 3
_MOST_PROBES = 6
# The survey, the probes and the splice.
BUILDS_FOR_A_SPLICE = _PROBES_A_SPLICE + 2
_FEWEST_BUILDS = 3
_HOT_SHARE = 0.005
# The best of several noisy times looks better than it is, so a newcomer must gain this much.
_CLEAR_GAIN = 1.02


@dataclass(frozen=True)
class Tactics:
    # Begin only if the budget has little more than one splice left.
    only_at_last_chance: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        if not (history.ranking and space.steers_tactics(history.best_settings)):
            return
        leader = history.ranking[0].trial
        own = [
            trial
            for trial in history.trials
            if trial.origin in ON_TACTICS
            and space.structure(trial.settings) == space.structure(leader.settings)
            and trial.recipe.for_accuracy == leader.recipe.for_accuracy
        ]
        if not own:
            may_begin = (
                history.builds_left < BUILDS_FOR_A_SPLICE + 2 or not self.only_at_last_chance
            )
            if may_begin and history.builds_left >= _FEWEST_BUILDS:
                recipe = replace(leader.recipe, tactics={})
                purpose = "the leader again, to learn each layer's runners-up"
                yield Proposal(
                    leader.settings, SURVEY, recipe=recipe, builds_on=leader.number, purpose=purpose
                )
        elif step := _next_step(history, own):
            yield step


def _next_step(history: History, own: Sequence[Trial]) -> Proposal | None:
    def forcing(tactics: dict[str, Tactic], origin: str, purpose: str) -> Proposal:
        recipe = replace(own[0].recipe, tactics=tactics)
        return Proposal(
            own[0].settings, origin, recipe=recipe, builds_on=own[0].number, purpose=purpose
        )

    if own[0].status == "failed" or (notes := history.notes.get(own[0].number)) is None:
        return None
    survey, total_ms = notes.survey, sum(notes.layers_ms.values())
    hot = [layer for layer in survey if notes.layers_ms.get(layer, 0.0) > _HOT_SHARE * total_ms]
    times = _times(history, own)
    best = {layer: _fastest(tactics, times[layer]) for layer, tactics in survey.items()}
    rank = sum(trial.origin == RUNNERS_UP for trial in own) + 1
    runners_up = {layer: survey[layer][rank] for layer in hot if rank < len(survey[layer])}
    # The last build is kept for the splice.
    can_probe = bool(runners_up) and rank <= _MOST_PROBES and history.builds_left >= 2
    is_due = own[-1].origin == RUNNERS_UP and not (can_probe and (rank - 1) % _PROBES_A_SPLICE)
    if is_due and all(best != trial.recipe.tactics for trial in own):
        return forcing(best, SPLICE, "with the tactics that ran best")
    if can_probe:
        return forcing(best | runners_up, RUNNERS_UP, "with each hot layer's next tactic")
    return None


def _times(history: History, own: Sequence[Trial]) -> dict[str, dict[str, list[float]]]:
    """Return times by layer and tactic.

    Inaccurate engines are skipped, since a wrong kernel may explain their times.
    """
    times: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for trial in own:
        if trial.is_accurate and (notes := history.notes.get(trial.number)):
            for layer, tactic in (trial.recipe.tactics or {}).items():
                if layer in notes.layers_ms and layer not in trial.unheeded:
                    times[layer][tactic.id].append(notes.layers_ms[layer])
    return times


def _fastest(tactics: Sequence[Tactic], times: dict[str, list[float]]) -> Tactic:
    def cost(tactic: Tactic) -> float:
        return median(times[tactic.id]) * (1.0 if tactic == tactics[0] else _CLEAR_GAIN)

    return min((tactic for tactic in tactics if tactic.id in times), key=cost, default=tactics[0])
