"""Builds `DiagnoseOptions` from the options that the diagnostic commands share."""

from typing import Any

from tacticopt.backends.choice import BackendChoice
from tacticopt.cli.output import notify
from tacticopt.diagnose.subjects import DiagnoseOptions
from tacticopt.store.store import Store


def diagnose_options(options: dict[str, Any]) -> DiagnoseOptions:
    rest = dict(options)
    choice = BackendChoice(rest.pop("backend"), rest.pop("device"), rest.pop("cuda"))
    return DiagnoseOptions(Store(rest.pop("store")), choice, notify=notify, **rest)
