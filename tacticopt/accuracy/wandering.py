"""Judging two different answers that one engine gave to the same inputs.

They may differ by rounding, as where a kernel adds with atomics, or is compiled for a shape in the
background. Then both are about as near to the reference. After a race, one is far off.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from tacticopt.accuracy.gate import Gate
from tacticopt.core.records.record import WANDERING, Accuracy, OutputError
from tacticopt.core.records.request import DEFAULT_TOLERANCE, Target
from tacticopt.core.records.tensors import Arrays, ModelInfo

_DEFAULT_GATES = ("l2", "mismatch")
_TIMES_THE_BETTER = 2
RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")


@dataclass(frozen=True)
class RepeatGate:
    model: ModelInfo
    target: Target

    def judge(
        self,
        accuracy: Accuracy,
        reference: Arrays,
        answers: Sequence[Arrays],
        launches: Sequence[str],
    ) -> Accuracy:
        """`accuracy`, failed on each output for which one of the two answers is clearly wrong.

        The default gate measures both, since a task metric says little about one batch.
        """
        gate = Gate(self.model.outputs, {}, DEFAULT_TOLERANCE)
        sides = [gate.judge([reference], [answer]).outputs for answer in answers]
        outputs = []
        for judged, *errors in zip(accuracy.outputs, *sides, strict=True):
            better, worse = sorted(zip(errors, launches, strict=True), key=lambda e: e[0].error)
            if worse[0].error > self._limit(judged.gate, better[0].error, accuracy.tolerance):
                detail = f"changes from call to call: {_found(*better)}, but {_found(*worse)}"
                judged = OutputError(judged.output, WANDERING, math.inf, detail)
            outputs.append(judged)
        return replace(accuracy, outputs=tuple(outputs))

    def _limit(self, kind: str, better: float, tolerance: float) -> float:
        is_default = kind in _DEFAULT_GATES
        if random_operators(self.model):
            # The CPU follows a seed's sequence, and other gates may allow for any noise.
            return tolerance if is_default and self.target.backend != "cpu" else math.inf
        limit = max(DEFAULT_TOLERANCE, _TIMES_THE_BETTER * better)
        # An engine that passes must do so on every call.
        return min(limit, tolerance) if is_default and better <= tolerance else limit


def random_operators(model: ModelInfo) -> list[str]:
    return [name for name in model.operators if name.startswith(RANDOM_OPERATORS)]


def _found(error: OutputError, launch: str) -> str:
    if math.isfinite(error.error):
        return f"an error of {error.error:.2g} {launch}"
    return f"{launch} it {error.detail}"
