"""The gate that a stored record was judged by."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.core.errors import InputError
from tacticopt.core.record import Record
from tacticopt.core.tensors import Array
from tacticopt.core.user_code import Function, import_function, is_importable

_INTACT = "only:shape and NaN"


def gate_of(
    record: Record, kinds: Mapping[str, str], tolerance: float, functions: Mapping[str, Function]
) -> Gate:
    """A gate that was a Python object cannot be had again. Its outputs need only be intact."""
    lost = left_out(kinds, functions)
    usable = {name: _INTACT if kind in lost else kind for name, kind in kinds.items()}
    known = {**functions, _INTACT: _is_intact}
    for kind in {kind for kind in usable.values() if ":" in kind and kind not in known}:
        try:
            known[kind] = import_function(kind, "The gate", Path(record.model_path).parent)
        except InputError as error:
            cure = "Run this in its module's folder, or give `verify` a --gate script.py:function."
            raise InputError(error.cause, cure) from error
    return Gate(record.model.outputs, usable, tolerance, known)


def left_out(kinds: Mapping[str, str], functions: Mapping[str, Function]) -> list[str]:
    return sorted({k for k in kinds.values() if not is_importable(k) and k not in functions})


def kept_sets_tolerance(record: Record) -> float:
    """One flipped answer among the few kept samples must not fail the engine that gave it."""
    return max(record.request.tolerance, record.evidence.kept_sets_error)


def _is_intact(reference: Array, candidate: Array) -> bool:
    is_alike = reference.shape == candidate.shape
    return is_alike and bool(np.all(np.isfinite(candidate) | ~np.isfinite(reference)))
