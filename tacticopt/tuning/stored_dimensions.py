"""Asking about the batch axis of an entry whose record has no answer."""

from dataclasses import replace

from tacticopt.core.batching import lacks_answer
from tacticopt.core.errors import InputError
from tacticopt.store.entry import Entry


def with_dimensions(entry: Entry) -> Entry:
    """The entry with the answer, if its model is still at hand. Its folder does not change."""
    record = entry.record
    if not lacks_answer(record) or record.plugins or "engine" in record.evidence.reference:
        return entry
    # ONNX Runtime and onnx are slow to import.
    from tacticopt.reference.outputs import keeping_open
    from tacticopt.tuning.host_checks import batches_on_host
    from tacticopt.tuning.winner_graph import find_model

    try:
        path = find_model(entry, None, record.model_path)
    except InputError:
        return entry
    given, outputs = entry.checked_sets()
    inputs = [record.interface.to_model(arrays) for arrays in given]
    with keeping_open():
        dimensions = batches_on_host(path, record.model, record.request, inputs, outputs, ())
    return replace(entry, record=replace(record, dimensions=dimensions))
