"""`tacticopt.compare`."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from numpy.typing import ArrayLike

from tacticopt.accuracy.choice import Circumstances, choose_gates
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.kinds import GatesOption, parse_gates
from tacticopt.core.arrays.checks import as_array
from tacticopt.core.arrays.samples import CLASS, Samples
from tacticopt.core.errors import InputError
from tacticopt.core.records.options import as_keywords, naming_keywords
from tacticopt.core.records.record import Accuracy, OutputError
from tacticopt.core.records.request import DEFAULT_TOLERANCE
from tacticopt.core.records.tensors import Arrays, TensorSpec
from tacticopt.core.text import parse_tolerance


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
