"""`tacticopt report`, on real entries."""

import json
import os
import re
import shlex
import shutil
from pathlib import Path

import pytest

from tacticopt.cli.main import main
from tacticopt.core.text import format_ms
from tacticopt.nightly.results import write_reports
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tests.conftest import python_environment, run_python
from tests.fakes.layered import LayeredBackend
from tests.nightly.conftest import site  # noqa: F401
from tests.report.pages import Page

# The fixtures imported above are used by their names.
# ruff: noqa: F811


@pytest.fixture
def report(tmp_path, monkeypatch, capsys):
    """In this process, which spares importing Matplotlib each time."""
    monkeypatch.chdir(tmp_path)

    def run(*words, status=0, store="store"):
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main(["report", *map(str, words), "--store", store, "--json"])
        said = json.loads(capsys.readouterr().out)
        assert ended.value.code == status, said
        return said

    return run


def page(said):
    return Page(Path(said["report"]).read_text(encoding="utf-8"))


def test_an_entry_by_its_name_model_folder_or_record(report, tuned, tmp_path):
    tuned.engine.unlink()
    for reference in ("demo", tuned.model, tuned.entry, tuned.entry / "record.json"):
        said = report(reference)
        path = str(tmp_path / "demo-report.html")
        assert said == {"report": path, "of": "entry", "entries": [str(tuned.entry)]}
    sections = page(said).sections
    assert f"{format_ms(tuned.record.outcome.latency_ms.value)} ms" in sections["result"]
    assert "The default baseline won" in sections["result"]
    assert "--dim batch=1:4:8" in sections["result"]
    assert "calls in mixed order, spread over the range" in sections["result"]
    assert report("demo", "-o", "short.html")["report"] == str(tmp_path / "short.html")
    assert "expert" not in sections["result"]
    assert "Accuracy: l2 error" in sections["result"]
    assert not {"gain", "knobs", "history"} & sections.keys()
    assert 'tacticopt.load("demo", store="store")' in sections["use"]
    assert f"cd store/{tuned.entry.parent.name} optuna-dashboard sqlite:///" in sections["use"]


def test_a_name_stands_for_itself_alone(report, tuned):
    Names(tuned.store).set("production", Entry.read(tuned.entry))
    sections = page(report("production")).sections
    assert 'tacticopt.load("production"' in sections["use"]
    assert "demo" not in sections["use"]


def test_its_search_command_finds_the_same_entry(report, tuned, tacticopt):
    line = re.search(r"tacticopt (search .*) A store", page(report("demo")).sections["use"])[1]
    again = tacticopt(*shlex.split(line), "--store", "store", "--json").json
    assert (again["status"], again["entry"]) == ("cached", str(tuned.entry))


def test_a_search_that_spliced_tactics(report, search, noisy, tmp_path):
    result = search(LayeredBackend(str(tmp_path), steers_tactics=True), trials=7)
    sections = page(report(result.entry)).sections
    pinned = len(result.record.winner.recipe.tactics)
    assert f"{pinned} tactics pinned" in sections["gain"]
    assert re.search(r"tactics 1\.\d+x \(1\.\d+ to 1\.\d+\) faster", sections["gain"])
    assert re.search(r"expert: kernel \d winner: kernel \d", sections["layers"])


def test_it_replaces_only_reports_unless_forced(report, tuned, tmp_path):
    (notes := tmp_path / "notes.html").write_text("mine")
    assert "--force" in report("demo", "--output", notes, status=2)["cure"]
    assert notes.read_text() == "mine"
    (link := tmp_path / "latest.html").symlink_to(notes)
    report("demo", "--output", link, "--force")
    assert link.is_symlink()
    assert page(report("demo", "--output", notes)).tags["svg"]


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        ([], 2, "has no result of a rebuild"),
        (["dmeo"], 1, "Did you mean 'demo'"),
        (["demo", "--output", "nowhere/r.html"], 2, "a folder that exists"),
        (["demo", "--output", "store"], 2, "cannot be written"),
        (["demo", "--output", "pipe", "--force"], 2, "not a plain file"),
    ],
)
def test_a_mistake_gets_its_cure(report, tuned, tmp_path, words, status, said):
    os.mkfifo(tmp_path / "pipe")
    assert said in str(report(*words, status=status))
    assert not list(tmp_path.glob("*.html"))


NIGHT = {
    "manifest": "m",
    "store": "s",
    "started": "2026-01-01",
    "seconds": 1,
    "dry_run": False,
    "changed": False,
    "exit_status": 0,
    "models": [],
}


@pytest.mark.parametrize(
    "content",
    [
        "",
        "[]",
        '{"models": 3}',
        "\xff",
        *(json.dumps(NIGHT | {k: None}) for k in ("seconds", "models")),
    ],
)
def test_another_json_file_is_refused(report, tmp_path, content):
    (tmp_path / "result.json").write_bytes(content.encode("latin-1"))
    assert "not the result of a rebuild" in report("result.json", status=2)["error"]


def test_a_night_has_an_overview_and_each_models_sections(report, site, noisy, tmp_path):
    backend = noisy()
    site.night(backend)
    site.train("a", seed=1)
    site.configure(models=("a", "lost"))
    night = site.night(backend)
    write_reports(night, site.store.root / "reports")
    said = report()
    assert (said["of"], said["entries"]) == ("night", [str(site.serving().folder)])
    sections = page(said).sections
    assert "Nightly run: 1 promoted, 1 failed" in sections[""]
    assert f"(was {format_ms(night.models[0].previous_ms)})" in sections[""]
    assert "a replay of an earlier winner" in sections["m0-result"]
    assert "this entry a changed model" in sections["m0-history"]
    assert "There is no model at" in sections["m1"]

    moved = Path(shutil.move(site.store.root, tmp_path / "restored"))
    shutil.copy(moved / "reports/result.json", "last.json")
    (folder,) = report("restored/reports")["entries"]
    assert Path(folder).is_relative_to(moved)
    assert "give it as --store" in page(report("last.json")).sections["m0"]
    next(moved.glob("names/a/*.json")).write_text("{")
    assert report("last.json", store="restored")["entries"] == [folder]
    Path(folder, "record.json").write_text("{")
    assert "is damaged" in page(report("last.json", store="restored")).sections["m0"]


def test_only_the_report_needs_its_libraries(tmp_path, model):
    for library in ("jinja2", "matplotlib"):
        (tmp_path / f"{library}.py").write_text("raise ImportError('absent')")
    path = os.pathsep.join([str(tmp_path), python_environment()["PYTHONPATH"]])

    def run(*words, **options):
        return run_python(*words, cwd=tmp_path, PYTHONPATH=path, **options)

    words = ("search", model("plain"), "--backend", "cpu", "--trials", 1, "--name", "n")
    run("-m", "tacticopt", *words)
    run("-c", "import tacticopt, tacticopt.nightly.rebuild; tacticopt.load('n', backend='cpu')")
    assert "pip install jinja2 matplotlib" in run("-m", "tacticopt", "report", "n", status=3).stderr
