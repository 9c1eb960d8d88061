"""A manifest as a whole: budgets, failures, several GPU types, and the reports."""

import json
from xml.etree import ElementTree

import pytest

from tacticopt.nightly.results import write_reports
from tacticopt.store.names import Names
from tests.fakes.noisy import BUILD_S
from tests.searching import Recorder


def test_a_dry_run_says_why_and_changes_nothing(site, noisy):
    assert site.one(noisy(), dry_run=True).reason == "new model"
    assert not site.store.root.exists()
    site.one(noisy())
    site.train("a", seed=1)
    files = sorted(site.store.root.rglob("*"))
    result = site.one(noisy(), dry_run=True, improve=True)
    assert (result.status, result.reason, site.builds) == ("stale", "new weights", [])
    assert sorted(site.store.root.rglob("*")) == files


@pytest.mark.parametrize("day", [1, 2])
def test_models_share_the_total_budget_and_improve_spends_the_rest(site, noisy, day):
    site.train("b", seed=1)
    site.configure(top='budget = "5m"', models=("a", "b"), trials="")
    night = site.night(noisy())
    assert 300 - 3 * BUILD_S < night.seconds <= 300
    assert [result.seconds for result in night.models] == pytest.approx([150, 150], abs=2 * BUILD_S)
    assert site.night(noisy()).seconds < 5
    night = site.night(noisy(), improve=True, day=day)
    assert 300 - 3 * BUILD_S < night.seconds <= 300
    assert all(result.seconds > 100 for result in night.models)


def test_a_budget_too_small_for_all_improves_another_model_each_day(site, noisy):
    site.train("b", seed=1)
    site.configure(models=("a", "b"))
    site.night(noisy())
    site.configure(top='budget = "80s"', models=("a", "b"))
    nights = [site.night(noisy(), improve=True, day=day) for day in (1, 2)]
    improved = [[r.name for r in night.models if r.seconds > BUILD_S] for night in nights]
    assert sorted(improved) == [["a"], ["b"]]
    assert all(night.seconds <= 80 for night in nights)


def test_an_entry_that_vanishes_during_the_night_costs_no_other_its_improvement(site, noisy):
    site.train("b", seed=1)
    site.configure(models=("a", "b"))
    site.night(noisy())
    record = site.serving().folder / "record.json"

    class Pruner(Recorder):
        def stage(self, message, *_):
            self.stages.append(message)
            if len(self.stages) == 2:
                record.unlink()

    night = site.night(noisy(), improve=True, progress=Pruner())
    assert [result.seconds > BUILD_S for result in night.models] == [False, True]


def test_a_large_total_is_a_limit_and_not_a_goal(site, noisy):
    site.configure(top='budget = "8h"', trials='budget = "2m"')
    assert site.night(noisy()).seconds <= 120


def test_one_failing_model_stops_no_other_and_the_reports_agree(site, noisy, tmp_path):
    (site.folder / "cut.onnx").write_bytes(b"\x08")
    site.configure(models=("cut", "missing", "a"))
    night = site.night(noisy(version="<1|\x1b>"))
    assert [(r.status, r.exit_status) for r in night.models] == [("failed", 2)] * 2 + [
        ("promoted", 0)
    ]
    write_reports(night, tmp_path)
    saved = json.loads((tmp_path / "result.json").read_text())
    assert (saved["changed"], saved["exit_status"]) == (True, 2)
    suite = ElementTree.parse(tmp_path / "junit.xml").find("testsuite")
    assert [suite.get(count) for count in ("tests", "failures", "errors")] == ["3", "0", "2"]
    assert "not a whole ONNX model" in suite.find("testcase/error").get("message")
    summary = (tmp_path / "summary.md").read_text()
    assert "2 failed, 1 promoted" in summary
    assert r"\<1\|\\x1b\>" in summary


def test_a_manifest_fans_out_over_kinds_of_gpu(site, noisy):
    night = site.night(noisy(), noisy(device=1), noisy(device=2, version="1.0"))
    assert [(r.target.version, r.status) for r in night.models] == [
        ("0.0", "promoted"),
        ("1.0", "promoted"),
    ]
    assert {build["device"] for build in site.builds} == {0, 1, 2}
    assert len(Names(site.store).entries("a")) == 2


def test_a_kind_of_gpu_that_is_asked_for_must_be_there(site, noisy):
    site.configure('gpu_types = ["noisy", "Nois"]')
    night = site.night(noisy())
    assert sorted((r.status, r.exit_status) for r in night.models) == [
        ("failed", 3),
        ("promoted", 0),
    ]


def test_another_tensorrt_than_the_servers_builds_nothing(site, noisy):
    site.configure('require_tensorrt = "10.1"')
    result = site.one(noisy(version="10.16.1.11"))
    assert (result.status, result.exit_status, site.builds) == ("failed", 3, [])
    assert "==10.1.*" in result.detail
    assert site.one(noisy(version="10.1.0.27")).status == "promoted"
