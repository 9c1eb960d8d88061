"""Noticing that an engine has given two different answers to the same inputs."""

import math
from dataclasses import dataclass

import numpy as np

from tacticopt.core.records.tensors import Array, Arrays

PLAINLY = "on a plain launch"
UNDER_A_GRAPH = "under a CUDA graph"


@dataclass(frozen=True)
class Disagreement:
    # The input set, and in words how each of the two calls was launched.
    index: int
    launches: tuple[str, str]


class Disagreements:
    """Keeps the two answers that lie farthest apart. Whether that is too far is for the gate."""

    def __init__(self) -> None:
        self.widest: Disagreement | None = None
        self.answers: list[Arrays] = []
        self._distance = 0.0

    def compare(self, index: int, launches: tuple[str, str], first: Arrays, other: Arrays) -> None:
        distance = max(_distance(first[name], other[name]) for name in first)
        if distance > self._distance:
            self.widest, self.answers = Disagreement(index, launches), [first, other]
            self._distance = distance


def _distance(first: Array, other: Array) -> float:
    """A rough relative error, which only ranks the differences."""
    if np.array_equal(first, other):
        return 0.0
    finite = np.isfinite(first)
    if not np.array_equal(finite, np.isfinite(other)):
        return math.inf
    first, other = (side[finite].astype(np.float64) for side in (first, other))
    return float(np.linalg.norm(other - first) / (np.linalg.norm(first) or 1.0))
