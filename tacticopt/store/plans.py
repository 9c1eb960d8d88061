"""A generation's serving plan: the one file in its folder that may be replaced."""

import os
from contextlib import suppress
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError, MachineError
from tacticopt.core.records.serving import ServingPlan
from tacticopt.store.documents import read_document, write_document

PLAN_FILE = "plan.json"


def read_plan(folder: Path) -> ServingPlan | None:
    if not (path := folder / PLAN_FILE).exists():
        return None
    try:
        return read_document(path, ServingPlan)
    except CorruptEntryError as error:
        cure = "Run `tacticopt plan` on the entry again, or delete that file."
        raise CorruptEntryError(error.cause, cure) from error


def intact_plan(folder: Path) -> ServingPlan | None:
    with suppress(CorruptEntryError):
        return read_plan(folder)
    return None


def check_writable(folder: Path) -> None:
    """Refuse before any time is spent on a plan that could not be kept."""
    if not os.access(folder, os.W_OK):
        raise MachineError(
            f"The plan is stored with the entry, and {folder} cannot be written.",
            "Mend the permissions, or plan in a copy of the store.",
        )


def write_plan(folder: Path, plan: ServingPlan) -> None:
    """Replace the plan atomically, so that a kill leaves the old one or the new one."""
    write_document(folder / PLAN_FILE, plan)
