"""Builds a `Setting` from the options that the diagnostic commands share."""

from typing import Any

from tacticopt.backends.choice import BackendChoice
from tacticopt.cli.output import notify
from tacticopt.diagnose.subjects import Setting
from tacticopt.store.store import Store


def setting_of(options: dict[str, Any]) -> Setting:
    rest = dict(options)
    choice = BackendChoice(rest.pop("backend"), rest.pop("device"), rest.pop("cuda"))
    return Setting(Store(rest.pop("store")), choice, notify=notify, **rest)
