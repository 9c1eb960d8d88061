"""`tacticopt plan`."""

import math
import re
from contextlib import suppress

import click

from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.options import json_option, machine_options, plugin_option, store_option
from tacticopt.cli.output import notify, print_json
from tacticopt.core.errors import InputError
from tacticopt.core.text import parse_duration, parse_size

_RATES = (1e-6, 1e9)


@click.command()
@click.argument("reference", metavar="ENTRY", shell_complete=complete_entry)
@click.option("--p99", metavar="TIME", help="The latency that 99% of requests meet, like 10ms.")
@click.option("--rate", metavar="N", help="The requests a second to carry.")
@click.option(
    "--max-memory",
    metavar="SIZE",
    help="The most memory for the weights and all contexts, like 2GiB.  [default: as tuned]",
)
@click.option("--budget", metavar="TIME", help="How long to measure.  [default: 45s]")
@plugin_option
@store_option
@machine_options
@json_option
def plan(
    reference: str,
    p99: str | None,
    rate: str | None,
    max_memory: str | None,
    budget: str | None,
    plugins: tuple[str, ...],
    store: str | None,
    backend: str,
    device: int,
    cuda: str | None,
    as_json: bool,
) -> int:
    """Find the batch limit, contexts and queue delay that serve the most requests within a limit.

    With --rate, find the lowest p99 at that rate, and how many GPUs it takes. The plan is stored
    with the entry, and `tacticopt export --format triton` applies it.

    \b
    Examples:
      tacticopt plan detector --p99 10ms
      tacticopt plan detector --rate 20000 --p99 10ms --max-memory 2GiB
    """
    from contextlib import nullcontext
    from functools import partial

    from tacticopt.backends.choice import BackendChoice
    from tacticopt.backends.matching import match_machine
    from tacticopt.cli.entries import notify_of_stale_exports
    from tacticopt.cli.progress import lines_on_stderr
    from tacticopt.cli.views.plan import advice_command, plan_json, print_plan
    from tacticopt.core.files import existing_file
    from tacticopt.core.records.serving import Goal
    from tacticopt.gpu.lock import holding_device
    from tacticopt.report.console import make_console, print_line, text
    from tacticopt.serving.job import EntryPlanning, UnmetGoalError, run_plan_job
    from tacticopt.serving.planner import DEFAULT_BUDGET_S
    from tacticopt.store.entry import check_writable, write_plan
    from tacticopt.store.lookup import find_entries, search_options
    from tacticopt.store.names import Names
    from tacticopt.store.store import Store
    from tacticopt.tuning.stored import with_dimensions

    goal = Goal(_limit_ms(p99), _rate_per_s(rate), _memory(max_memory))
    if not (goal.p99_ms or goal.rate_per_s):
        raise InputError("A plan needs a goal.", "Give --p99 10ms, --rate 5000, or both.")
    budget_s = DEFAULT_BUDGET_S if budget is None else parse_duration(budget)
    paths = [str(existing_file(plugin, "plugin")) for plugin in plugins] or None
    opened, choice = Store(store), BackendChoice(backend, device, cuda)
    options = partial(search_options, opened, reference)
    entry, runtime = match_machine(find_entries(opened, reference), choice, options)
    entry.verify_engine()
    check_writable(entry.folder)
    planning, progress = (
        EntryPlanning(with_dimensions(entry, choice), goal, budget_s, paths),
        lines_on_stderr(),
    )

    def announce() -> nullcontext[None]:
        progress.stage("Waiting for the device, which another tacticopt is using")
        return nullcontext()

    try:
        with holding_device(runtime.device_id, announce):
            found = planning.run(lambda job: run_plan_job(runtime, job, progress))
    except UnmetGoalError as error:
        command = advice_command(opened, entry, error.advice)
        cure = f"{error.advice.reason} Try: {command}" if error.advice else error.cure
        notify(f"Error: {error.cause}\n{cure}")
        if as_json:
            failure = {"error": error.cause, "cure": cure, "exit_status": error.exit_status}
            print_json({**failure, "best_p99_ms": error.best_p99_ms, "search_command": command})
        return error.exit_status
    write_plan(entry.folder, found)
    if as_json:
        for notice in found.notices:
            progress.notice(notice)
        print_json({"entry": entry.folder, **plan_json(opened, entry, found)})
    else:
        console = make_console()
        print_line(console, text(entry.record.model.file_name, "bold"), f" on {runtime.target}")
        console.print()
        print_plan(console, opened, entry, found)
    notify_of_stale_exports(opened, Names(opened).by_generation().get(entry.folder, []))
    return 0


def _limit_ms(given: str | None) -> float | None:
    if given is None:
        return None
    # Elsewhere a bare number counts seconds, which nobody means here.
    if re.search(r"[a-zµ]", given.lower()):
        with suppress(InputError):
            return float(f"{1000 * parse_duration(given):.12g}")
    raise InputError(
        f"{given!r} is not a latency limit.", "Give a time above zero with its unit, like 10ms."
    )


def _rate_per_s(given: str | None) -> float | None:
    if given is None:
        return None
    rate = math.nan
    with suppress(ValueError):
        rate = float(given.strip().removesuffix("/s"))
    if not _RATES[0] <= rate <= _RATES[1]:
        raise InputError(
            f"{given!r} is not a rate between a millionth and a billion.",
            "Give the requests a second, like 5000.",
        )
    return rate


def _memory(given: str | None) -> int | None:
    if given is not None and not parse_size(given):
        raise InputError("--max-memory cannot be zero.", "Write it like 512MiB or 2GiB.")
    return None if given is None else parse_size(given)
