"""Sending a job's files to another machine, and pointing the job at the copies there."""

import dataclasses
from collections.abc import Callable
from pathlib import Path
from typing import Any

from tacticopt.backends.protocol import Plan
from tacticopt.core.records.build_input import Source
from tacticopt.workers.job_specs import JobSpec
from tacticopt.workers.jobs import JobInputs

# A file's size and modification time, to detect changes. None for a folder.
Stamp = tuple[int, int] | None

CHUNK_BYTES = 32 << 20


def stamp_of(path: Path) -> Stamp:
    status = path.stat()
    return None if path.is_dir() else (status.st_size, status.st_mtime_ns)


def files_to_send(job: JobSpec, job_inputs: JobInputs) -> list[Path]:
    """The files and folders that a job needs on its node. Some may not exist yet."""
    source = job_inputs.source
    shared = [source.scratch, job_inputs.inputs, job_inputs.timing_inputs]
    return [*shared, *map(Path, source.plugins), *job.reads(source)]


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
