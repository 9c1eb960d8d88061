"""The table of commands. Each is imported on first use, so that none pays for the others."""

from collections import UserDict
from importlib import import_module
from typing import Any

import click

# Each command's module in `commands`, its function there, and a summary that fits 80 columns.
_COMMANDS = {
    "bench": ("bench:bench", "Time engines, and diagnose what slows them."),
    "completion": ("completion:completion", "Print a shell's completion script."),
    "convert": ("convert:convert", "Write a model's graph at one precision, with no GPU."),
    "doctor": ("doctor:doctor", "Check the installed stack and the GPU."),
    "export": ("export:export", "Write entries as files, for Triton, or as an archive."),
    "from-trtexec": ("from_trtexec:from_trtexec", "Turn a trtexec line into a search command."),
    "import": ("importing:import_entries", "Merge an archive into the store."),
    "list": ("listing:list_entries", "List the store's entries."),
    "path": ("path:path", "Print the path of this machine's engine."),
    "plan": ("plan:plan", "Plan batching to serve within a latency limit."),
    "profile": ("profile:profile", "Show each layer's time, precision and tactic."),
    "prune": ("prune:prune", "Remove entries by age or size."),
    "rebuild": ("rebuild:rebuild", "Bring a manifest's models up to date."),
    "report": ("report:report", "Explain an entry or a night in one HTML file."),
    "rollback": ("rollback:rollback", "Point a name at its previous engine."),
    "search": ("search:search", "Tune a model, and store its fastest accurate engine."),
    "show": ("show:show", "Show an entry's result and its trials."),
    "verify": ("verify:verify", "Check an entry's accuracy and latency."),
}


class LazyCommands(UserDict[str, Any]):
    def __init__(self) -> None:
        super().__init__(_COMMANDS)

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(self.data[name], tuple):
            place, summary = self.data[name]
            module, _, function = place.partition(":")
            self.data[name] = getattr(import_module(f"{__package__}.commands.{module}"), function)
            self.data[name].short_help = summary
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
