"""The files that a job reads and writes, and the same job on another machine's copies."""

import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from tacticopt.backends.protocol import Plan, Source
from tacticopt.workers.jobs import BuildJob, JobInputs, MergeJob, ProfileJob, RaceJob, RunJob

# Tells whether a file has changed. A folder has none.
Stamp = tuple[int, int] | None

CHUNK_BYTES = 32 << 20


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return None if path.is_dir() else (status.st_size, status.st_mtime_ns)


def reads(argument: object, job_inputs: JobInputs) -> Iterator[Path]:
    """Files, and folders that must exist. Some may not be there yet."""
    source = job_inputs.source
    yield from (source.scratch, job_inputs.inputs, job_inputs.timing_inputs)
    yield from map(Path, source.plugins)
    if isinstance(argument, Source | BuildJob):
        yield from (source.path, source.calibration)
        yield from (source.path.parent / name for name in source.model.weight_files)
    match argument:
        case BuildJob(_, folder, cache):
            yield from (folder, cache) if cache else (folder,)
        case MergeJob(caches):
            yield from caches
        case Plan() as plan:
            yield from _files_of(plan)
        case RunJob(plan) | ProfileJob(plan):
            yield from _files_of(plan)
        case RaceJob(plans):
            yield from (path for plan in plans.values() for path in _files_of(plan))


def writes(argument: object) -> list[Path]:
    """Files, and folders of files."""
    match argument:
        case BuildJob(_, folder):
            return [folder]
        case MergeJob(_, merged):
            return [merged]
        case RunJob(plan, outputs, is_stored):
            return [outputs] if is_stored else [outputs, plan.engine.parent]
    return []


def relocated(value: Any, move: Callable[[Path], Path]) -> Any:
    if isinstance(value, Path):
        return move(value)
    if isinstance(value, dict):
        return {key: relocated(item, move) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(relocated(item, move) for item in value)
    if not dataclasses.is_dataclass(value) or isinstance(value, type):
        return value
    fields = {f.name: relocated(getattr(value, f.name), move) for f in dataclasses.fields(value)}
    if isinstance(value, Plan | Source):
        fields["plugins"] = tuple(str(move(Path(plugin))) for plugin in value.plugins)
    return dataclasses.replace(value, **fields)


def _files_of(plan: Plan) -> Iterator[Path]:
    yield plan.engine.parent
    yield from (path for path in plan.engine.parent.iterdir() if path.suffix != ".npz")
    yield from map(Path, plan.plugins)
