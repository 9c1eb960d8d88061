"""`--gate module:function`: a user's `function(reference, candidate)`, called for each batch."""

import inspect
import math
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from tacticopt.accuracy.metrics.protocol import MetricFactory
from tacticopt.accuracy.metrics.user import UserMetric, as_python
from tacticopt.core.records.record import OutputError
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec
from tacticopt.core.user_code import Function, running


def metric_of(kind: str, function: Function) -> MetricFactory:
    """A function that takes labels, as its third argument, is a metric of the whole dataset."""
    parameters = []
    # A function that is written in C may have no signature.
    with suppress(ValueError):
        parameters = list(inspect.signature(function).parameters.values())
    takes_labels = any(
        each.kind in (each.POSITIONAL_ONLY, each.POSITIONAL_OR_KEYWORD)
        and (each.default is each.empty or each.name == "labels")
        for each in parameters[2:3]
    )
    return partial(UserMetric if takes_labels else UserFunction, kind, function)


class UserFunction:
    """A user's metric, which returns an error or a pass/fail bool. The worst batch counts."""

    def __init__(
        self,
        kind: str,
        function: Callable[[Array, Array], Any],
        outputs: Sequence[TensorSpec],
        tolerance: float,
    ) -> None:
        self._kind = kind
        self._function = function
        self._largest = {spec.name: -math.inf for spec in outputs}

    def update(self, reference: Arrays, candidate: Arrays, labels: Arrays | None) -> None:
        for name, largest in self._largest.items():
            self._largest[name] = max(largest, self._call(reference[name], candidate[name]))

    def result(self) -> tuple[OutputError, ...]:
        kind = self._kind
        return tuple(
            OutputError(name, kind, error, f"fails {kind}" if error == math.inf else "")
            for name, error in self._largest.items()
        )

    def _call(self, reference: Array, candidate: Array) -> float:
        cure = "It takes a reference and a candidate array, and returns a number or a bool."
        with running(f"The gate {self._kind} failed", cure):
            result = as_python(self._function(reference.copy(), candidate.copy()))
            if isinstance(result, bool):
                return 0.0 if result else math.inf
            return math.inf if math.isnan(result) else float(result)
