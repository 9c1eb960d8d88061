"""The gate that a stored record was judged by."""

from collections.abc import Mapping

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.metrics.registry import METRICS
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Array
from tacticopt.core.user_code import Function

_INTACT = "only:shape and NaN"


def gate_of(
    record: Record, kinds: Mapping[str, str], tolerance: float, functions: Mapping[str, Function]
) -> Gate:
    """A record may come from anywhere, so no code is imported on its word.

    The outputs of a gate that is not among `functions` need only be intact.
    """
    lost = left_out(kinds, functions)
    usable = {name: _INTACT if kind in lost else kind for name, kind in kinds.items()}
    return Gate(record.model.outputs, usable, tolerance, {**functions, _INTACT: _is_intact})


def left_out(kinds: Mapping[str, str], functions: Mapping[str, Function]) -> list[str]:
    return sorted({kind for kind in kinds.values() if kind not in (*METRICS, *functions)})


def kept_sets_tolerance(record: Record) -> float:
    """One flipped answer among the few kept samples must not fail the engine that gave it."""
    return max(record.request.tolerance, record.evidence.kept_sets_error)


def _is_intact(reference: Array, candidate: Array) -> bool:
    is_alike = reference.shape == candidate.shape
    return is_alike and bool(np.all(np.isfinite(candidate) | ~np.isfinite(reference)))
