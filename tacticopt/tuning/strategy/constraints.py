"""The `--max-memory` and `--max-engine-size` constraints, which reject as the gate does."""

from collections.abc import Iterator

from tacticopt.core.records.record import Trial
from tacticopt.core.records.request import Request
from tacticopt.core.text import format_bytes


def excess_of(trial: Trial, request: Request) -> str | None:
    """Describe the limits that the trial exceeds, or return None."""
    broken = (
        f"{what} {format_bytes(used)}, above {option} {format_bytes(limit)}"
        for what, option, used, limit in _uses(trial, request)
        if used > limit
    )
    return "; ".join(broken) or None


def keeps_within(trial: Trial, request: Request) -> bool:
    """Whether the trial meets every limit. False if the trial lacks a size to compare."""
    limits = sum(limit is not None for limit in (request.max_memory, request.max_engine_size))
    return len(list(_uses(trial, request))) == limits and not excess_of(trial, request)


def overshoot(trial: Trial, request: Request) -> float:
    """Return the largest ratio of use to limit, which is above 1 if a limit is exceeded."""
    return max((used / limit for _, _, used, limit in _uses(trial, request)), default=0.0)


def may_save_enough(trial: Trial, request: Request) -> bool:
    """Whether the engine exceeds `--max-memory` although its weights alone would fit."""
    size, memory, limit = trial.engine_bytes or 0, trial.memory_bytes or 0, request.max_memory
    fits_file = request.max_engine_size is None or size <= request.max_engine_size
    return fits_file and limit is not None and size < limit < memory


def _uses(trial: Trial, request: Request) -> Iterator[tuple[str, str, int, int]]:
    if request.max_engine_size and trial.engine_bytes:
        yield "the engine has", "--max-engine-size", trial.engine_bytes, request.max_engine_size
    if request.max_memory and trial.memory_bytes:
        yield "it needs", "--max-memory", trial.memory_bytes, request.max_memory
