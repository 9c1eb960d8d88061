"""`tacticopt prune`."""

import re
from collections.abc import Iterator

import click

from tacticopt.cli.options import json_option, store_option
from tacticopt.cli.output import notify, print_json


@click.command()
@click.option("--older-than", metavar="TIME", help="Remove entries older than this, like 30d.")
@click.option("--max-size", metavar="SIZE", help="Prune, oldest first, to this size, like 20GiB.")
@click.option("--include-named", is_flag=True, help="Do not spare the engines that have names.")
@click.option("--dry-run", is_flag=True, help="Only say what would be removed.")
@store_option
@json_option
def prune(
    older_than: str | None,
    max_size: str | None,
    include_named: bool,
    dry_run: bool,
    store: str | None,
    as_json: bool,
) -> None:
    """Remove entries by age or size, and the drafts that killed writers left.

    Entries that are being written are spared, as are each name's current and previous engines.

    \b
    Example:
      tacticopt prune --older-than 30d --max-size 20GiB
    """
    from tacticopt.core.errors import InputError
    from tacticopt.core.text import counted, format_bytes, parse_duration, parse_size
    from tacticopt.report.console import make_console, print_line, short_path
    from tacticopt.store import pruning
    from tacticopt.store.store import Store

    if older_than is None and max_size is None:
        raise InputError("prune needs a limit.", "Give --older-than 30d, --max-size 20GiB or both.")
    policy = pruning.Policy(
        None if older_than is None else parse_duration(older_than),
        None if max_size is None else parse_size(max_size),
        include_named,
        dry_run,
    )
    for warning in _unit_warnings(older_than or "", max_size or ""):
        notify(f"Warning: {warning}")
    pruned = pruning.prune(Store(store), policy)
    if as_json:
        print_json({"dry_run": dry_run, **vars(pruned)})
        return
    console, verb = make_console(), "Would remove" if dry_run else "Removed"
    for each in pruned.removed:
        print_line(console, f"{verb} {short_path(each.path)} ({format_bytes(each.size_bytes)})")
    if drafts := pruned.drafts:
        size = format_bytes(sum(each.size_bytes for each in drafts))
        print_line(console, f"{verb} {counted(len(drafts), 'draft')} of killed writers ({size})")
    for path in pruned.in_use:
        print_line(console, f"Spared {short_path(path)}, which has a name or is being written")
    holds = "would hold" if dry_run else "holds"
    print_line(console, f"The store {holds} {format_bytes(pruned.size_bytes)}.")


def _unit_warnings(older_than: str, max_size: str) -> Iterator[str]:
    """Each of these is likely to remove far more than was meant."""
    age, size = older_than.strip(), max_size.strip()
    if re.fullmatch(r"[\d.]+", age):
        yield f"--older-than {age} has no unit, so it means {age} seconds. For days, write {age}d."
    elif match := re.fullmatch(r"([\d.]+)\s*[mM]", age):
        yield f"--older-than {age} means {match[1]} minutes. For months, write days, like 180d."
    if re.fullmatch(r"[\d.]+", size) and float(size):
        yield f"--max-size {size} has no unit, so it means {size} MiB. For GiB, write {size}GiB."
