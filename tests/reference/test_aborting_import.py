"""An ONNX Runtime that aborts as it is imported, as on a Jetson with cores offline."""

import pytest

from tests.conftest import ROOT, run_python

ON_ARM = """
import platform, sys
from pathlib import Path
from tacticopt.cli.main import main
from tacticopt.core import ort_import

platform.machine = lambda: "aarch64"
ort_import._OFFLINE_CORES = Path("offline")
main(sys.argv[1:])
"""


@pytest.fixture
def on_a_jetson(tmp_path):
    (tmp_path / "offline").write_text("8-11\n")
    (site := tmp_path / "site").mkdir()
    (site / "onnxruntime.py").write_text(
        "import os, sys\nprint('Assertion failed', file=sys.stderr)\nos.abort()"
    )
    options = {"cwd": tmp_path, "status": 3, "PYTHONPATH": f"{site}:{ROOT}"}
    return lambda *words: run_python("-c", ON_ARM, *words, **options)


def test_a_search_gives_the_cure_and_does_not_die(on_a_jetson, model):
    said = " ".join(on_a_jetson("search", model("plain"), "--backend", "cpu").stderr.split())
    assert "died of SIGABRT. It last said: Assertion failed." in said
    assert "onnxruntime==1.20.*" in said


def test_doctor_finds_it(on_a_jetson):
    found = on_a_jetson("doctor", "--backend", "cpu", "--json").json
    assert ["nvpmodel" in each["advice"] for each in found["findings"]] == [True]


def test_no_module_of_a_search_imports_it_unasked():
    modules = "tacticopt.tuning.api, tacticopt.tuning.loop, tacticopt.workers.jobs"
    script = f"import sys, {modules}; print('onnxruntime' in sys.modules)"
    assert run_python("-c", script).stdout.strip() == "False"
