"""`tacticopt list`."""

import click

from tacticopt.cli.options import json_option, store_option
from tacticopt.cli.output import print_json


@click.command("list")
@store_option
@json_option
def list_entries(store: str | None, as_json: bool) -> None:
    """List the store's entries and bundles, for every machine.

    \b
    Example:
      tacticopt list --store /srv/engines
    """
    from tacticopt.store.bundles import Bundles
    from tacticopt.store.lookup import BundleItem, take_inventory
    from tacticopt.store.store import Store

    opened = Store(store)
    items = take_inventory(opened)
    bundles = Bundles(opened)
    names = bundles.names_by_id()
    listed = [
        BundleItem(own, tuple(names.get(own, ())), b.target, len(b.parts), b.created)
        for own, b in bundles.all().items()
    ]
    if as_json:
        print_json({"store": opened.root, "entries": items, "bundles": listed})
    else:
        from tacticopt.report.console import make_console
        from tacticopt.report.inventory import print_inventory

        print_inventory(make_console(), opened.root, items, listed)
