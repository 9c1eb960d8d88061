"""What to build next: the baselines, a short list of likely winners, then Optuna's ideas."""

import itertools
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from tacticopt.core.knobs import Settings, Value
from tacticopt.core.record import Trial
from tacticopt.tuning.head_start import GIVEN_CACHE, INHERITED, ON_A_CACHE, HeadStart
from tacticopt.tuning.space import Space

_DRAWS = 16
# A precision whose best is this much behind the leader's is not worth another build.
_HOPELESSLY_SLOW = 1.25


@dataclass(frozen=True)
class Proposal:
    settings: Settings
    origin: str
    cache: Path | None = None


class Proposer:
    def __init__(self, space: Space, seed: int, head_start: HeadStart) -> None:
        self._space = space
        self._head_start = head_start
        self._seed = seed
        self._family = space.accuracy_knob.name

    def propose(
        self, trials: Sequence[Trial], on_disk: Sequence[Trial], pending: Sequence[Proposal] = ()
    ) -> Proposal | None:
        """None when nothing is left to try. `on_disk` are the trials whose engines still exist."""
        waiting = [each.settings for each in pending if each.origin not in ON_A_CACHE]
        for proposal in self._essentials(trials, on_disk):
            if proposal.settings not in waiting:
                return proposal
        origins = [*(trial.origin for trial in trials), *(each.origin for each in pending)]
        if self._head_start.given and GIVEN_CACHE not in origins:
            return Proposal(self._space.start, GIVEN_CACHE, self._head_start.given)
        families = self._live_families(trials)
        if not families:
            return None
        tried = [trial.settings for trial in trials] + waiting
        ranking = self._space.ranking(list(trials))
        best = ranking[0].trial.settings if ranking else self._space.start
        for settings in self._opening(best, families, tried):
            if settings not in tried:
                return Proposal(settings, "opening")
        if self._space.offer.repeat_best and ranking and trials[-1].origin != "repeat":
            return Proposal(best, "repeat")
        return self._explore(trials, families, tried)

    def _essentials(self, trials: Sequence[Trial], on_disk: Sequence[Trial]) -> Iterator[Proposal]:
        """What the race cannot do without: one engine that may win, and the baselines."""
        space = self._space
        built = space.baseline_contenders(list(on_disk))
        missing = [
            Proposal(settings, name)
            for name, settings in space.baselines.items()
            # A crash may have been bad luck, so a baseline gets a second try.
            if name not in built
            and sum(t.settings == settings and t.status == "failed" for t in trials) < 2
        ]
        ranking = space.ranking(list(trials))
        if ranking and not space.ranking(list(on_disk)):
            yield Proposal(ranking[0].trial.settings, "repeat")
        # The likeliest winner goes first, so that the smallest budget stores a good engine.
        first = space.nearest(self._head_start.settings)
        if not trials and first not in space.baselines.values():
            yield Proposal(first, INHERITED if self._head_start.settings else "opening")
        yield from sorted(missing, key=lambda proposal: proposal.settings != first)

    def _live_families(self, trials: Sequence[Trial]) -> list[Value]:
        """The values of the knob that decides accuracy which may still give the winner."""
        knob, space = self._space.accuracy_knob, self._space
        best: dict[Value, float] = {}
        for contender in space.ranking(list(trials)):
            best.setdefault(contender.trial.settings[knob.name], contender.screening_ms)
        leader = min(best.values(), default=0.0)
        live = [
            value
            for value in knob.values
            if (best[value] <= _HOPELESSLY_SLOW * leader if value in best else True)
            and (value in best or not self._is_ruled_out(value, trials))
        ]
        fallbacks = [v for v in knob.fallbacks if v in best or not self._is_ruled_out(v, trials)]
        return live if live and not best.keys() & set(fallbacks) else live + fallbacks

    def _is_ruled_out(self, value: Value, trials: Sequence[Trial]) -> bool:
        own = [trial for trial in trials if trial.settings[self._family] == value]
        misses = [t.accuracy for t in own if t.accuracy and t.status == "rejected"]
        # Another build may scrape past a near miss, but never past a wide one.
        if len(misses) >= 2 or any(m.worst.error > 2 * m.tolerance for m in misses):
            return True
        return sum(trial.status == "failed" for trial in own) >= 3

    def _opening(
        self, best: Settings, families: list[Value], tried: list[Settings]
    ) -> Iterator[Settings]:
        """One lead at a time, each on top of the best settings so far."""
        knob = self._space.accuracy_knob
        allowed = [settings for settings in tried if self._space.allows(settings)]
        for family in families:
            is_due = family in (*knob.leads, *knob.fallbacks)
            if is_due and all(settings[knob.name] != family for settings in allowed):
                yield {**self._space.start, knob.name: family}
        family = best[knob.name] if best[knob.name] in families else families[0]
        siblings = [settings for settings in allowed if settings[knob.name] == family]
        for other in self._space.knobs:
            for lead in other.leads if other is not knob else ():
                if all(settings[other.name] != lead for settings in siblings):
                    yield {**best, knob.name: family, other.name: lead}

    def _explore(
        self, trials: Sequence[Trial], families: list[Value], tried: list[Settings]
    ) -> Proposal | None:
        choices = {knob.name: list(knob.values) for knob in self._space.knobs}
        choices[self._family] = families
        # Every draw of a search differs, and the same search draws the same again.
        seed = random.Random(f"{self._seed} {len(tried)}").getrandbits(32)
        for settings in self._draws(trials, choices, seed):
            if self._space.offer.builds_vary or settings not in tried:
                return Proposal(settings, "optuna")
        everything = (
            dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())
        )
        untried = [settings for settings in everything if settings not in tried]
        return Proposal(random.Random(seed).choice(untried), "optuna") if untried else None

    def _draws(
        self, trials: Sequence[Trial], choices: dict[str, list[Value]], seed: int
    ) -> Iterator[Settings]:
        """TPE's suggestions, from a scratch study.

        The lasting study's choices cannot shrink as precisions are ruled out, and the draws that
        are turned down would litter it.
        """
        space: dict[str, BaseDistribution] = {
            name: CategoricalDistribution(values) for name, values in choices.items()
        }
        study = optuna.create_study(
            sampler=optuna.samplers.TPESampler(n_startup_trials=0, n_ei_candidates=8, seed=seed)
        )
        times = {t.number: self._space.contender(t).screening_ms for t in trials if t.screening_ms}
        penalty = 2 * max(times.values(), default=1.0)
        for trial in trials:
            if all(trial.settings.get(name) in values for name, values in choices.items()):
                value = times[trial.number] if trial.status == "passed" else penalty
                study.add_trial(
                    optuna.trial.create_trial(
                        params=dict(trial.settings), distributions=space, value=value
                    )
                )
        for _ in range(_DRAWS):
            draw = study.ask(space)
            study.tell(draw, state=optuna.trial.TrialState.FAIL)
            yield {name: draw.params[name] for name in choices}
