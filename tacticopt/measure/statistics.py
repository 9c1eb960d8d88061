"""Summaries of latency samples, and confidence intervals and verdicts over per-load figures.

Two loads of one engine differ by more than the samples within a load, so the load is the unit.
Times are multiplicative, so the arithmetic is done on their logarithms.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from tacticopt.core.records.request import Objective
from tacticopt.core.records.tensors import Array
from tacticopt.core.records.timing import Estimate, Verdict

CONFIDENCE = 0.95
# Gaps below this are not worth a claim.
MARGIN = 0.01

# trtexec's default number of averaging iterations.
_AVERAGED = 8


def figure(samples: Sequence[float], objective: Objective = "median") -> float:
    """One load's latency statistic: the median, the 99th percentile, or for throughput the mean."""
    if objective == "throughput":
        return float(np.mean(samples))
    return float(np.percentile(samples, 99 if objective == "p99" else 50))


def estimate(figures: Sequence[float]) -> Estimate:
    """The geometric mean with its Student's t confidence interval; unbounded for one figure."""
    logs = np.log(figures)
    centre = float(logs.mean())
    if len(logs) < 2:
        return Estimate(math.exp(centre), 0.0, math.inf)
    reach = t_critical(len(logs) - 1) * float(logs.std(ddof=1)) / math.sqrt(len(logs))
    return Estimate(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))


def speedup(baseline: Sequence[float], challenger: Sequence[float]) -> Estimate:
    """Baseline time over challenger time, paired by load so that drift cancels."""
    return estimate([old / new for old, new in zip(baseline, challenger, strict=True)])


def unpaired_speedup(baseline: Sequence[float], challenger: Sequence[float]) -> Estimate:
    """The speed-up between figures from separate runs, with Welch's confidence interval."""
    old, new = np.log(baseline), np.log(challenger)
    centre = float(old.mean() - new.mean())
    variances = [float(logs.var(ddof=1)) / len(logs) for logs in (old, new)]
    spread = variances[0] ** 2 / (len(old) - 1) + variances[1] ** 2 / (len(new) - 1)
    degrees = max(1, int(sum(variances) ** 2 / spread)) if spread else 1
    reach = t_critical(degrees) * math.sqrt(sum(variances))
    return Estimate(math.exp(centre), math.exp(centre - reach), math.exp(centre + reach))


def verdict(ratio: Estimate, margin: float = MARGIN) -> Verdict:
    """Classify a speed-up by its confidence interval, against an equivalence margin."""
    above, below = 1 + margin, 1 / (1 + margin)
    if ratio.low > above:
        return "faster"
    if ratio.high < below:
        return "slower"
    return "same" if below <= ratio.low and ratio.high <= above else "inconclusive"


@cache
def t_critical(degrees: int) -> float:
    """The two-sided critical value of Student's t, integrated numerically to avoid SciPy."""
    # With t = sqrt(degrees) * tan(angle), the density is proportional to cos(angle)^(degrees - 1).
    angles = np.linspace(0, math.pi / 2, 20001)
    density = np.cos(angles) ** (degrees - 1)
    mass = np.concatenate([[0.0], np.cumsum(density[1:] + density[:-1])])
    return math.sqrt(degrees) * math.tan(float(np.interp(CONFIDENCE * mass[-1], mass, angles)))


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
