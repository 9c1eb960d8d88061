"""`tacticopt import`."""

import click

from tacticopt.cli.options import json_option, store_option
from tacticopt.cli.output import print_json


@click.command("import")
@click.argument("archive", type=click.Path())
@store_option
@json_option
def import_entries(archive: str, store: str | None, as_json: bool) -> None:
    """Merge an ARCHIVE from `tacticopt export` into the store, names included.

    An engine is native code: import only what you trust.

    \b
    Example:
      tacticopt import engines.zip --store /srv/engines
    """
    from tacticopt.cli.entries import notify_of_stale_exports
    from tacticopt.core.files import existing_file
    from tacticopt.report.console import make_console, print_table
    from tacticopt.store.archive import import_archive
    from tacticopt.store.store import Store

    opened = Store(store)
    imported = import_archive(existing_file(archive, "archive"), opened)
    if as_json:
        print_json({"store": opened.root, "entries": imported})
    else:
        rows = ((each.status, each.model, ", ".join(each.names), each.target) for each in imported)
        print_table(make_console(), ("Status", "Model", "Name", "Target"), rows)
    notify_of_stale_exports(opened, [name for each in imported for name in each.names])
