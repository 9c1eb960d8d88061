"""`--gate module:function`: a user's `function(reference, candidate)`, called for each batch."""

import importlib
import math
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tacticopt.accuracy.metrics.protocol import MetricFactory
from tacticopt.core.errors import InputError
from tacticopt.core.record import OutputError
from tacticopt.core.tensors import Array, Arrays, TensorSpec


def import_metric(kind: str) -> MetricFactory:
    module, _, name = kind.partition(":")
    # The installed command, unlike `python -m`, does not look in the current folder.
    search_path = sys.path.copy()
    sys.path.append(str(Path.cwd()))
    try:
        return partial(UserFunction, kind, getattr(importlib.import_module(module), name))
    except Exception as error:
        raise InputError(
            f"The gate {kind} cannot be imported: {error!r}",
            "Put its module in the current folder or on PYTHONPATH.",
        ) from error
    finally:
        sys.path[:] = search_path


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
        try:
            result = self._function(reference.copy(), candidate.copy())
            if isinstance(result, bool | np.bool_):
                return 0.0 if result else math.inf
            return math.inf if math.isnan(result) else float(result)
        except Exception as error:
            raise InputError(
                f"The gate {self._kind} failed: {error!r}",
                "It takes a reference and a candidate array, and returns a number or a bool.",
            ) from error
