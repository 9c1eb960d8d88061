import itertools
import math
import sys
from dataclasses import replace

import pytest

from tacticopt.backends.choice import BackendChoice
from tacticopt.backends.cpu.runtime import CpuSession
from tacticopt.core.records.timing import Lane, Overheads
from tacticopt.diagnose import verify as accuracy_check
from tacticopt.diagnose.findings import differences
from tacticopt.diagnose.subjects import DiagnoseOptions, opened
from tacticopt.diagnose.verify import Questions, verify


def test_only_changes_for_the_worse_are_suspected():
    good = {"loaded_clock_mhz": 1980, "neighbours": 0, "throttle": "none"}
    bad = {"loaded_clock_mhz": 1400, "neighbours": 1, "throttle": "power cap"}
    assert [each.may_slow for each in differences(good, bad)] == [True] * 3
    assert [each.may_slow for each in differences(bad, good)] == [False] * 3


@pytest.mark.parametrize(("wait_ms", "regressions"), [(0.06, []), (2.4, ["latency"])])
def test_waiting_for_the_gpus_turn_is_a_slowdown(
    tuned, cpu_latency, monkeypatch, wait_ms, regressions
):
    """The engine's own time is as recorded in both cases."""
    outcome = tuned.record.outcome
    confirmation = replace(outcome.confirmation, lanes={outcome.lane: Lane((), (0.2, 0.201, 0.2))})
    recorded = replace(outcome, confirmation=confirmation, overheads=Overheads(wait_ms=0.01))
    tuned.add("demo", outcome=recorded)
    cpu_latency(0.2)
    monkeypatch.setattr(CpuSession, "overheads", lambda self: Overheads(wait_ms=wait_ms))
    setting = DiagnoseOptions(tuned.store, BackendChoice("cpu"))
    with opened(["demo"], setting) as (subject,):
        result = verify(subject, setting, Questions())
    assert result.regressions == regressions
    assert result.latency_ms.value == pytest.approx(0.2 + result.waiting_ms)
    waits = ["2.390 ms of waiting" in finding.evidence for finding in result.findings]
    assert waits == [True] * len(regressions)


@pytest.mark.parametrize("gate", ["marking:f", "marking.py:f"])
def test_a_records_gate_runs_only_if_the_user_names_it(
    tuned, command, cpu_latency, tmp_path, monkeypatch, gate
):
    code = "open('imported', 'w').close()\ndef f(reference, candidate):\n    return 0.5\n"
    (tmp_path / "marking.py").write_text(code)
    monkeypatch.delitem(sys.modules, "marking", raising=False)
    cpu_latency(1e-4)
    tuned.add("theirs", request=replace(tuned.record.request, gates={"y": gate}))
    command("export", "theirs", "--store", "store", "--output", "theirs.zip")
    command("import", "theirs.zip")
    (notice,) = command("verify", "theirs", "--json").json["notices"]
    assert f"{gate} is left out" in notice
    assert not (tmp_path / "imported").exists()
    named = command("verify", "theirs", "--json", *notice.split()[-2:], status=1).json
    assert (named["notices"], named["accuracy"]["error"]) == ([], 0.5)


def test_a_tolerance_that_would_let_any_engine_pass_is_refused(tuned, command):
    tuned.add("demo", request=replace(tuned.record.request, gates={"y": "top1"}))
    answer = command("verify", "demo", "--store", "store", "--tolerance", "1", "--json", status=2)
    assert "write 1%" in str(answer.json)


def test_an_engine_that_is_wrong_on_one_call_in_fifty_fails(
    tuned, command, cpu_latency, monkeypatch
):
    tuned.add("demo")
    cpu_latency(1e-4)
    monkeypatch.setattr(accuracy_check, "CHECKING_S", math.inf)
    assert command("verify", "demo", "--store", "store", "--json").json["repeated_calls"] >= 320
    run, calls = CpuSession.run, itertools.count(1)

    def racing(session, inputs):
        factor = 1 if next(calls) % 49 else 1.2
        return {name: factor * array for name, array in run(session, inputs).items()}

    monkeypatch.setattr(CpuSession, "run", racing)
    found = command("verify", "demo", "--store", "store", "--json", "--locate", status=1).json
    assert found["regressions"] == ["accuracy"]
    assert [finding["kind"] for finding in found["findings"]] == ["wandering"]
