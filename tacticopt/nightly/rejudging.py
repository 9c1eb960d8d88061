"""Judging a stored engine by another request."""

from pathlib import Path

from tacticopt.backends.stored import stored_plan
from tacticopt.store.entry import Entry
from tacticopt.tuning.evaluator import Evaluator, Judged
from tacticopt.tuning.lifecycle import Search
from tacticopt.tuning.validation.reference_cache import ReferenceCache

__all__ = ["Judged", "rejudge"]


def rejudge(search: Search, entry: Entry, scratch: Path) -> Judged:
    """The caller holds the lock of the search's key. The engine is of the search's model."""
    task, store = search.task, search.store
    references = ReferenceCache(store.slot(task.key), store.slots_of(task.key.model))
    workers = search.workers_in(task.source(scratch))
    try:
        judged = Evaluator(
            workers, task.resolved, scratch, references, search.budget, search.progress
        ).judge_stored(stored_plan(entry.folder, entry.record, task.resolved.plugins))
    finally:
        workers.stop()
    references.trim()
    return judged
