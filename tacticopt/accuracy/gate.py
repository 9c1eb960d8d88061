"""The accuracy gate: which metric judges each output, and what fails before any metric."""

import importlib
import math
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from tacticopt.accuracy.metrics import elementwise as metrics
from tacticopt.accuracy.metrics.detections import detections_error
from tacticopt.accuracy.metrics.elementwise import Measured, Pairs
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.record import Accuracy, OutputError
from tacticopt.core.tensors import Array, Arrays, TensorSpec, format_shape

GatesOption = Iterable[str] | Mapping[str, str]

KINDS = ("l2", "abs", "cosine", "topk", "detections")
_NEW_NAN = "has NaN or Inf where the reference has none"


def parse_gates(option: GatesOption, outputs: Sequence[TensorSpec]) -> dict[str, str]:
    """`OUTPUT=KIND` items, checked against the model; a bare kind goes for every output."""
    names = [spec.name for spec in outputs]
    if isinstance(option, Mapping):
        items = list(option.items())
    else:
        texts = [option] if isinstance(option, str) else option
        items = [(name, kind) for name, _, kind in (text.rpartition("=") for text in texts)]
    gates: dict[str, str] = {}
    for name, kind in items:
        if name and name not in names:
            raise InputError(f"The model has no output {name!r}.", suggest(name, names))
        if ":" not in kind and kind.strip().lower() not in KINDS:
            raise InputError(
                f"There is no gate {kind!r}.", suggest(kind, (*KINDS, "module:function"))
            )
        spelled = kind.strip() if ":" in kind else kind.strip().lower()
        gates |= dict.fromkeys([name] if name else names, spelled)
    return gates


class Gate:
    def __init__(
        self, outputs: Sequence[TensorSpec], kinds: Mapping[str, str], tolerance: float
    ) -> None:
        self._outputs = outputs
        self._kinds = kinds
        self._tolerance = tolerance
        self._metrics: dict[str, Callable[[Pairs], Measured]] = {
            "l2": metrics.l2_error,
            "abs": metrics.absolute_error,
            "cosine": metrics.cosine_error,
            "topk": partial(metrics.top_k_error, tolerance=tolerance),
        }
        self._custom = {kind: _import_gate(kind) for kind in kinds.values() if ":" in kind}

    def judge(self, reference: Sequence[Arrays], candidate: Sequence[Arrays]) -> Accuracy:
        errors = {
            spec.name: self._judge_output(spec, reference, candidate)
            for spec in self._outputs
            if self._kinds.get(spec.name) != "detections"
        }
        asked = [spec for spec in self._outputs if self._kinds.get(spec.name) == "detections"]
        errors |= self._judge_rows(asked, reference, candidate)
        picked = [s for s in self._outputs if s.selection and s.name not in self._kinds]
        # Rows that kept their order need no matching, and may not be rows at all.
        in_order = max((errors[spec.name].error for spec in picked), default=0.0)
        if in_order > self._tolerance:
            as_sets = self._judge_rows(picked, reference, candidate)
            if max(output.error for output in as_sets.values()) < in_order:
                errors |= as_sets
        return Accuracy(self._tolerance, tuple(errors[spec.name] for spec in self._outputs))

    def _judge_output(
        self, spec: TensorSpec, reference: Sequence[Arrays], candidate: Sequence[Arrays]
    ) -> OutputError:
        name = spec.name
        kind = self._kinds.get(name, "l2")
        pairs = [(a[name], b[name]) for a, b in zip(reference, candidate, strict=True)]
        if kind in self._custom:
            error = max(self._custom[kind](*pair) for pair in pairs)
            return OutputError(name, kind, error, f"fails {kind}" if error == math.inf else "")
        for expected, found in pairs:
            if expected.shape != found.shape:
                shapes = format_shape(found.shape), format_shape(expected.shape)
                return OutputError(name, kind, math.inf, "has the shape {}, not {}".format(*shapes))
        if kind == "l2" and pairs[0][0].dtype.kind != "f":
            return OutputError(name, "mismatch", *metrics.differing_share(pairs))
        if any(np.any(np.isfinite(a) & ~np.isfinite(b)) for a, b in pairs):
            return OutputError(name, kind, math.inf, _NEW_NAN)
        finite = [_finite(*pair) for pair in pairs]
        measured = [self._metrics[kind](finite)]
        if spec.selection and name not in self._kinds:
            measured.append(metrics.differing_labels(finite))
        return OutputError(name, kind, *metrics.worst(measured))

    def _judge_rows(
        self, specs: Sequence[TensorSpec], reference: Sequence[Arrays], candidate: Sequence[Arrays]
    ) -> dict[str, OutputError]:
        if not specs:
            return {}
        expected, found = (
            [{spec.name: outputs[spec.name] for spec in specs} for outputs in side]
            for side in (reference, candidate)
        )
        if _count_non_finite(found) > _count_non_finite(expected):
            measured = math.inf, _NEW_NAN
        else:
            keeps_k = all(spec.selection == "topk" for spec in specs)
            measured = detections_error(_zeroed(expected), _zeroed(found), keeps_k, self._tolerance)
        return {spec.name: OutputError(spec.name, "detections", *measured) for spec in specs}


def _finite(reference: Array, candidate: Array) -> tuple[Array, Array]:
    """Both in float64, without the places where the reference itself is not finite."""
    keep = np.isfinite(reference)
    return (
        np.where(keep, reference, 0).astype(np.float64),
        np.where(keep, candidate, 0).astype(np.float64),
    )


def _count_non_finite(sets: Sequence[Arrays]) -> int:
    return sum(int((~np.isfinite(array)).sum()) for arrays in sets for array in arrays.values())


def _zeroed(sets: Sequence[Arrays]) -> list[Arrays]:
    return [
        {name: np.nan_to_num(array, posinf=0, neginf=0) for name, array in arrays.items()}
        for arrays in sets
    ]


def _import_gate(kind: str) -> Callable[[Array, Array], float]:
    """A user's `function(reference, candidate)`, which returns an error or a pass-or-fail."""
    module, _, name = kind.partition(":")
    # The installed command, unlike `python -m`, does not look in the current folder.
    search_path = sys.path.copy()
    sys.path.append(str(Path.cwd()))
    try:
        function = getattr(importlib.import_module(module), name)
    except Exception as error:
        raise InputError(
            f"The gate {kind} cannot be imported: {error!r}",
            "Put its module in the current folder or on PYTHONPATH.",
        ) from error
    finally:
        sys.path[:] = search_path

    def measure(reference: Array, candidate: Array) -> float:
        try:
            result = function(reference.copy(), candidate.copy())
            if isinstance(result, bool | np.bool_):
                return 0.0 if result else math.inf
            return math.inf if math.isnan(result) else float(result)
        except Exception as error:
            raise InputError(
                f"The gate {kind} failed: {error!r}",
                "It takes a reference and a candidate array, and returns a number or a bool.",
            ) from error

    return measure
