"""The plan that a stored record describes."""

from collections.abc import Sequence
from pathlib import Path

from tacticopt.backends.protocol import Plan
from tacticopt.core.features import is_python_plugin
from tacticopt.core.record import Record


def stored_plan(folder: Path, record: Record, plugins: Sequence[str] | None = None) -> Plan:
    features = record.request.features
    if plugins is None:
        # Libraries inside the plan need not be on this machine.
        plugins = [p for p in record.plugins if is_python_plugin(p) or not features.embed_plugins]
    return Plan(
        engine=folder / record.engine_file,
        cache=folder / record.cache_file if record.cache_file else None,
        settings=record.outcome.settings,
        outputs=record.interface.outputs,
        plugins=tuple(plugins),
        features=features,
    )
