"""Running a stored engine in this process, and asking about a batch axis that its record lacks."""

from collections.abc import Callable, Sequence
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import TypeVar

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import match_machine, stored_plan
from tacticopt.backends.protocol import Session
from tacticopt.core.errors import BackendError, InputError, MachineError, NoMatchingEntryError
from tacticopt.core.records.record import Dimension
from tacticopt.core.records.serving import lacks_answer
from tacticopt.core.records.tensors import Arrays
from tacticopt.gpu.lock import holding_device
from tacticopt.store.entry import Entry

_Answer = tuple[Dimension, ...] | None

T = TypeVar("T")


def with_dimensions(entry: Entry, choice: BackendChoice | None = None) -> Entry:
    """The entry with its model's answer, or with `choice` its engine's. Its folder is as it was."""
    if not lacks_answer(entry.record):
        return entry
    dimensions = _of_model(entry)
    if dimensions is None and choice:
        dimensions = with_session(entry, choice, partial(_of_engine, entry))
    return replace(entry, record=replace(entry.record, dimensions=dimensions))


def _of_model(entry: Entry) -> _Answer:
    record = entry.record
    if record.plugins or "engine" in record.evidence.reference:
        return None
    # ONNX Runtime and onnx are slow to import.
    from tacticopt.reference.outputs import keeping_open
    from tacticopt.store.originals import find_model
    from tacticopt.tuning.validation.host_checks import batches_on_host

    try:
        path = find_model(entry, None, record.model_path)
    except InputError:
        return None
    given, outputs = entry.checked_sets()
    inputs = [record.interface.to_model(arrays) for arrays in given]
    with keeping_open():
        return batches_on_host(path, record.model, record.request, inputs, outputs, ())


def _of_engine(entry: Entry, session: Session) -> _Answer:
    """Only a yes counts: a no may come from the engine's rounding, or from its range."""
    from tacticopt.tuning.validation.host_checks import BatchProbe

    record = entry.record

    def run(asked: Sequence[Arrays]) -> list[Arrays] | None:
        with suppress(BackendError, InputError):
            return [session.run(record.interface.to_engine(arrays)) for arrays in asked]
        return None

    given, _ = entry.checked_sets()
    inputs = [record.interface.to_model(arrays) for arrays in given]
    probe = BatchProbe(record.model, record.request, run, is_coarse=True)
    dimensions = probe.dimensions(inputs, [session.run(arrays) for arrays in given])
    return dimensions if any(each.is_batch for each in dimensions) else None


def with_session(entry: Entry, choice: BackendChoice, use: Callable[[Session], T]) -> T | None:
    """What `use` returns, or None if the engine does not run here."""
    entry.verify_engine()
    try:
        _, runtime = match_machine([entry], replace(choice, name=entry.record.target.backend))
        plan = stored_plan(entry.folder, entry.record)
    except (InputError, MachineError, NoMatchingEntryError):
        return None
    with (
        holding_device(runtime.device_id, nullcontext),
        suppress(BackendError),
        closing(runtime.open(plan)) as session,
    ):
        return use(session)
    return None
