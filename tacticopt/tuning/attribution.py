"""Speed-up attribution: the winner's gain over the default baseline, split into factors."""

from tacticopt.core.knobs import CUDA_GRAPH, PRECISION
from tacticopt.core.origins import SURVEY
from tacticopt.core.record import DEFAULT, Trial
from tacticopt.tuning.space import Contender, Space

BUILD_SETTINGS = "build_settings"
TACTICS = "tactics"


def gains_of(speedups: dict[str, float]) -> dict[str, float]:
    """Turn the winner's speed-up over each step's engine into each step's own factor."""
    afterwards = [*list(speedups.values())[1:], 1.0]
    return {
        cause: over / rest
        for (cause, over), rest in zip(speedups.items(), afterwards, strict=False)
    }


def steps_to(space: Space, winner: Contender, trials: list[Trial]) -> dict[str, Contender]:
    """Return the steps from the default baseline to the winner, one change at a time.

    Each cause of a gain maps to the engine from before that change.
    """
    here = space.baseline_contenders(trials).get(DEFAULT)
    if here is None:
        return {}
    steps = {}
    if here.launch != winner.launch and winner.launch in here.trial.screening_ms:
        steps[CUDA_GRAPH], here = here, Contender(here.trial, winner.launch)
    precision = winner.trial.settings.get(PRECISION)
    if here.trial.settings.get(PRECISION) != precision:
        first = next(
            trial
            for trial in trials
            if trial.settings[PRECISION] == precision
            and trial.recipe.for_accuracy == winner.trial.recipe.for_accuracy
            and winner.launch in trial.screening_ms
            and trial.same_as is None
        )
        steps[PRECISION], here = here, Contender(first, winner.launch)
    unspliced = _before_splicing(winner, trials)
    if here not in (unspliced, winner):
        steps[BUILD_SETTINGS], here = here, unspliced
    if here != winner:
        steps[TACTICS] = here
    return steps


def _before_splicing(winner: Contender, trials: list[Trial]) -> Contender:
    """The fastest engine of the winner's settings in which TensorRT chose the tactics."""
    own = winner.trial
    alike = (
        Contender(trial, winner.launch)
        for trial in trials
        if trial.settings == own.settings
        and trial.recipe.for_accuracy == own.recipe.for_accuracy
        and not _is_steered(trial)
        and winner.launch in trial.screening_ms
        and trial.same_as is None
    )
    fastest = min(alike, key=lambda each: each.screening_ms, default=winner)
    return fastest if _is_steered(own) else winner


def _is_steered(trial: Trial) -> bool:
    return bool(trial.recipe.tactics) and trial.origin != SURVEY
