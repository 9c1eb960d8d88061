"""Asking about the batch axis of an entry whose record has no answer."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.protocol import Session
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.batching import lacks_answer
from tacticopt.core.records.record import Dimension
from tacticopt.core.records.tensors import Arrays
from tacticopt.store.entry import Entry
from tacticopt.tuning.stored_session import with_session

_Answer = tuple[Dimension, ...] | None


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
    from tacticopt.store.originals_part import find_model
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
    from tacticopt.tuning.validation.batch_probe import BatchProbe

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
