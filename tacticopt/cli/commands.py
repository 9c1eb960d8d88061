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
        command: click.Command = self.data[name]
        return command
