"""The plan that a stored record describes."""

from collections.abc import Sequence
from pathlib import Path

from tacticopt.backends.protocol import Plan
from tacticopt.core.record import Record


def stored_plan(folder: Path, record: Record, plugins: Sequence[str] | None = None) -> Plan:
    return Plan(
        engine=folder / record.engine_file,
        cache=folder / record.cache_file if record.cache_file else None,
        settings=record.outcome.settings,
        outputs=record.interface.outputs,
        plugins=record.plugins if plugins is None else tuple(plugins),
    )
