import threading
from collections import Counter
from contextlib import contextmanager, nullcontext
from functools import partial
from itertools import count

import numpy as np
import pytest

from tacticopt.core.records.timing import Conditions
from tacticopt.measure.race import RacePlan, caveats, leader, run_race
from tacticopt.measure.sampling import warm_up
from tacticopt.measure.statistics import estimate, speedup, verdict
from tests.measure.synthetic import WEATHER, Machine


def race(machine, a_ms, b_ms, watch=Conditions, **plan):
    lanes = {"a": machine.engine(a_ms), "b": machine.engine(b_ms)}
    return run_race(lanes, RacePlan(**plan), watch, machine.clock)


def ratios(weather, b_ms, races=100):
    for seed in range(races):
        lanes = race(Machine(seed, **WEATHER[weather]), 0.2, b_ms, seed=seed).lanes
        yield speedup(lanes["a"].figures, lanes["b"].figures)


@pytest.mark.parametrize("weather", WEATHER)
def test_an_engine_does_not_beat_itself(weather):
    verdicts = Counter(map(verdict, ratios(weather, 0.2)))
    assert verdicts["faster"] + verdicts["slower"] <= 2


def test_a_gap_of_three_percent_is_found_when_quiet():
    assert Counter(map(verdict, ratios("quiet", 0.2 / 1.03)))["faster"] >= 95


@pytest.mark.parametrize("weather", WEATHER)
def test_a_gap_of_three_percent_is_never_called_the_wrong_way_or_denied(weather):
    assert set(map(verdict, ratios(weather, 0.2 / 1.03))) <= {"faster", "inconclusive"}


@pytest.mark.parametrize("weather", WEATHER)
def test_the_interval_of_a_speedup_covers_the_truth(weather):
    covered = [ratio.low <= 1.03 <= ratio.high for ratio in ratios(weather, 0.2 / 1.03, races=200)]
    assert np.mean(covered) >= 0.9


def test_the_interval_of_a_latency_covers_the_truth_and_no_more():
    covered = []
    for seed in range(400):
        machine = Machine(seed)
        lanes = run_race({"a": machine.engine(0.2)}, RacePlan(), clock=machine.clock).lanes
        latency = estimate(lanes["a"].figures)
        covered.append(latency.low <= 0.2 <= latency.high)
    assert 0.92 <= np.mean(covered) <= 0.98


def test_the_usual_way_is_fooled_by_the_same_timings():
    wrong = 0
    for seed in range(100):
        machine = Machine(seed, **WEATHER["bursts"])
        means = []
        for true_ms in (0.2, 0.2 / 1.03):
            with machine.engine(true_ms)() as timer:
                means.append(np.mean(timer(200)))
        wrong += means[0] < means[1]
    assert wrong >= 20


def test_a_race_of_two_sub_millisecond_engines_launches_for_under_two_seconds():
    result = race(Machine(0, load_spread=0.03), 0.99, 0.99)
    assert result.loads == 16
    assert result.timing_s <= 2


def test_a_clear_race_ends_after_eight_loads():
    assert race(Machine(0), 0.2, 0.3).loads == 8


def test_a_race_keeps_to_its_time_but_takes_three_loads():
    machine = Machine(0)
    assert 3 < race(machine, 0.2, 0.2, seconds=0.5).loads < 8
    assert machine.now_s <= 0.5
    assert race(Machine(0), 0.2, 0.2, seconds=0.0).loads == 3


def test_engines_can_be_loaded_one_at_a_time():
    machine = Machine(0)
    assert leader(race(machine, 0.2, 0.1, side_by_side=False)) == "b"
    assert machine.most_loaded == 1


@pytest.mark.parametrize(
    ("objective", "winner"), [("median", "spiky"), ("p99", "steady"), ("throughput", "steady")]
)
def test_the_objective_decides_the_winner(objective, winner):
    machine = Machine(0)
    lanes = {"spiky": machine.engine(0.2, tail=10), "steady": machine.engine(0.22)}
    assert leader(run_race(lanes, RacePlan(objective), clock=machine.clock)) == winner


def test_a_round_under_a_clock_dip_is_repeated():
    readings = count()
    result = race(
        Machine(0), 0.2, 0.3, lambda: Conditions(clock_mhz=900 if next(readings) == 3 else 1900)
    )
    assert (result.repeated_rounds, result.disturbed_rounds) == (2, 0)
    assert len({len(samples) for samples in result.lanes["a"].samples}) == 1
    assert caveats(result) == []


def test_a_clock_that_never_settles_is_owned_up_to():
    readings = count()
    result = race(
        Machine(0), 0.2, 0.3, lambda: Conditions(clock_mhz=900 + 500 * (next(readings) % 2))
    )
    assert "disturbed rounds" in caveats(result)[0]


def test_a_steady_power_cap_is_no_disturbance():
    readings = count()
    result = race(
        Machine(0),
        0.2,
        0.3,
        lambda: Conditions(clock_mhz=1500 + 90 * (next(readings) % 2), throttle=("power cap",)),
    )
    assert (result.repeated_rounds, caveats(result)) == (0, [])


def test_a_neighbour_is_mentioned():
    assert (
        "1 other process"
        in caveats(race(Machine(0), 0.2, 0.3, lambda: Conditions(neighbours=1)))[0]
    )


def test_warm_up_outlasts_a_slow_start():
    launches = count()
    level = warm_up(lambda n: [0.1 + 0.5 * 0.9 ** next(launches) for _ in range(n)])
    assert level == pytest.approx(0.1, rel=0.02)


def test_a_slow_engine_is_not_warmed_up_at_length():
    launches = []
    assert warm_up(lambda n: launches.append(n) or [900.0] * n) == 900
    assert sum(launches) == 2


@pytest.mark.parametrize("fails", [False, True])
def test_engines_load_in_threads_and_are_all_unloaded(fails):
    meeting, unloaded = threading.Barrier(3, timeout=60), []

    def load(name):
        meeting.wait()
        if fails and name == "b":
            raise MemoryError
        return loaded(name)

    @contextmanager
    def loaded(name):
        try:
            yield lambda launches: [1.0] * launches
        finally:
            unloaded.append(name)

    loaders = {name: partial(load, name) for name in "abc"}
    with pytest.raises(MemoryError) if fails else nullcontext():
        assert run_race(loaders, RacePlan(loading_threads=3)).loads == 8
    assert sorted(unloaded) == (["a", "c"] if fails else sorted("abc" * 8))
