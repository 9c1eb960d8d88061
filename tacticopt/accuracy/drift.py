"""Drift: how far one model's answers lie from another's, on the same inputs."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from tacticopt.accuracy.gate import Gate
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec

# Unrelated answers differ by about 1 or more, and a slight change by a few hundredths.
WHOLESALE = 0.5
# Rows that may change places, which only their own gates can match.
_UNORDERED = ("boxes", "detections")
# An output that is nearly constant counts as varying by this share of its size.
_LEAST_SPREAD = 0.05


def drift(
    specs: Sequence[TensorSpec],
    gates: Mapping[str, str],
    old: Sequence[Arrays],
    new: Sequence[Arrays],
) -> OutputError:
    """The output that changed most. Renamed outputs are paired in their order."""
    names, renamed = list(old[0]), _renamed(old[0], new[0])
    new = [{renamed.get(name, name): array for name, array in each.items()} for each in new]
    if not (shared := [spec for spec in specs if spec.name in new[0]]):
        return OutputError(names[0], "drift", math.inf)
    kinds = {s.name: gates[s.name] for s in shared if gates.get(s.name) in _UNORDERED}
    errors = list(Gate(shared, kinds, WHOLESALE).judge(old, new).outputs)
    for spec in shared:
        sides = [[arrays[spec.name] for arrays in side] for side in (old, new)]
        is_alike = all(a.shape == b.shape for a, b in zip(*sides, strict=True))
        if is_alike and not spec.selection and spec.name not in kinds:
            values = (np.concatenate([array.ravel() for array in side]) for side in sides)
            errors.append(OutputError(spec.name, "drift", _against_spread(*values)))
    return max(errors, key=lambda each: each.error)


def _renamed(old: Arrays, new: Arrays) -> dict[str, str]:
    """The old name for each new output that takes the place of one, by shape where that fits."""
    fresh, found = [name for name in new if name not in old], {}
    for name in (name for name in old if name not in new):
        if alike := [each for each in fresh if new[each].shape == old[name].shape] or fresh:
            found[alike[0]] = name
            fresh.remove(alike[0])
    return found


def _against_spread(old: Array, new: Array) -> float:
    """Scores near a constant, or two classes, change wholesale by little of their size."""
    if not old.size:
        return 0.0
    if old.dtype.kind != "f":
        shares = np.unique(old, return_counts=True)[1] / old.size
        return float(np.mean(old != new) / max(1 - np.sum(shares**2), _LEAST_SPREAD))
    finite = np.isfinite(old) & np.isfinite(new)
    old, new = old[finite].astype(np.float64), new[finite].astype(np.float64)
    if not old.any():
        return 0.0
    spread = max(np.linalg.norm(old - old.mean()), _LEAST_SPREAD * np.linalg.norm(old))
    return float(np.linalg.norm(new - old) / spread)
