"""`tacticopt rollback`."""

import click

from tacticopt.cli.options import json_option, machine_options, store_option
from tacticopt.cli.output import print_json


@click.command()
@click.argument("name")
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
    """Point NAME at its previous engine. No rebuild promotes the withdrawn one again.

    \b
    Example:
      tacticopt rollback detector
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.cli.entries import entry_to_read
    from tacticopt.core.errors import NoMatchingEntryError, suggest
    from tacticopt.report.console import make_console, print_line, short_path
    from tacticopt.store.names import Names
    from tacticopt.store.store import Store

    opened = Store(store)
    names = Names(opened)
    current = names.entries(name)
    if not current:
        cure = suggest(name, names.all()) if names.all() else "Check --store."
        raise NoMatchingEntryError(f"The store {opened.root} has no name {name!r}.", cure)
    if not everywhere:
        current = [entry_to_read(opened, name, BackendChoice(backend, device, cuda))]
    # All or none, so that GPU types are not left with different weights.
    for entry in current:
        names.previous(name, entry)
    moves = [(entry, names.roll_back(name, entry)) for entry in current]
    if as_json:
        listed = [
            {"target": new.record.target, "entry": new.folder, "withdrawn": old.folder}
            for old, new in moves
        ]
        print_json({"name": name, "entries": listed})
        return
    for _, new in moves:
        where = f"{short_path(new.folder)}, tuned {new.record.created[:10]}"
        print_line(make_console(), f"{name} on {new.record.target} is again {where}")
