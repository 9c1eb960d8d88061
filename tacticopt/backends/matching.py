"""Matching stored entries to this machine: the files of the one that fits, or why none does."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol, TypeVar

from tacticopt.backends.choice import BACKENDS, BackendChoice, check_backend_name, is_installed
from tacticopt.backends.protocol import EngineFiles, Runtime
from tacticopt.core.errors import InputError, NoMatchingEntryError
from tacticopt.core.files import sha256_file, user_path
from tacticopt.core.records.commands import cut_options, range_options, search_command
from tacticopt.core.records.knobs import format_settings
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import (
    AMPERE_PLUS,
    BACKEND_TITLES,
    SAME_CAPABILITY,
    Target,
    is_python_plugin,
)
from tacticopt.gpu.presence import has_nvidia_gpu, tensorrt_cure

_GIVE_IT = "give its place as --plugin"


class Stored(Protocol):
    """The part of a store entry that matching reads."""

    @property
    def folder(self) -> Path: ...

    @property
    def record(self) -> Record: ...


Entry = TypeVar("Entry", bound=Stored)


class AmbiguityError(InputError):
    """Several entries fit."""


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
    return AmbiguityError(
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
    cut = filter(None, [cut_options(record.request.starts, record.request.ends)])
    return "; ".join([str(record.target), *cut, *shapes, format_settings(record.outcome.settings)])


def stored_plan(folder: Path, record: Record, plugins: Sequence[str] | None = None) -> EngineFiles:
    """The engine as `load` runs it."""
    return exported_plan(folder, record, plugins).on_traffic(record.outcome.traffic)


def exported_plan(
    folder: Path, record: Record, plugins: Sequence[str] | None = None
) -> EngineFiles:
    """The engine as another runtime runs it, with no buckets and no packing.

    `plugins` say where the record's plugins are now. Either way their content is checked.
    """
    own = _recorded(record, needed_plugins(record)) if plugins is None else _given(record, plugins)
    return EngineFiles(
        engine=folder / record.engine_file,
        cache=folder / record.cache_file if record.cache_file else None,
        settings=record.outcome.settings,
        outputs=record.interface.outputs,
        plugins=own,
        features=record.request.features,
    )


def needed_plugins(record: Record) -> list[str]:
    """Plugins inside the plan need not be on this machine."""
    modules, libraries = (
        record.build.has_python_plugins_inside,
        record.request.features.embed_plugins,
    )
    return [p for p in record.plugins if not (modules if is_python_plugin(p) else libraries)]


def plugins_to_build_with(record: Record, plan: EngineFiles) -> tuple[str, ...]:
    """A build needs even the Python plugins that the engine runs without."""
    if any(map(is_python_plugin, plan.plugins)):
        return plan.plugins
    inside = record.plugins if record.build.has_python_plugins_inside else ()
    return (*plan.plugins, *_recorded(record, list(filter(is_python_plugin, inside))))


def _recorded(record: Record, paths: Sequence[str]) -> tuple[str, ...]:
    for path in paths:
        # A loader would look for a relative path in other folders than the one that is checked.
        if not (Path(path).is_absolute() and Path(path).is_file()):
            raise InputError(
                f"This engine needs the plugin {path}, which is not there.",
                f"Put it back, or {_GIVE_IT}.",
            )
        if sha256_file(Path(path)) not in record.request.plugins_sha256:
            raise _replaced(path)
    return tuple(paths)


def _given(record: Record, plugins: Sequence[str]) -> tuple[str, ...]:
    """Other libraries may come along with the engine's own, but not in their place."""
    # What is no file is left to the system's loader, which has its own search path.
    files = {text: path.absolute() for text in plugins if (path := user_path(text)).is_file()}
    own = set(record.request.plugins_sha256)
    checksums = {text: sha256_file(path) for text, path in files.items() if own}
    if not own <= set(checksums.values()):
        for text, checksum in checksums.items():
            if checksum not in own:
                raise _replaced(text)
    return tuple(str(files.get(text, text)) for text in plugins)


def _replaced(path: str) -> InputError:
    return InputError(
        f"The plugin {path} is not the file that this engine was built and checked with.",
        f"Search again with it. Or restore the earlier file, or {_GIVE_IT}.",
    )
