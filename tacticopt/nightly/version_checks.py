"""Whether a new version of a model answers as the name's last version did, or scores as well."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.accuracy.comparing import WHOLESALE, drift
from tacticopt.backends.matching import stored_plan
from tacticopt.core.arrays.saved_sets import SavedSamples, load_sets
from tacticopt.core.errors import BackendError, CorruptEntryError, InputError
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Arrays
from tacticopt.nightly.manifest import ModelConfig
from tacticopt.nightly.results import VersionScores
from tacticopt.nightly.scores import Answers, DatasetRuns, RenamedSets, Scorer, new_names, scores_of
from tacticopt.nightly.staleness import Assessment
from tacticopt.store.entry import INPUTS_FILE, Entry
from tacticopt.tuning.lifecycle import Search
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs

# A loss of just the tolerance must not fail by the rounding of two shares.
_ROUNDING = 1e-9
# A model with less than this share of the other's score does not understand the samples.
_LOST = 0.5
_OTHER_FORM = (
    "Each model fails on the other's samples, so the form of the inputs or the numbers of the "
    "classes have changed. The champion's score is that on the samples that its entry keeps."
)
_FED_WITHIN = (
    "Its inputs came from the old model's first layers. With a task's `gates` and the same "
    "inputs, the figures of the two searches are compared."
)
_UNUSABLE = (BackendError, CorruptEntryError, InputError)


@dataclass(frozen=True)
class ScoreCheck:
    scores: VersionScores | None = None
    # Why the new model must be held back, unless the manifest allows a lower score.
    fault: str | None = None
    notice: str | None = None


def check_score(
    config: ModelConfig, search: Search, found: Assessment, new: Entry, scratch: Callable[[], Path]
) -> ScoreCheck:
    """A score that the labels give, but that cannot be compared, is not good enough."""
    resolved, tolerance = search.task.resolved, new.record.request.tolerance
    if resolved.dataset is None or not next(iter(resolved.dataset)).labels:
        return ScoreCheck()
    search.progress.stage("Scoring the challenger and the champion on the labels")
    scorer = Scorer(new.record.gates, resolved.gates.functions, tolerance)
    scores, obstacle = None, "It has no intact engine for this machine."
    with search.workers_for(new) as (workers, _):
        runs = DatasetRuns(search, config.options, workers, scratch())
        answers = runs.answers(new)
        try:
            if found.champion and _is_fed_within(found.champion.record, new.record):
                obstacle = _FED_WITHIN
            elif found.champion:
                obstacle = "Its outputs cannot be scored as the new model's are."
                scores = scorer.compare(runs.answers(found.champion), answers)
        except _UNUSABLE as error:
            obstacle = error.cause
    if scores is None and not scorer.can_score(answers):
        return ScoreCheck(notice="No metric fits the labels to these models, so none is scored.")
    if scores is None and (old := found.ancestor):
        scores = _as_recorded(old.record, new.record) or _on_kept_sets(search, scorer, old, new)
    if scores is None:
        return ScoreCheck(fault=f"The champion cannot be scored on the same samples. {obstacle}")
    notice = None
    if found.ancestor and (own := _each_on_its_own(search, scorer, found.ancestor, new, scores)):
        scores, notice = own, _OTHER_FORM
    scores = replace(scores, below_best=max(0.0, found.score_lost + scores.loss))
    return ScoreCheck(scores, _fault(scores, tolerance), notice)


def _is_fed_within(old: Record, new: Record) -> bool:
    """After `--from`, each version's inputs mean nothing to the other."""
    return bool(old.request.starts or new.request.starts)


def _fault(scores: VersionScores, tolerance: float) -> str | None:
    beyond = f"by more than the tolerance of {tolerance:g}"
    if scores.loss > tolerance + _ROUNDING:
        return f"The new model scores lower than the champion, {beyond}."
    if scores.loss > _ROUNDING and scores.below_best > tolerance + _ROUNDING:
        return f"Small losses add up: the name's score would fall {beyond}."
    return None


def _each_on_its_own(
    search: Search, scorer: Scorer, old: Entry, new: Entry, tonight: VersionScores
) -> VersionScores | None:
    """If each model is lost on the other's samples, beating the champion on these says nothing."""

    def is_lost(score: float | None, other: float | None) -> bool:
        return (score or 0) < _LOST * (other or 0)

    if not is_lost(tonight.champion, tonight.challenger):
        return None
    kept = _on_kept_sets(search, scorer, old, new)
    if not (kept and kept.measure == tonight.measure and is_lost(kept.challenger, kept.champion)):
        return None
    loss = (kept.champion or 0) - (tonight.challenger or 0)
    return replace(tonight, champion=kept.champion, loss=loss)


def _as_recorded(old: Record, new: Record) -> VersionScores | None:
    """The searches' own figures, if both are of the same part of one dataset."""
    parts = {
        (r.request.inputs_sha256, r.evidence.held_out_sets, r.evidence.calibration_sets)
        for r in (old, new)
    }
    figures = [r.task for r in (old, new) if r.task and r.task.is_labelled and r.task.candidate]
    return scores_of(*figures) if len(figures) == 2 and len(parts) == 1 else None


def _on_kept_sets(search: Search, scorer: Scorer, old: Entry, new: Entry) -> VersionScores | None:
    """On the samples that the old entry keeps, with its model's outputs for them."""
    was, now = old.record, new.record
    with suppress(*_UNUSABLE):
        inputs, before = old.checked_sets()
        samples = list(SavedSamples(old.checked_samples()))
        is_usable = samples and was.request.preprocess == now.request.preprocess
        if is_usable and (after := answers_on_kept_sets(search, old, new, inputs)):
            renamed = RenamedSets(before, new_names(was.model.outputs, now.model.outputs))
            return scorer.compare(Answers(renamed, samples), Answers(after, samples))
    return None


@dataclass(frozen=True)
class DriftCheck:
    # None if the two could not be compared.
    change: float | None
    notice: str | None
    is_too_much: bool


def check_drift(search: Search, old: Entry, new: Entry, limit: float | None) -> DriftCheck:
    """Compare on the inputs that `old` keeps. A limit that cannot be checked is not met."""
    with suppress(BackendError, CorruptEntryError, InputError):
        inputs, before = old.checked_sets()
        if after := answers_on_kept_sets(search, old, new, inputs):
            worst = drift(old.record.model.outputs, old.record.gates, before, after)
            is_too_much = limit is not None and worst.error > limit
            size = f"by {worst.error:.0%}" if math.isfinite(worst.error) else "beyond comparison"
            notice = (
                f"The answers drift: on the champion's inputs, {worst.output!r} differs {size} "
                "from the champion's. Check that this is the model that you meant."
            )
            is_noticed = is_too_much or worst.error > WHOLESALE
            return DriftCheck(worst.error, notice if is_noticed else None, is_too_much)
    return not_compared(limit)


def not_compared(limit: float | None) -> DriftCheck:
    notice = "The new model's answers could not be compared with the champion's on its inputs."
    return DriftCheck(None, notice, limit is not None)


def answers_on_kept_sets(
    search: Search, old: Entry, new: Entry, inputs: list[Arrays]
) -> list[Arrays]:
    """The new model's outputs for the `inputs` that `old` keeps, or none if it cannot run."""
    from tacticopt.reference.outputs import compute_reference

    was, now, plugins = old.record, new.record, search.task.resolved.plugins
    if _is_fed_within(was, now):
        return []
    is_alike = was.request.input_types == now.request.input_types
    if is_alike and was.files[INPUTS_FILE] == now.files[INPUTS_FILE]:
        return new.checked_sets()[1]
    # The model takes shapes that its engine may not.
    for_model = map(was.interface.to_model, inputs)
    custom = plugins if now.target.backend == "cpu" else ()
    ignored = now.interface.ignored_padding
    if found := compute_reference(search.task.path, for_model, False, custom, ignored):
        return found
    if not is_alike:
        return []
    with search.workers_for(old) as (workers, scratch):
        job = RunJob(stored_plan(new.folder, now, plugins), scratch / "outputs.npz", is_stored=True)
        workers.call(Jobs.run, job, search.budget.timeout_s(now.trials))
        return load_sets(job.outputs)
