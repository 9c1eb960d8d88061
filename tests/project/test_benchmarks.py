"""Every benchmark imports and gives its help, and one command lists and runs them."""

import io
import sys
from importlib import import_module

import pytest

from benchmarks.__main__ import PROGRAMS, main
from benchmarks.programs import forms
from tacticopt.rewrites.forms.registry import FORMS
from tests.conftest import ROOT

NEEDS = {
    "drop_in": "transformers",
    "export_models": "torch",
    "calls": "cuda.bindings",
    "load": "cuda.bindings",
}


@pytest.fixture
def run(monkeypatch):
    def run(*words):
        screen = io.TextIOWrapper(io.BytesIO(), write_through=True)
        monkeypatch.setattr(sys, "argv", ["benchmarks", *words])
        monkeypatch.setattr(sys, "stdout", screen)
        with pytest.raises(SystemExit) as ended:
            sys.exit(main())
        return ended.value.code, screen.buffer.getvalue().decode()

    return run


@pytest.mark.parametrize("name", PROGRAMS)
def test_each_imports_and_gives_its_help(run, name):
    if name in NEEDS:
        pytest.importorskip(NEEDS[name])
    status, screen = run(name, "--help")
    assert status == 0
    assert screen.startswith("usage: python -m benchmarks")


def test_the_rival_that_the_zoo_imports_late_imports():
    pytest.importorskip("torch")
    assert import_module("benchmarks.common.torch_rival").TorchRival


def test_with_no_name_all_are_listed(run):
    status, screen = run()
    listed = {line.split()[0] for line in screen.splitlines() if line}
    assert status == 0
    assert {path.stem for path in ROOT.glob("benchmarks/pr*/*.py")} - listed == {"__init__"}


def test_an_unknown_name_gets_the_known_ones(run):
    assert "prepare_zoo" in run("zo")[0]


def test_every_form_has_a_layer_to_be_timed_on(tmp_path):
    offered = {form for name in forms.LAYERS for form in forms.cutout_of(name, tmp_path).forms}
    assert {form.partition(":")[0] for form in offered} == set(FORMS)
