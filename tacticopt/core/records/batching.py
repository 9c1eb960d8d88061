"""Whether a server may join an engine's requests into batches, and what becomes of its graph."""

from collections.abc import Sequence

from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.record import Dimension, Record
from tacticopt.core.records.tensors import Arrays, ShapeRange, accepted_range


def has_batch_axis(record: Record) -> bool:
    """Whether all of the model's tensors lead with one dimension that was found to be a batch."""
    leading = _leading_dimension(record)
    return bool(leading and leading.is_batch and set(leading.outputs.values()) == {0})


def lacks_answer(record: Record) -> bool:
    """Whether the engine takes several rows, and the record does not say if they are a batch."""
    ranges = record.request.shapes.values()
    return record.dimensions is None and any(each.max[:1] > (1,) for each in ranges)


def why_unbatched(record: Record) -> str | None:
    """Why requests are not joined, with the cure, where the model's shapes alone would allow it."""
    if lacks_answer(record):
        return (
            "Requests are not batched, since this entry does not say whether its rows are "
            "independent. To find out, repeat its search with --force."
        )
    if (leading := _leading_dimension(record)) and not leading.is_batch:
        return (
            f"Requests are not batched, since {leading.name} is no batch: {leading.objection}. "
            "To batch them, export the model with a first axis whose rows are independent."
        )
    return None


def max_batch_size(record: Record, outputs: Sequence[Arrays]) -> int:
    """The most requests in a batch, or 0 if the first dimension is not Triton's to batch.

    An engine of one row counts as batched if it has a CUDA graph, as Triton launches no other's.
    """
    model = record.interface
    ranges = (accepted_range(spec, model.shapes) for spec in model.inputs)
    leads = {ShapeRange(each.min[:1], each.opt[:1], each.max[:1]) for each in ranges}
    if len(leads) != 1 or (lead := leads.pop()).min != (1,):
        return 0
    if lead.max != (1,):
        return lead.max[0] if has_batch_axis(record) else 0
    is_one_row = all(array.shape[:1] == (1,) for each in outputs for array in each.values())
    holds_shape = any(spec.holds_shape for spec in model.inputs)
    return int(is_one_row and not holds_shape and bool(record.outcome.settings.get(CUDA_GRAPH)))


def loses_graph(record: Record, max_batch: int) -> bool:
    """Whether Triton would drop the engine's CUDA graph.

    Under `max_batch_size: 0` it files a graph as of batch size 0, and looks for one of size 1.
    """
    has_graph = bool(record.outcome.settings.get(CUDA_GRAPH))
    return has_graph and not max_batch and record.target.backend == "tensorrt"


def _leading_dimension(record: Record) -> Dimension | None:
    first_axes = {spec.name: 0 for spec in record.model.inputs}
    return next((each for each in record.dimensions or () if each.inputs == first_axes), None)
