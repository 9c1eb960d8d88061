"""What `tacticopt report` shows: the entry or nightly run that it is given, and commands for it."""

import json
import math
import shlex
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.tensorrt.trtexec import graph_export_command, trtexec_for
from tacticopt.cli.entries import entry_to_read, how_to_load
from tacticopt.core.errors import InputError, TacticoptError, suggest
from tacticopt.core.files import path_from
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.record import Record
from tacticopt.core.serial import from_json
from tacticopt.core.text import format_duration
from tacticopt.nightly.results import FILES, ModelResult, Night, explanation, headline, latencies
from tacticopt.report.console import short_path
from tacticopt.report.html.subjects import Instruction, NightRow, NightSubject, ReportSubject
from tacticopt.rewrites.registry import REWRITES
from tacticopt.store.entry import RECORD_FILE, Entry
from tacticopt.store.names import Names
from tacticopt.store.store import Slot, Store

_RESULT_FILE = FILES[0]


def find_subject(
    store: Store, reference: str | None, choice: BackendChoice
) -> ReportSubject | NightSubject:
    if reference is None:
        return _night_subject(store, _last_result(store))
    path, names = path_from(Path(), reference).absolute(), Names(store)
    if reference in names.all():
        return _subject(store, entry_to_read(store, reference, choice), [reference], reference)
    if (path / _RESULT_FILE).is_file():
        return _night_subject(store, path / _RESULT_FILE)
    if path.is_file() and path.name == RECORD_FILE:
        reference = str(path.parent)
    elif path.is_file() and path.suffix == ".json":
        return _night_subject(store, path)
    entry = entry_to_read(store, reference, choice)
    return _subject(store, entry, names.by_generation().get(entry.folder, []), reference)


def _subject(store: Store, entry: Entry, names: Sequence[str], reference: str) -> ReportSubject:
    versions = {name: Names(store).naming(name, entry.record.target).reigns for name in names}
    return ReportSubject(
        names[0] if names else entry.record.model.file_name,
        entry,
        instructions_for(store, entry, reference),
        {name: own for name, own in versions.items() if own},
        {spec.knob: spec.help for spec in REWRITES},
    )


def _last_result(store: Store) -> Path:
    if (path := store.root / "reports" / _RESULT_FILE).is_file():
        return path
    names = Names(store).all()
    raise InputError(
        f"The store {store.root} has no result of a rebuild.",
        "Give an entry, or the folder that `rebuild --reports` wrote. "
        + (suggest("", names) if names else "`tacticopt list` shows the entries; check --store."),
    )


def _night_subject(store: Store, path: Path) -> NightSubject:
    try:
        night = from_json(Night, json.loads(path.read_bytes()))
        said = [(result, latencies(result), explanation(result)) for result in night.models]
        summary = headline(night), str(night.started), format_duration(night.seconds)
    except (ArithmeticError, AttributeError, RecursionError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not the result of a rebuild, or is damaged.",
            f"Give the {_RESULT_FILE} that `tacticopt rebuild` wrote, or an entry.",
        ) from error
    # A store that was moved since, or restored elsewhere, usually took its reports along.
    roots = (night.store, store.root, path.parent.parent)
    rows = (
        NightRow(r.name, str(r.target or ""), r.status, latency, why, *_served(r, roots))
        for r, latency, why in said
    )
    return NightSubject(*summary, str(night.manifest), night.dry_run, tuple(rows))


def _served(result: ModelResult, roots: Sequence[Path]) -> tuple[ReportSubject | None, str]:
    """A result's entry, or why it is missing. A missing entry must not fail the whole report."""
    if result.entry is None:
        return None, "The run gave no engine for this model."
    problem = f"Its entry, {result.entry}, is gone. If the store has moved, give it as --store."
    name = str(result.name)
    for root in roots:
        if (folder := root.joinpath(*result.entry.parts[-2:])).is_dir():
            try:
                store, entry = Store(root), Entry.read(folder)
            except TacticoptError as error:
                return None, error.cause
            with suppress(TacticoptError):
                return _subject(store, entry, [name], name), ""
            # The name is gone or damaged, which costs only its history.
            return _subject(store, entry, [], str(folder)), ""
    return None, problem


def instructions_for(store: Store, entry: Entry, reference: str) -> tuple[Instruction, ...]:
    load = f"import tacticopt\n\n{how_to_load(store, entry, reference)}"
    verify = shlex.join(["tacticopt", "verify", short_path(entry.folder)])
    found = [
        Instruction("Load it", load, f"Other runtimes load {short_path(entry.engine)}."),
        Instruction("Check that it is still right and fast", verify),
        _search(entry.record),
    ]
    if export := graph_export_command(entry.record, short_path(entry.folder)):
        remark = "The engine was built from a changed graph. Another tool or GPU can build that."
        found.append(Instruction("Export its graph", export, remark))
    if trtexec := trtexec_for(entry.record, short_path(entry.folder)):
        found.append(Instruction("Build it with trtexec", trtexec.command, " ".join(trtexec.notes)))
    return (*found, _dashboard(entry))


def _search(record: Record) -> Instruction:
    effort = record.effort
    words = ["--backend", record.target.backend, "--seed", str(effort.seed)]
    if effort.budget_s:
        words += ["--budget", format_duration(math.ceil(effort.budget_s))]
    if effort.trial_limit:
        words += ["--trials", str(effort.trial_limit)]
    remark = (
        "A store that has this entry answers with it, unless --force is added. "
        "Timing is noisy, so another search may end on another engine."
    )
    return Instruction("Search again", search_command(record, *words), remark)


def _dashboard(entry: Entry) -> Instruction:
    title, study = "Browse the study", Slot(entry.folder.parent).study
    if not study.is_file():
        return Instruction(title, "", f"There is no {study.name} beside this entry.")
    # From within its folder, since a URL cannot spell every path.
    lines = (
        "pip install optuna-dashboard",
        shlex.join(["cd", short_path(study.parent)]),
        f"optuna-dashboard sqlite:///{study.name}",
    )
    remark = "It shows the key's latest search, with rejected trials as pruned."
    return Instruction(title, "\n".join(lines), remark)
