import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from tacticopt.core.records.timing import Estimate
from tacticopt.measure.statistics import (
    estimate,
    speedup,
    summarize,
    t_critical,
    unpaired_speedup,
    verdict,
)

times = st.floats(1e-3, 1e4)
loads = st.lists(times, min_size=3, max_size=16)


@pytest.mark.parametrize("degrees", [1, 2, 3, 7, 15, 30, 200])
def test_critical_values_agree_with_scipy(degrees):
    assert t_critical(degrees) == pytest.approx(stats.t.ppf(0.975, degrees), rel=1e-5)


@given(loads, times)
def test_an_estimate_lies_among_its_figures_and_scales_with_them(figures, scale):
    found = estimate(figures)
    assert min(figures) * (1 - 1e-9) <= found.value <= max(figures) * (1 + 1e-9)
    assert found.low <= found.value <= found.high
    assert estimate([figure * scale for figure in figures]).high == pytest.approx(
        found.high * scale
    )


@given(st.lists(st.tuples(times, times), min_size=3, max_size=16))
def test_swapping_the_engines_mirrors_the_verdict(pairs):
    a, b = zip(*pairs, strict=True)
    mirrored = {"faster": "slower", "slower": "faster"}
    forward = verdict(speedup(a, b))
    assert verdict(speedup(b, a)) == mirrored.get(forward, forward)


@pytest.mark.parametrize(
    ("low", "high", "expected"),
    [
        (1.011, 1.05, "faster"),
        (1.005, 1.05, "inconclusive"),
        (0.995, 1.009, "same"),
        (1.002, 1.008, "same"),
        (0.98, 1.005, "inconclusive"),
        (0.9, 0.989, "slower"),
    ],
)
def test_a_verdict_needs_the_whole_interval(low, high, expected):
    assert verdict(Estimate((low + high) / 2, low, high)) == expected


def test_the_unpaired_interval_is_welchs_or_a_little_wider():
    random = np.random.default_rng(0)
    old, new = random.lognormal(0, 0.01, 8), random.lognormal(0.2, 0.05, 16)
    welch = stats.ttest_ind(np.log(old), np.log(new), equal_var=False).confidence_interval()
    found = unpaired_speedup(old, new)
    assert np.log([found.low, found.high]) == pytest.approx(welch, rel=0.005)
    assert found.low <= np.exp(welch.low)


def test_summary():
    summary = summarize([1.0] * 7 + [9.0] + [1.5] * 8 + [0.5])
    assert (summary.min_ms, summary.median_ms, summary.min_of_averages_ms) == (0.5, 1.5, 1.5)
    assert summary.mean_ms == pytest.approx(28.5 / 17)
    assert summarize([3.0, 5.0]).min_of_averages_ms == 4
