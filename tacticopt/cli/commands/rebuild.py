"""`tacticopt rebuild`."""

from pathlib import Path
from typing import Any

import click

from tacticopt.cli.options import fleet_options, given, json_option, store_option
from tacticopt.cli.output import print_json


@click.command()
@click.argument("manifest", type=click.Path(), default="tacticopt.toml")
@click.option("--dry-run", is_flag=True, help="Only say what is stale, and why.")
@click.option("--improve", is_flag=True, help="Spend the rest of the budget on more search.")
@click.option("--budget", metavar="TIME", help="The total for all models, like 2h.")
@click.option("--force", is_flag=True, default=None, help="Search every model afresh.")
@click.option(
    "--reports",
    metavar="DIR",
    type=click.Path(path_type=Path, file_okay=False),
    help="Where result.json, junit.xml and summary.md go.  [default: STORE/reports]",
)
@store_option
@fleet_options
@json_option
def rebuild(
    manifest: str,
    dry_run: bool,
    improve: bool,
    budget: str | None,
    reports: Path | None,
    store: str | None,
    as_json: bool,
    **overrides: Any,
) -> int:
    """Bring the models of a MANIFEST up to date, and never ship a worse engine.

    Options given here override the manifest's.

    \b
    Examples:
      tacticopt rebuild tacticopt.toml --dry-run
      tacticopt rebuild tacticopt.toml --improve --budget 6h
    """
    from dataclasses import replace
    from functools import partial

    from tacticopt.cli.progress import PlainProgress
    from tacticopt.cli.views.rebuild import print_night
    from tacticopt.core.text import parse_duration
    from tacticopt.nightly.manifest import read_manifest, store_of
    from tacticopt.nightly.rebuild import Rebuild
    from tacticopt.nightly.results import clear_reports, write_reports
    from tacticopt.report.console import make_console
    from tacticopt.store.store import Store

    opened = Store(store or store_of(manifest))
    # A dry run writes reports only if --reports is given.
    folder = reports or (None if dry_run else opened.root / "reports")
    if folder:
        clear_reports(folder)
    listed = read_manifest(manifest, given(overrides))
    if budget is not None:
        listed = replace(listed, budget_s=parse_duration(budget))
    progress_of = partial(PlainProgress, make_console(stderr=True))
    night = Rebuild(listed, opened, progress_of, dry_run, improve).run()
    if folder:
        write_reports(night, folder)
    if as_json:
        print_json(night)
    else:
        print_night(make_console(), night, folder)
    return night.exit_status
