import numpy as np
import pytest

from tacticopt.core.records.timing import Trace
from tacticopt.measure import sampling as recording
from tacticopt.measure.patterns import find_changes, find_modes, find_stalls
from tacticopt.measure.sampling import Series, record_series
from tests.measure.synthetic import series_of

SEEDS = range(20)


@pytest.mark.parametrize("count", [30, 100, pytest.param(3000, marks=pytest.mark.slow)])
@pytest.mark.parametrize("noise", [0.003, 0.03])
def test_a_quiet_run_has_no_pattern(noise, count):
    for seed in range(100):
        random = np.random.default_rng(seed)
        # With the odd slow launch that any machine has.
        series = series_of(lambda _, r=random: 1 + 3 * (r.random() < 0.002), seed, count, noise)
        assert (find_changes(series), find_modes(series)) == ([], None), seed


@pytest.mark.parametrize(("before", "after"), [(10, 50), (10, 11), (50, 10)])
def test_a_step_is_found_with_its_moment(before, after):
    for seed in SEEDS:
        series = series_of(lambda done: before if done < 0.6 else after, seed)
        (step,) = find_changes(series)
        assert step.kind == "step"
        assert (step.before_ms, step.after_ms) == pytest.approx((before, after), rel=0.01)
        assert step.start_s == pytest.approx(series.at_s[1800], abs=0.05)


@pytest.mark.parametrize("first_runs", [8, 40, 300])
def test_ten_milliseconds_for_the_first_runs_then_fifty_for_good(first_runs):
    series = series_of(lambda done: 10 if done < first_runs / 3000 else 50)
    (step,) = find_changes(series)
    assert (step.before_ms, step.after_ms) == pytest.approx((10, 50), rel=0.02)
    assert step.start_s == series.at_s[first_runs]


def test_a_slow_start_is_only_warm_up():
    assert find_changes(series_of(lambda done: 30 if done < 0.003 else 10)) == []


def test_a_visit_is_two_steps():
    up, down = find_changes(series_of(lambda done: 13 if 0.4 < done < 0.6 else 10))
    assert (up.after_ms, down.after_ms) == pytest.approx((13, 10), rel=0.01)


def test_a_short_spell_of_stalls_lasts_from_the_first_to_the_last():
    for seed in range(40):
        random = np.random.default_rng(seed)
        device_ms = random.lognormal(0, 0.1, 3600)
        stalls = np.array([2000, 2100, 2200]) + random.integers(100, size=3)
        device_ms[stalls] += 100
        series = Series(np.arange(3600) / 1000, device_ms, np.full(3600, 0.01), device_ms + 0.005)
        up, down = changes = find_changes(series)
        assert (up.start_s, down.start_s) == (series.at_s[stalls[0]], series.at_s[stalls[-1] + 1])
        assert sum(found.count for found in find_stalls(series, changes)) == 3


@pytest.mark.parametrize(
    "level", [lambda done: 10 + 2 * done, lambda done: 13 - 3 * np.exp(-4 * done)]
)
def test_a_slope_is_drift_and_not_steps(level):
    for seed in SEEDS:
        (drift,) = find_changes(series_of(level, seed))
        assert drift.kind == "drift"
        assert drift.after_ms > 1.12 * drift.before_ms


def test_drift_that_begins_late_says_when():
    series = series_of(lambda done: 10 + 6 * max(0, done - 0.5))
    (drift,) = find_changes(series)
    assert drift.kind == "drift"
    assert drift.start_s == pytest.approx(series.at_s[1500], rel=0.15)


def test_a_bursty_neighbour_shows_in_the_mean():
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        series = series_of(
            lambda done, r=random: 0.2 + 2 * (done > 0.6 and r.random() < 0.1), seed, count=20000
        )
        (step,) = find_changes(series)
        assert (step.kind, step.figure) == ("step", "mean")
        assert step.start_s == pytest.approx(series.at_s[12000], rel=0.05)


def test_a_wait_for_the_gpus_turn_shows_though_no_event_sees_it():
    series = series_of(lambda _: 0.1, count=20000, waits=2.0 * (np.arange(20000) >= 19000))
    (step,) = find_changes(series)
    assert step.is_round_trip
    assert step.start_s == series.at_s[19000]
    late, waiting = find_stalls(series.between(step.start_s, np.inf))
    assert (late.count, waiting.count) == (0, 1000)


def test_two_modes():
    for seed in SEEDS:
        random = np.random.default_rng(seed)
        series = series_of(lambda _, r=random: 14 if r.random() < 0.3 else 10, seed)
        modes = find_modes(series)
        assert (modes.fast_ms, modes.slow_ms) == pytest.approx((10, 14), rel=0.01)
        assert modes.slow_share == pytest.approx(0.3, abs=0.03)
        assert find_changes(series) == []


def test_one_wide_mode_is_not_two():
    assert find_modes(series_of(lambda _: 10, noise=0.3)) is None


def test_stalls_are_told_apart_by_whether_the_host_was_late():
    position = np.arange(3000)
    late, waiting = find_stalls(
        series_of(
            lambda done: 4.2 if round(done * 3000) % 100 < 3 else 0.2,
            host_ms=np.where(position % 100 == 0, 4.0, 0.01),
        )
    )
    assert (late.count, waiting.count) == (30, 60)
    assert late.share == pytest.approx(120 / 975, rel=0.02)


class Clock:
    def __init__(self, launch_ms):
        self.now, self.launch_ms, self.launches = 0.0, launch_ms, []

    def trace(self, launches):
        self.launches.append(self.now)
        self.now += launches * self.launch_ms / 1000
        return Trace([self.launch_ms] * launches, [0.0] * launches, [self.launch_ms] * launches)

    def sleep(self, seconds):
        self.now += seconds

    def record(self, seconds, interval_ms=None):
        return record_series(
            self.trace, seconds, interval_ms, clock=lambda: self.now, sleep=self.sleep
        )


@pytest.mark.parametrize(("launch_ms", "period_s"), [(5, 0.033), (40, 0.066)])
def test_an_interval_keeps_the_frame_rate_and_drops_late_frames(launch_ms, period_s):
    assert np.diff(Clock(launch_ms).record(2, 33).at_s) == pytest.approx(period_s)


def test_a_long_run_is_thinned_evenly(monkeypatch):
    monkeypatch.setattr(recording, "_MOST_SAMPLES", 1000)
    series = Clock(0.7).record(10)
    assert 500 <= len(series.at_s) <= 1000
    assert series.at_s[-1] > 9.9
    assert np.diff(series.at_s) == pytest.approx(np.diff(series.at_s)[0])
