"""How far two models' answers lie apart: `tacticopt.compare`, and a new version's drift."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike

from tacticopt.accuracy.choice import Circumstances, choose_gates
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.kinds import GatesOption, parse_gates
from tacticopt.core.arrays.checks import as_array
from tacticopt.core.arrays.saved_sets import CLASS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.options import as_keywords, naming_keywords
from tacticopt.core.records.record import Accuracy, OutputError
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.core.text import parse_tolerance

# Unrelated answers differ by about 1 or more, and a slight change by a few hundredths.
WHOLESALE = 0.5
# Rows that may change places, which only their own gates can match.
_UNORDERED = ("boxes", "detections")
# An output that is nearly constant counts as varying by this share of its size.
_LEAST_SPREAD = 0.05


@dataclass(frozen=True)
class Comparison(Accuracy):
    """The gate's verdict, `passed`, with each output's error and any task metric's figure."""

    notices: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        return self.passed


@naming_keywords
def compare(
    reference: Mapping[str, ArrayLike],
    candidate: Mapping[str, ArrayLike],
    gates: GatesOption | None = None,
    tolerance: str | float | None = None,
    *,
    labels: ArrayLike | None = None,
) -> Comparison:
    """Judge a candidate's outputs against the reference's, as a search does.

    `gates` and `tolerance` are those of `search`, and `{"*": "boxes"}` names every output.
    `labels` has a class id for each sample.
    """
    expected, found = _outputs(reference, "reference"), _outputs(candidate, "candidate")
    limit = parse_tolerance(DEFAULT_TOLERANCE if tolerance is None else tolerance)
    specs = [TensorSpec(name, array.dtype.name, array.shape) for name, array in expected.items()]
    parsed = parse_gates(gates or (), specs)
    parsed.check_tolerance(limit)
    if missing := _missing(list(expected), found, parsed.kinds):
        return Comparison(limit, missing)
    samples = [Samples(None if labels is None else {CLASS: as_array("The labels", labels)})]
    choice = choose_gates(parsed.kinds, [expected], samples, Circumstances(named=parsed.named))
    judgement = Gate(specs, choice.kinds, limit, parsed.functions).begin()
    judgement.add([expected], [found], samples)
    accuracy, notices = judgement.accuracy(), (*choice.notices, *judgement.notices())
    return Comparison(
        limit, accuracy.outputs, accuracy.task, notices=tuple(map(as_keywords, notices))
    )


def _outputs(given: Mapping[str, ArrayLike], side: str) -> Arrays:
    if not isinstance(given, Mapping) or not (given or side == "candidate"):
        raise InputError(
            f"The {side} is not a dict with arrays in it.", 'Give it like {"logits": array}.'
        )
    return {name: as_array(f"The {side}'s {name!r}", array) for name, array in given.items()}


def _missing(names: Sequence[str], found: Arrays, kinds: dict[str, str]) -> tuple[OutputError, ...]:
    absent = (name for name in names if name not in found)
    return tuple(
        OutputError(name, kinds.get(name, "l2"), math.inf, "is missing") for name in absent
    )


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
