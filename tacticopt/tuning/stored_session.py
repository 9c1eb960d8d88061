"""Running a stored engine in this process, on a machine that may not be its own."""

from collections.abc import Callable
from contextlib import closing, nullcontext, suppress
from dataclasses import replace
from typing import TypeVar

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.matching import match_machine
from tacticopt.backends.protocol import Session
from tacticopt.backends.stored import stored_plan
from tacticopt.core.errors import BackendError, InputError, MachineError, NoMatchingEntryError
from tacticopt.gpu.lock import device_lock, holding
from tacticopt.store.entry import Entry

T = TypeVar("T")


def with_session(entry: Entry, choice: BackendChoice, use: Callable[[Session], T]) -> T | None:
    """What `use` returns, or None if the engine does not run here."""
    entry.verify_engine()
    try:
        _, runtime = match_machine([entry], replace(choice, name=entry.record.target.backend))
        plan = stored_plan(entry.folder, entry.record)
    except (InputError, MachineError, NoMatchingEntryError):
        return None
    with (
        holding(device_lock(runtime.device_id), nullcontext),
        suppress(BackendError),
        closing(runtime.open(plan)) as session,
    ):
        return use(session)
    return None
