"""Whether a new version of a model answers as the name's last version did."""

import math
from contextlib import suppress
from dataclasses import dataclass

from tacticopt.accuracy.drift import WHOLESALE, drift
from tacticopt.backends.stored import stored_plan
from tacticopt.core.arrays.saved_sets import load_sets
from tacticopt.core.errors import BackendError, CorruptEntryError, InputError
from tacticopt.core.records.tensors import Arrays
from tacticopt.store.entry import INPUTS_FILE, Entry
from tacticopt.tuning.lifecycle import Search
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs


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
    is_alike = was.request.input_types == now.request.input_types
    if is_alike and was.files[INPUTS_FILE] == now.files[INPUTS_FILE]:
        return new.checked_sets()[1]
    # The model takes shapes that its engine may not.
    for_model = map(was.interface.to_model, inputs)
    custom = plugins if now.target.backend == "cpu" else ()
    if found := compute_reference(search.task.path, for_model, False, custom):
        return found
    if not is_alike:
        return []
    with search.workers_for(old) as (workers, scratch):
        job = RunJob(stored_plan(new.folder, now, plugins), scratch / "outputs.npz", is_stored=True)
        workers.call(Jobs.run, job, search.budget.timeout_s(now.trials))
        return load_sets(job.outputs)
