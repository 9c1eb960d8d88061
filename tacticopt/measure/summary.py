"""Summary statistics of latency samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tacticopt.core.records.tensors import Array

# trtexec's default number of averaging iterations.
_AVERAGED = 8


@dataclass(frozen=True)
class Summary:
    samples: int
    min_ms: float
    median_ms: float
    mean_ms: float
    p90_ms: float
    p99_ms: float
    # How TensorRT's builder judges a tactic: the least of the means of 8 launches in a row.
    min_of_averages_ms: float


def summarize(samples: Sequence[float] | Array) -> Summary:
    values = np.asarray(samples, dtype=np.float64)
    size = min(_AVERAGED, len(values))
    averages = values[: len(values) // size * size].reshape(-1, size).mean(axis=1)
    median, p90, p99 = map(float, np.percentile(values, (50, 90, 99)))
    return Summary(
        len(values),
        float(values.min()),
        median,
        float(values.mean()),
        p90,
        p99,
        float(averages.min()),
    )
