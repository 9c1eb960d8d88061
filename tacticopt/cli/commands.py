"""The table of commands. Each is imported on first use, so that none pays for the others."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

# Each command's module in this package, and its function there.
_COMMANDS = {
    "bench": "bench:bench",
    "completion": "completion:completion",
    "convert": "convert:convert",
    "doctor": "doctor:doctor",
    "export": "export:export",
    "from-trtexec": "from_trtexec:from_trtexec",
    "import": "importing:import_entries",
    "list": "listing:list_entries",
    "path": "path:path",
    "plan": "plan:plan",
    "profile": "profile:profile",
    "prune": "prune:prune",
    "rebuild": "rebuild:rebuild",
    "report": "report:report",
    "rollback": "rollback:rollback",
    "search": "search:search",
    "show": "show:show",
    "verify": "verify:verify",
}


class LazyCommands(UserDict[str, Any]):
    def __init__(self) -> None:
        super().__init__(_COMMANDS)

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(place := self.data[name], str):
            module, _, function = place.partition(":")
            self.data[name] = getattr(import_module(f"{__package__}.{module}"), function)
            for parameter in self.data[name].params:
                if isinstance(parameter.type, click.Path) and not parameter.callback:
                    parameter.callback = _expanded
        command: click.Command = self.data[name]
        return command


def _expanded(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """Expand `~` in every path, as no shell does in `--store=~/x`, and refuse impossible ones."""
    if isinstance(value, tuple):
        return tuple(_expanded(context, parameter, each) for each in value)
    is_plain_text = isinstance(value, str) and not value.startswith("~")
    if value is None or is_plain_text or context.resilient_parsing:
        return value
    from tacticopt.core.files import user_path

    return type(value)(user_path(value))
