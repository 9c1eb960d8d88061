"""`tacticopt path`."""

import click

from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.options import json_option, machine_options, store_option
from tacticopt.cli.output import notify, print_json


@click.command()
@click.argument("reference", metavar="ENTRY", shell_complete=complete_entry)
@store_option
@machine_options
@json_option
def path(
    reference: str, store: str | None, backend: str, device: int, cuda: str | None, as_json: bool
) -> None:
    """Print the path of the engine that fits this machine, after verifying its checksum.

    \b
    Example:
      trtexec --loadEngine="$(tacticopt path resnet50.onnx)"
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.backends.matching import match_machine
    from tacticopt.core.records.record import export_notice
    from tacticopt.store.lookup import find_entries, search_options
    from tacticopt.store.store import Store

    opened, choice = Store(store), BackendChoice(backend, device, cuda)
    entries = find_entries(opened, reference)
    entry, _ = match_machine(entries, choice, lambda: search_options(opened, reference))
    entry.verify_engine()
    if loss := export_notice(entry.record.outcome):
        notify(loss)
    if as_json:
        print_json({"entry": entry.folder, "engine": entry.engine, "cache": entry.cache})
    else:
        click.echo(entry.engine)
