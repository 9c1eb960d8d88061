"""What of an entry's search keeps another runtime from running its engine: causes, with cures."""

from collections.abc import Iterator

from tacticopt.core.records.record import Record

Obstacles = Iterator[tuple[str, str]]


def other_backend(record: Record, backend: str) -> Obstacles:
    if record.target.backend != backend:
        yield f"it was tuned for {record.target}", f"Search with --backend {backend}."


def refused_options(record: Record, *options: str) -> Obstacles:
    request, features = record.request, record.request.features
    given = {
        "--outputs": request.ends,
        "--from": request.starts,
        "--input-type uint8": any(spec.dtype == "uint8" for spec in record.interface.inputs),
        "--input-format": features.input_formats,
        "--output-format": features.output_formats,
        "--strip-weights": features.strip_weights,
        "--version-compatible": features.version_compatible,
        "--plugin": record.plugins,
    }
    for option in options:
        if given[option]:
            yield f"it was tuned with {option}", "Search again without that."
