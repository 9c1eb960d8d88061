"""Judging a stored engine by another request, as a search of that request judges its winner."""

from dataclasses import dataclass
from pathlib import Path

from tacticopt.accuracy.gate import without_samples
from tacticopt.backends.repeating import CHECKING_S
from tacticopt.backends.stored import stored_plan
from tacticopt.core.record import Accuracy, Evidence
from tacticopt.store.entry import Entry
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.lifecycle import Search
from tacticopt.tuning.reference_cache import ReferenceCache
from tacticopt.tuning.reference_outputs import ReferenceOutputs
from tacticopt.tuning.stand_ins import winners_stand_ins
from tacticopt.tuning.validation import FinalCheck, Validator


@dataclass(frozen=True)
class Judged:
    """One engine's own results on all of a request's input sets."""

    accuracy: Accuracy
    evidence: Evidence
    final: FinalCheck
    # The sets for an entry to keep, if the engine passed.
    files: list[Path]


def rejudge(search: Search, entry: Entry, scratch: Path) -> Judged:
    """The caller holds the lock of the search's key. The engine is of the search's model."""
    # Optuna comes with this, which a night without a challenger has no use for.
    from tacticopt.tuning.tune import save_inputs

    task, progress, settings = search.task, search.progress, entry.record.outcome.settings
    source, timeout_s = task.source(scratch), search.budget.timeout_s([])
    cache = ReferenceCache(search.store.slot(task.key), search.store.slots_of(task.key.model))
    plan = stored_plan(entry.folder, entry.record, task.resolved.plugins)
    workers = search.workers_in(source)
    try:
        sets = save_inputs(source, task.resolved, workers, progress)
        candidates = CandidateFiles(scratch, source, workers.facts)
        reference = ReferenceOutputs(source, sets, workers, candidates, cache, progress, timeout_s)
        validator = Validator(source, task.resolved, sets, reference, workers, progress)
        accuracy = without_samples(validator.accuracy_of_stored(plan, timeout_s))
        final = FinalCheck()
        if accuracy.passed:
            final = validator.final_check(plan, accuracy, CHECKING_S, timeout_s)
        accuracy = final.veto or accuracy
        files = validator.save_for_entry(settings) if accuracy.passed else []
        files += winners_stand_ins(source, plan, workers, timeout_s) if files else []
    finally:
        workers.stop()
    cache.trim()
    return Judged(accuracy, validator.evidence(settings, final), final, files)
