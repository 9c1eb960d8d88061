"""Stand-ins for an entry's real input sets: made-up ones, with the engine's own outputs for them.

They are compared with the engine that passed the gate and not with the model, since an engine that
is right on real inputs, as one in 8 bits is, need not be right on noise.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.arrays.saved_sets import SavedSets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.interface import Interface
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, accepted_range
from tacticopt.data.resizing import Point, points_to_check, points_to_time, set_at
from tacticopt.store.entry import INPUTS_FILE, REFERENCE_FILE, STAND_IN_FILES

if TYPE_CHECKING:
    from tacticopt.workers.group import WorkerGroup

# Saves the outputs for the input sets of one file in another.
Run = Callable[[Path, Path], object]

# Shapes that are not timed get a set only if that is no larger, with its outputs.
_LARGEST_SET_BYTES = 32 << 20


def winners_stand_ins(
    source: BuildInput, plan: EngineFiles, workers: "WorkerGroup", timeout_s: float
) -> list[Path]:
    """The files for a search's entry, whose own sets are in the scratch folder already."""
    from tacticopt.workers.job_specs import RunJob
    from tacticopt.workers.jobs import Jobs

    def run(inputs: Path, outputs: Path) -> None:
        workers.call(Jobs.run, RunJob(plan, outputs, is_stored=True, inputs=inputs), timeout_s)

    if source.request.inputs_sha256 is None:
        return []
    return save_stand_ins(source.interface, source.scratch, source.scratch, run)


def save_stand_ins(interface: Interface, kept: Path, folder: Path, run: Run) -> list[Path]:
    """Write `STAND_IN_FILES` for the sets in the folder `kept`, unless no made-up inputs run."""
    files = [folder / name for name in STAND_IN_FILES]
    drafts = [folder / f"draft-{name}" for name in STAND_IN_FILES]
    fewest = math.inf
    for sets in _attempts(interface, kept):
        with suppress(BackendError, InputError):
            save_sets(drafts[0], sets)
            run(*drafts)
            if (count := len(blank_outputs(SavedSets(drafts[1])))) < fewest:
                fewest = count
                for draft, file in zip(drafts, files, strict=True):
                    draft.replace(file)
        if not fewest:
            break
    return files if math.isfinite(fewest) else []


def blank_outputs(sets: Sequence[Arrays]) -> list[str]:
    """The outputs that show nothing of the engine: empty, all zero, or with a NaN."""
    telling = {
        name
        for outputs in sets
        for name, array in outputs.items()
        if array.any() and not np.isnan(array).any()
    }
    return [name for name in sets[0] if name not in telling]


def _attempts(interface: Interface, kept: Path) -> Iterator[Iterator[Arrays]]:
    """The timed shapes come first, so that the sets also stand in for the timing inputs."""
    request, specs = interface.request, interface.model_inputs
    timed = points_to_time(request)
    bytes_each = _bytes_per_input_element(kept)
    others = [
        point
        for point in points_to_check(request, specs)
        if point not in timed and _elements(point, specs) * bytes_each <= _LARGEST_SET_BYTES
    ]

    def made_up(points: list[Point], is_positive: bool) -> Iterator[Arrays]:
        for point in points:
            arrays = set_at(point, specs, None)
            if is_positive:
                arrays = {spec.name: _positive(spec, arrays[spec.name]) for spec in specs}
            yield interface.to_engine(arrays)

    for points in [[*timed, *others], timed][: 2 if others else 1]:
        yield from (made_up(points, is_positive) for is_positive in (False, True))


def _positive(spec: TensorSpec, array: Array) -> Array:
    """Values that a logarithm, a root and a divisor take."""
    if spec.holds_shape or spec.table_rows or array.dtype.kind == "b":
        return array
    if array.dtype.kind == "f":
        return np.asarray(0.5 + 0.4 * np.tanh(array), array.dtype)
    return np.asarray(np.maximum(array, 1))


def _bytes_per_input_element(kept: Path) -> float:
    inputs, outputs = (SavedSets(kept / name) for name in (INPUTS_FILE, REFERENCE_FILE))
    size = sum(sum(sets.bytes_needed(0).values()) for sets in (inputs, outputs))
    return size / max(1, sum(array.size for array in inputs[0].values()))


def _elements(point: Point, specs: Sequence[TensorSpec]) -> int:
    return sum(math.prod(point.get(s.name) or accepted_range(s, {}).opt) for s in specs)
