"""`tacticopt show`."""

import click

from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.options import json_option, machine_options, store_option
from tacticopt.cli.output import notify, print_json


@click.command()
@click.argument("reference", metavar="ENTRY", shell_complete=complete_entry)
@store_option
@machine_options
@json_option
def show(
    reference: str, store: str | None, backend: str, device: int, cuda: str | None, as_json: bool
) -> None:
    """Show an entry's result, all its settings, serving plan, trtexec command and trials.

    ENTRY is a name, a model as `search` takes it, or an entry's folder. For a bundle, give its name
    or its id.

    \b
    Example:
      tacticopt show resnet50.onnx
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.backends.tensorrt.trtexec import graph_export_command, trtexec_for
    from tacticopt.cli.bundles import of_backend, print_bundles
    from tacticopt.cli.entries import (
        entry_json,
        entry_to_read,
        how_to_load,
        notify_of_stale_exports,
    )
    from tacticopt.cli.views.plan import plan_json, print_plan
    from tacticopt.core.errors import CorruptEntryError
    from tacticopt.core.records.knobs import format_settings
    from tacticopt.report.console import make_console, print_row, short_path
    from tacticopt.report.summary import print_summary, print_trials
    from tacticopt.store.bundles import Bundles
    from tacticopt.store.entry import read_plan
    from tacticopt.store.names import Names
    from tacticopt.store.store import Store

    opened = Store(store)
    if found := Bundles(opened).referred_to(reference):
        print_bundles(Bundles(opened), of_backend(found, backend), as_json)
        return
    entry = entry_to_read(opened, reference, BackendChoice(backend, device, cuda))
    trtexec = trtexec_for(entry.record, short_path(entry.folder))
    try:
        plan = read_plan(entry.folder)
    except CorruptEntryError as error:
        plan = None
        notify(str(error))
    stale = notify_of_stale_exports(opened, Names(opened).by_generation().get(entry.folder, []))
    if as_json:
        serving = {"plan": plan and plan_json(opened, entry, plan), "stale_exports": stale}
        more = {**serving, "trtexec": trtexec, "record": entry.record}
        print_json({**entry_json(opened, entry), **more})
        return
    console = make_console()
    print_summary(console, entry, "stored", how_to_load(opened, entry, reference))
    print_row(console, "All settings", format_settings(entry.record.outcome.settings))
    if trtexec:
        print_row(console, "trtexec", trtexec.command, wrap=False)
        print_row(console, "", " ".join(trtexec.notes), "dim")
    elif export := graph_export_command(entry.record, short_path(entry.folder)):
        print_row(console, "graph", export, wrap=False)
    if plan:
        console.print()
        print_plan(console, opened, entry, plan)
    console.print()
    print_trials(console, entry.record.trials)
