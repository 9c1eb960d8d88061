"""An entry's shapes, as options that can be pasted into a command."""

from tacticopt.core.records.record import Record
from tacticopt.core.records.shape_text import point_options, range_options
from tacticopt.core.records.tensors import accepted_range


def timed_shapes(record: Record) -> str | None:
    """None where served shapes were timed, since each of those is listed with its own latency."""
    inputs, request = record.model.inputs, record.request
    point = {name: each.opt for name, each in request.shapes.items()}
    point = point or {spec.name: accepted_range(spec, {}).opt for spec in inputs}
    return point_options(inputs, point) if point and not request.served else None


def accepted_shapes(record: Record) -> str | None:
    """None for an engine of one shape."""
    ranges = record.request.shapes
    has_range = any(each.min != each.max for each in ranges.values())
    return range_options(record.model.inputs, ranges) if has_range else None


def interface_rows(record: Record) -> list[tuple[str, str, str]]:
    """Each tensor's role, name and form, unless the timed shapes say the same."""
    timed = (timed_shapes(record) or "").removeprefix("--shapes ").split(",")
    return [row for row in record.interface.describe() if f"{row[1]}:{row[2]}" not in timed]


def batch_size(record: Record) -> float | None:
    """The samples in a timed call, if every input and output leads with the same dimension."""
    model, request = record.model, record.request
    leads = {spec.dims[:1] for spec in (*model.inputs, *model.outputs)}
    if len(leads) != 1 or any(len(s.dims) < 2 or s.holds_shape for s in model.inputs):
        return None
    first = model.inputs[0]
    if not request.served:
        return accepted_range(first, request.shapes).opt[0]
    optimum = accepted_range(first, request.shapes).opt
    return sum(each.weight * each.shapes.get(first.name, optimum)[0] for each in request.served)
