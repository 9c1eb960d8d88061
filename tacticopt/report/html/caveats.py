"""Warnings that the report shows with a record's figures."""

from collections.abc import Iterator

from tacticopt.core.records.record import Record
from tacticopt.report.html.runners import Runner

# Loads of one engine on a quiet machine lie a few percent apart.
_UNSTEADY = 0.1


def caveats_of(record: Record, winner: Runner) -> Iterator[str]:
    yield from record.notices
    if record.evidence.made_up_inputs:
        yield "Accuracy was checked on made-up inputs, which may not show what real ones do."
    # A p99 rests on a few samples, so it varies that much anyway.
    if winner.spread > _UNSTEADY and record.request.objective != "p99":
        yield (
            f"The winner's slowest load took {winner.spread:.0%} longer than its fastest. "
            "The intervals allow for that; `tacticopt bench` looks for the cause."
        )
