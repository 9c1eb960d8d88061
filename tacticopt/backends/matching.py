"""Matching stored entries to this machine, with the reasons when no entry fits."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from tacticopt.backends.choice import BACKENDS, BackendChoice, check_backend_name, is_installed
from tacticopt.backends.protocol import Runtime
from tacticopt.core.errors import InputError, NoMatchingEntryError
from tacticopt.core.records.commands import search_command
from tacticopt.core.records.features import AMPERE_PLUS, SAME_CAPABILITY
from tacticopt.core.records.knobs import format_settings
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import BACKEND_TITLES, Target
from tacticopt.core.records.shape_text import range_options
from tacticopt.gpu.presence import has_nvidia_gpu, tensorrt_cure


class Stored(Protocol):
    """The part of a store entry that matching reads."""

    @property
    def folder(self) -> Path: ...

    @property
    def record(self) -> Record: ...


Entry = TypeVar("Entry", bound=Stored)


def match_machine(
    entries: Sequence[Entry], choice: BackendChoice, options: Callable[[], list[str]] = list
) -> tuple[Entry, Runtime]:
    """Return this machine's entry and runtime.

    `options` go into the command suggested on a miss.
    """
    check_backend_name(choice.name)
    stored = {entry.record.target.backend for entry in entries}
    backends = [name for name in BACKENDS if name in stored and choice.name in (name, "auto")]
    if choice.name == "auto" and len(backends) > 1 and "cpu" in backends:
        # On a GPU machine, a mismatched GPU engine is an error, not a reason to use the CPU.
        backends = backends[:-1] if has_nvidia_gpu() else ["cpu"]
    reasons = [] if backends else [f"it was tuned with {' and '.join(sorted(stored))} only"]
    for backend in backends:
        own = [entry for entry in entries if entry.record.target.backend == backend]
        if obstacle := _obstacle(backend, own[0]):
            reasons.append(obstacle)
            continue
        runtime = BackendChoice(backend, choice.device, choice.cuda).runtime()
        fitting = [entry for entry in own if entry.record.target == runtime.target]
        fitting = fitting or _compatible(own, runtime.target)
        if len(fitting) == 1:
            return fitting[0], runtime
        if fitting:
            raise ambiguity(fitting)
        nearest = min((e.record.target.differences(runtime.target) for e in own), key=len)
        reasons.append(f"the nearest was tuned for {', '.join(nearest)}")
    record = max(entries, key=lambda entry: entry.record.created).record
    raise NoMatchingEntryError(
        f"No entry for {record.model.file_name} fits this machine: {'; '.join(reasons)}.",
        f"On a machine like this one, run: {search_command(record, *options())}",
    )


def ambiguity(entries: Sequence[Stored]) -> InputError:
    lines = [f"  {entry.folder}\n    {_describe(entry)}" for entry in entries]
    return InputError(
        "\n".join([f"{len(entries)} entries fit {entries[0].record.model.file_name}:", *lines]),
        "Give one of these folders, or a name. To name one, repeat its search with --name NAME.",
    )


def _compatible(entries: Sequence[Entry], here: Target) -> list[Entry]:
    """The entries of the nearest target among those whose engines were built to run here too."""
    usable = [entry for entry in entries if _runs_on(entry.record, here)]
    targets = [entry.record.target for entry in usable]
    newest_first = sorted(targets, key=lambda target: _numbers(target.version), reverse=True)
    nearest = min(newest_first, key=lambda target: len(target.differences(here)), default=None)
    return [entry for entry in usable if entry.record.target == nearest]


def _runs_on(record: Record, here: Target) -> bool:
    built, features = record.target, record.request.features
    # Without its lean runtime, a plan loads on another version only with that version's library.
    is_portable = features.version_compatible and not features.exclude_lean_runtime
    if is_portable and _numbers(built.version) <= _numbers(here.version):
        built = replace(built, version=here.version)
    capability, level = here.compute_capability, features.hardware_compatibility
    is_covered = (level == AMPERE_PLUS and _numbers(capability or "0") >= (8, 0)) or (
        level == SAME_CAPABILITY and built.compute_capability == capability
    )
    if is_covered:
        built = replace(built, device=here.device, cores=here.cores, compute_capability=capability)
    return built == here


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


def _obstacle(backend: str, entry: Stored) -> str | None:
    if backend == "cpu":
        return None
    target = entry.record.target
    if not has_nvidia_gpu():
        return f"it was tuned for {target}, and there is no NVIDIA GPU here"
    if not is_installed(backend):
        return (
            f"{BACKEND_TITLES[backend]} is not installed ({tensorrt_cure(backend, target.version)})"
        )
    return None


def _describe(entry: Stored) -> str:
    record = entry.record
    shapes = (
        [range_options(record.model.inputs, ranges)] if (ranges := record.request.shapes) else []
    )
    return "; ".join([str(record.target), *shapes, format_settings(record.outcome.settings)])
