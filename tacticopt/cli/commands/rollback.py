"""`tacticopt rollback`."""

import click

from tacticopt.cli.commands.completion import complete_name
from tacticopt.cli.options import json_option, machine_options, store_option
from tacticopt.cli.output import notify, print_json


@click.command()
@click.argument("name", shell_complete=complete_name)
@click.option("--all", "everywhere", is_flag=True, help="For every GPU type, not just this one.")
@store_option
@machine_options
@json_option
def rollback(
    name: str,
    everywhere: bool,
    store: str | None,
    backend: str,
    device: int,
    cuda: str | None,
    as_json: bool,
) -> None:
    """Point NAME at its previous engine or bundle. No rebuild promotes what was rolled back.

    \b
    Example:
      tacticopt rollback detector
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.cli.bundles import print_bundles, targets_to_roll_back
    from tacticopt.cli.entries import notify_of_stale_exports
    from tacticopt.core.errors import NoMatchingEntryError, suggest
    from tacticopt.report.console import make_console, print_line, short_path
    from tacticopt.store.bundles import Bundles
    from tacticopt.store.names import Names
    from tacticopt.store.rollback import roll_back
    from tacticopt.store.store import Store

    names, choice = Names(opened := Store(store)), BackendChoice(backend, device, cuda)
    bundles = Bundles(opened)
    if named := bundles.named(name):
        targets = targets_to_roll_back(name, [each.target for each in named], everywhere, choice)
        print_bundles(bundles, bundles.roll_back(name, targets), as_json)
        return
    if not (namings := names.namings(name)):
        known = [*names.all(), *bundles.names()]
        cure = suggest(name, known) if known else "Check --store."
        raise NoMatchingEntryError(f"The store {opened.root} has no name {name!r}.", cure)
    targets = targets_to_roll_back(name, [each.target for each in namings], everywhere, choice)
    done = roll_back(opened, name, targets)
    entries = done.entries
    if done.is_resumed:
        notify("This finishes a rollback that was interrupted. To go further back, run it again.")
    if as_json:
        listed = [{"target": entry.record.target, "entry": entry.folder} for entry in entries]
        stale = notify_of_stale_exports(opened, [name])
        print_json({"name": name, "entries": listed, "stale_exports": stale})
        return
    for entry in entries:
        where = f"{short_path(entry.folder)}, tuned {entry.record.created[:10]}"
        print_line(make_console(), f"{name} on {entry.record.target} is again {where}")
    notify_of_stale_exports(opened, [name])
