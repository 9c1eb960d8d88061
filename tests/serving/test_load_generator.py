"""The generator's bookkeeping, on a clock that only sleeps and batches advance."""

import threading

import numpy as np
import pytest
from scipy import stats

from tacticopt.core.records.serving import ServerConfig
from tacticopt.serving.load_generator import (
    FEWEST_REQUESTS,
    LoadGenerator,
    Queue,
    Responses,
    allowed_late,
    judge,
    poisson_arrivals,
)
from tacticopt.serving.mix import Mix
from tacticopt.serving.service_times import Samples
from tacticopt.serving.simulation import QueueSimulation


class Device:
    def __init__(self, batch_s):
        self.now, self.batch_s, self.sizes = 100.0, batch_s, []

    def sleep(self, seconds):
        self.now += max(seconds, 1e-12)

    def run(self, kind, size):
        self.sizes.append(size)
        self.now += (1 + kind) * self.batch_s

    def serve(self, arrivals, config, kinds=None, **limits):
        timing = {"clock": lambda: self.now, "sleep": self.sleep}
        queue = Queue(arrivals, kinds or [0] * len(arrivals), config)
        return LoadGenerator(queue, **limits, **timing).run([self.run])


def test_latency_counts_from_the_scheduled_arrival():
    responses = Device(0.010).serve([0.001, 0.002, 0.003], ServerConfig())
    assert responses.latencies == pytest.approx([0.010, 0.019, 0.028])
    assert responses.service_times == pytest.approx([0.010] * 3)


def test_a_batch_runs_once_it_is_full_or_has_waited():
    device = Device(0.001)
    responses = device.serve([0.001, 0.002, 0.003, 0.010, 0.011], ServerConfig(3, 1, 5.0))
    assert device.sizes == [3, 2]
    assert responses.latencies == pytest.approx([0.003, 0.002, 0.001, 0.006, 0.005])


def test_a_request_of_another_shape_ends_the_batch_and_its_wait():
    device, arrivals = Device(0.001), [0.001, 0.002, 0.003, 0.0035]
    responses = device.serve(arrivals, ServerConfig(8, 1, 50.0), kinds=[0, 0, 1, 0])
    assert device.sizes == [2, 1, 1]
    assert responses.latencies == pytest.approx([0.003, 0.002, 0.003, 0.051])


def test_idle_spells_are_skipped_and_change_no_latency():
    device = Device(0.004)
    responses = device.serve([60.0, 60.001, 3600.0], ServerConfig())
    assert responses.latencies == pytest.approx([0.004, 0.007, 0.004])
    assert device.now < 101


def test_a_hopeless_run_is_given_up_and_fails():
    arrivals = poisson_arrivals(2000, 1000, np.random.default_rng(0))
    responses = Device(0.001).serve(arrivals, ServerConfig(), late_s=0.01, most_late=30)
    run = judge(ServerConfig(), 2000, 1000, responses, limit_ms=10)
    assert (run.requests < 100, run.kept_up, run.passed) == (True, False, False)


def test_an_overload_fails_however_generous_the_limit():
    arrivals = poisson_arrivals(1100, 2000, np.random.default_rng(0))
    responses = Device(0.001).serve(arrivals, ServerConfig())
    assert not judge(ServerConfig(), 1100, 2000, responses, limit_ms=60_000).passed


def test_contexts_run_side_by_side_and_serve_each_request_once():
    together = threading.Barrier(3, timeout=60)
    responses = LoadGenerator(Queue([0.0] * 24, [0] * 24, ServerConfig(4, 3))).run(
        [lambda kind, size: together.wait()] * 3
    )
    assert (len(responses.latencies), len(responses.service_times)) == (24, 6)
    assert np.all(responses.latencies > 0)


def test_a_failing_context_ends_the_run_with_its_error():
    with pytest.raises(ZeroDivisionError):
        LoadGenerator(Queue([0.0] * 50, [0] * 50, ServerConfig(1, 2))).run(
            [lambda kind, size: 1 / 0] * 2
        )


def test_the_simulation_agrees_with_the_generator_and_with_queueing_theory():
    config, simulation = (
        ServerConfig(4, 1, 1.0),
        QueueSimulation(Samples(Mix(), {(1, n): np.array([[0.002]]) for n in (1, 4)})),
    )
    simulated = simulation.latencies_ms(config, 1200)
    arrivals = poisson_arrivals(1200, len(simulated), np.random.default_rng(0))
    assert simulated == pytest.approx(1000 * Device(0.002).serve(arrivals, config).latencies)
    # M/D/1 at half its capacity waits for half a service time.
    assert simulation.latencies_ms(ServerConfig(), 250).mean() == pytest.approx(3.0, rel=0.05)


def mixed_simulation(shares):
    times = np.array([[0.002, 0.004]])
    return QueueSimulation(Samples(Mix(shares), {(1, 1): times, (1, 8): times}), 20_000)


def test_a_simulated_mix_waits_as_queueing_theory_says():
    # M/G/1: the rate, times the mean square of the service time, over twice the idle share.
    waited_ms = 0.2 * (0.75 * 2**2 + 0.25 * 4**2) / (2 * 0.5)
    latencies_ms = mixed_simulation((0.75, 0.25)).latencies_ms(ServerConfig(), 200)
    assert latencies_ms.mean() == pytest.approx(2.5 + waited_ms, rel=0.03)


@pytest.mark.parametrize("shares", [(0.5, 0.5), (0.9, 0.1)])
def test_the_capacity_of_a_mix_is_the_rate_at_which_the_generator_clears_a_backlog(shares):
    config, kinds = ServerConfig(8), Mix(shares).draw(20_000, np.random.default_rng(0))
    assert np.mean(kinds) == shares[1]
    seconds = Device(0.002).serve([0.0] * len(kinds), config, kinds).latencies[-1]
    assert mixed_simulation(shares).capacity(config) == pytest.approx(20_000 / seconds, rel=0.02)


@pytest.mark.parametrize("requests", [FEWEST_REQUESTS - 1, FEWEST_REQUESTS, 662, 2010, 200_000])
def test_the_allowance_is_the_binomial_tests(requests):
    late = allowed_late(requests)
    assert stats.binom.cdf(late, requests, 0.01) <= 0.01 < stats.binom.cdf(late + 1, requests, 0.01)


def test_a_p99_within_the_limit_is_not_enough_without_the_confidence():
    latencies = np.full(1000, 0.001)
    latencies[::200] = 0.5
    run = judge(ServerConfig(), 100, 1000, Responses(latencies, latencies), limit_ms=10)
    assert (run.p99_ms, run.kept_up, run.passed) == (1.0, True, False)
