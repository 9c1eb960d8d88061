"""A neighbour's time slices do not reach the mean of a replay."""

from types import SimpleNamespace

import numpy as np
import pytest

from tacticopt.backends.timers import timer_of
from tacticopt.core.records.traffic import Replay
from tacticopt.measure.sampling import screen
from tacticopt.workers.replays import call_times

TIMES_MS = np.linspace(0.2, 0.8, 32)
CALLS = [({}, 1 / len(TIMES_MS))] * len(TIMES_MS)


@pytest.fixture
def session():
    """A tenth of its calls wait for a slice of 2 ms, which adds 40% to their plain mean."""
    random = np.random.default_rng(0)
    return SimpleNamespace(replay=lambda *_, **__: list(TIMES_MS + 2 * (random.random(32) < 0.1)))


def test_screening_gives_the_engines_own_mean(session):
    timer = timer_of(session, Replay(CALLS), "median")
    assert screen(timer) / len(CALLS) == pytest.approx(0.5, rel=0.01)


def test_the_tail_still_shows_the_slices(session):
    assert screen(timer_of(session, Replay(CALLS), "p99"), "p99") > 2
    times = call_times(session, CALLS, clock=lambda: 0.0)
    assert (times.mean_ms, times.p99_ms > 2) == (pytest.approx(0.5, rel=0.01), True)
