"""`tacticopt list`."""

import click

from tacticopt.cli.options import json_option, store_option
from tacticopt.cli.output import print_json


@click.command("list")
@store_option
@json_option
def list_entries(store: str | None, as_json: bool) -> None:
    """List the store's entries, for every machine.

    \b
    Example:
      tacticopt list --store /srv/engines
    """
    from tacticopt.store.lookup import take_inventory
    from tacticopt.store.store import Store

    opened = Store(store)
    items = take_inventory(opened)
    if as_json:
        print_json({"store": opened.root, "entries": items})
    else:
        from tacticopt.report.console import make_console
        from tacticopt.report.inventory import print_inventory

        print_inventory(make_console(), opened.root, items)
