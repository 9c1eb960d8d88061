"""The staged situations, on synthetic timings."""

from dataclasses import replace

import numpy as np
import pytest

from tacticopt.core.records.timing import Conditions, Overheads
from tacticopt.diagnose import symptoms
from tacticopt.diagnose.doctor import clashes, hazards
from tacticopt.diagnose.findings import differences
from tacticopt.diagnose.symptoms import Observation, diagnose, unknown_telemetry
from tests.measure.synthetic import series_of

CALM = Conditions(1980, 3200, (), 0, 40)
QUIET = Observation(True, True, 0.2, 0.198, Overheads(0.005, 0.02, 0.01), busy_cores=0.1)


@pytest.fixture(autouse=True)
def _eight_cores(monkeypatch):
    monkeypatch.setattr(symptoms, "usable_cores", lambda: 8)


def findings(level=lambda done: 0.2, readings=lambda done: CALM, series=None, **changes):
    watched = series_of(level, count=20000, readings=readings, **(series or {}))
    return {f.kind: f for f in diagnose(replace(QUIET, series=watched, **changes))}


def sometimes(milliseconds, share=0.05, start=0.0):
    chance = np.random.default_rng(1).random(20000)
    return milliseconds * ((chance < share) & (np.arange(20000) >= start * 20000))


@pytest.mark.parametrize("seed", range(10))
def test_a_quiet_run_draws_no_finding(seed):
    assert findings(series={"seed": seed, "waits": sometimes(1.0, share=0.001)}) == {}


def test_a_steady_power_cap_or_blind_telemetry_draws_none_either():
    assert findings(readings=lambda done: replace(CALM, throttle=("power cap",))) == {}
    assert findings(readings=lambda done: Conditions()) == {}
    assert unknown_telemetry(Conditions(clock_mhz=306)) == (
        "throttle reasons",
        "other processes",
        "temperature",
    )


def test_a_neighbour_that_starts_midway():
    found = findings(
        readings=lambda done: replace(CALM, neighbours=int(done > 0.58)),
        series={"waits": sometimes(2.0, start=0.6)},
    )
    assert set(found) == {"step", "shared-gpu"}
    assert found["step"].start_s == pytest.approx(12000 * 0.205e-3, rel=0.02)
    assert "other processes on the GPU went from 0 to 1" in found["step"].evidence
    assert "held up" in found["shared-gpu"].evidence


def test_a_neighbour_that_nvml_cannot_see():
    found = findings(readings=lambda done: Conditions(), series={"waits": sometimes(2.0)})
    assert set(found) == {"shared-gpu"}
    assert "seems" in found["shared-gpu"].evidence


def test_a_clock_that_drops_for_good():
    found = findings(
        lambda done: 10 if done < 0.3 else 50,
        lambda done: replace(CALM, clock_mhz=1980 if done < 0.3 else 405),
        steady_ms=50,
    )
    assert set(found) == {"step"}
    assert "clock went from 1980 to 405 MHz" in found["step"].evidence


def test_a_card_that_heats_up():
    def heating(done):
        reasons = ("thermal slowdown",) * (done > 0.3)
        return Conditions(int(1980 - 400 * done), 3200, reasons, 0, int(60 + 30 * done))

    found = findings(lambda done: 0.2 + 0.05 * done, heating)
    assert set(found) == {"drift", "throttled"}
    assert "throttling began (thermal slowdown)" in found["drift"].evidence


def test_two_modes():
    random = np.random.default_rng(0)
    assert set(findings(lambda done: 0.26 if random.random() < 0.4 else 0.2)) == {"two-modes"}


@pytest.mark.parametrize("onset", [0.2, 0.8])
def test_a_large_step_is_not_taken_for_a_neighbours_stalls(onset):
    assert set(findings(lambda done: 10.0 if done < onset else 50.0)) == {"step"}


def test_idle_gaps():
    assert set(findings(interval_ms=33, paced_ms=0.245)) == {"idle-gaps"}
    assert findings(interval_ms=33, paced_ms=0.205) == {}


def test_an_idle_gpus_wandering_is_no_second_finding():
    idle = {"interval_ms": 33, "paced_ms": 0.42}
    assert set(findings(lambda done: 0.39 + 0.06 * done, **idle)) == {"idle-gaps"}
    assert set(findings(lambda done: 0.4 if done < 0.7 else 2.0, **idle)) == {"idle-gaps", "step"}


def test_busy_threads_are_not_taken_for_a_neighbour_on_the_gpu():
    late = sometimes(5.0, share=0.02)
    assert set(findings(series={"waits": late, "host_ms": 0.01 + late})) == {"busy-host"}
    found = findings(series={"waits": late}, busy_cores=7.6)
    assert set(found) == {"busy-host"}
    assert "7.6 of 8 cores" in found["busy-host"].evidence


def test_on_the_cpu_busy_cores_are_the_neighbour():
    assert set(findings(is_gpu=False, overheads=Overheads(), busy_cores=4.0)) == {"busy-host"}
    assert findings(is_gpu=False, overheads=Overheads()) == {}


def test_launch_bound_says_what_a_graph_would_give():
    plain = {"is_graph": False, "overheads": Overheads(0.19, 0.02, 0.01)}
    assert "0.05000 ms" in findings(graph_ms=0.05, **plain)["launch-bound"].advice
    assert "cannot be captured" in findings(**plain)["launch-bound"].advice
    assert findings(graph_ms=0.195, **plain) == {}


def test_transfers_that_outweigh_the_inference():
    assert set(findings(overheads=Overheads(0.005, 0.9, 0.1))) == {"transfer-bound"}


def test_the_two_clashes():
    stack = {"onnxruntime": "1.20", "onnxruntime-gpu": "1.20", "cuda-bindings": "13.0.1"}
    runtimes, bindings = clashes(stack, (12, 8))
    assert "onnxruntime-gpu" in runtimes.advice
    assert "cuda-bindings==12.*" in bindings.advice
    assert not list(clashes({"onnxruntime": "1.20", "cuda-bindings": "12.9"}, (13, 0)))


def test_doctors_hazards():
    fit = {"neighbours": 0, "throttle": "none", "pcie_width": 16, "pcie_max_width": 16}
    assert not list(hazards(fit))
    unfit = {
        **fit,
        "neighbours": 2,
        "pcie_width": 4,
        "power_limit_w": 70,
        "default_power_limit_w": 300,
    }
    assert [f.kind for f in hazards(unfit)] == ["shared-gpu", "power-limit", "pcie-width"]


def test_readings_that_merely_wander_are_no_difference():
    before = {"python": "3.11", "loaded_clock_mhz": 1980, "temperature_c": 40, "driver": "550"}
    after = {"python": "3.12", "loaded_clock_mhz": 1965, "temperature_c": 43, "driver": "580"}
    assert [change.name for change in differences(before, after)] == ["driver", "python"]
