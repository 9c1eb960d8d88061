"""The commands that a report shows: load an entry, verify it, search again, browse its study."""

import math
import shlex

from tacticopt.backends.tensorrt.trtexec import graph_export_command, trtexec_for
from tacticopt.cli.entries import how_to_load
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.record import Record
from tacticopt.core.text import format_duration
from tacticopt.report.console import short_path
from tacticopt.report.html.subjects import Instruction
from tacticopt.store.entry import Entry
from tacticopt.store.slot import Slot
from tacticopt.store.store import Store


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
