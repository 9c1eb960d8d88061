"""Optuna's TPE sampler, which proposes combinations once every stage has run out."""

import itertools
import random
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution

from tacticopt.core.records.knobs import Settings, Value
from tacticopt.tuning.strategy.proposal import History

_DRAWS = 16


def explore(
    history: History, choices: dict[str, list[Value]], tried: Sequence[Settings], seed: int
) -> Settings | None:
    """Return Optuna's suggestion, or None if builds do not vary and every combination is tried."""
    # The seed differs for each draw, but is reproducible for the same search.
    seed = random.Random(f"{seed} {len(tried)}").getrandbits(32)
    for settings in map(history.space.without_idle, _draws(history, choices, seed)):
        if history.space.offer.builds_vary or settings not in tried:
            return settings
    everything = (
        dict(zip(choices, row, strict=True)) for row in itertools.product(*choices.values())
    )
    untried = [settings for settings in everything if settings not in tried]
    return random.Random(seed).choice(untried) if untried else None


def _draws(history: History, choices: dict[str, list[Value]], seed: int) -> Iterator[Settings]:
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
    times = {t.number: history.screening_ms(t) for t in history.trials if t.screening_ms}
    penalty = 2 * max(times.values(), default=1.0)
    for trial in history.comparable:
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
