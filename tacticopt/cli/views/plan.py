"""A serving plan on the terminal and in JSON, for `plan` and `show`."""

import shlex
from dataclasses import replace
from functools import partial
from typing import Any

from rich.console import Console

from tacticopt.core.records.commands import search_command
from tacticopt.core.records.serving import Advice, ServingPlan, format_rate, requests_in, with_rows
from tacticopt.core.serial import to_json
from tacticopt.core.text import format_bytes, format_duration, format_ms
from tacticopt.report.console import print_row, short_path
from tacticopt.report.summary import describe_devices
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.store.store import Store


def print_plan(console: Console, store: Store, entry: Entry, plan: ServingPlan) -> None:
    row, run = partial(print_row, console), plan.runs[-1]
    row("Plan for", str(plan.goal))
    row("Requests", plan.describe_requests())
    row("Serve with", str(plan.config), "bold")
    figures = f"{format_rate(plan.rate_per_s)} requests/s at a p99 of {format_ms(plan.p99_ms)} ms"
    row("Confirmed", figures, "bold green")
    row(
        "",
        f"median {format_ms(run.p50_ms)} ms, mean batch {run.mean_batch:.1f}, over "
        f"{run.requests:,} requests",
    )
    if plan.gpus > 1:
        row("Needs", describe_devices(plan, entry.record.target), "bold")
    row("Memory", format_bytes(plan.memory_bytes))
    row("Planned", f"{plan.created[:10]}, in {format_duration(plan.seconds)}")
    for notice in plan.notices:
        row("Note", notice, "yellow")
    if plan.advice:
        row("Held back", plan.advice.reason, "yellow")
        if command := advice_command(store, entry, plan.advice):
            row("", command, wrap=False)
    if entry.record.target.backend != "tensorrt-rtx":
        row("Export it", export_command(store, entry), wrap=False)


def plan_json(store: Store, entry: Entry, plan: ServingPlan) -> dict[str, Any]:
    return {
        **to_json(plan),
        "requests": plan.runs[-1].requests,
        "search_command": advice_command(store, entry, plan.advice),
    }


def advice_command(store: Store, entry: Entry, advice: Advice | None) -> str | None:
    """The search that takes the advice, and gives its winner the entry's name."""
    if not (advice and advice.shapes):
        return None
    record = entry.record
    # The layouts of profiles are made of the served shapes, which the new range replaces.
    knobs = {name: values for name, values in record.request.knobs.items() if name != "profiles"}
    # Served shapes that differ beyond the batch are still the requests, now at the advised batch.
    rows = next(iter(advice.shapes.values())).opt[0]
    mix = [each for each, _ in requests_in(record.request.served, is_batched=True)]
    served = tuple(replace(each, shapes=with_rows(each.shapes, rows)) for each in mix if mix[1:])
    request = replace(record.request, shapes=advice.shapes, served=served, knobs=knobs)
    words = ["--backend", record.target.backend, "--store", short_path(store.root)]
    words += [word for name in _names(store, entry)[:1] for word in ("--name", name)]
    return search_command(replace(record, request=request), *words)


def export_command(store: Store, entry: Entry) -> str:
    reference = [*_names(store, entry), short_path(entry.folder)][0]
    words = ["--format", "triton", "--output", "model_repository"]
    return shlex.join(["tacticopt", "export", reference, *words, "--store", short_path(store.root)])


def _names(store: Store, entry: Entry) -> list[str]:
    return Names(store).by_generation().get(entry.folder, [])
