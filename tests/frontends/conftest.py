import inspect
from importlib.util import find_spec

import pytest

import tacticopt
from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.frontends.objects import model_file
from tacticopt.model.reading import read_model
from tacticopt.request.resolve import Options, resolve
from tacticopt.store.store import Store
from tests.conftest import skip_outside_ci
from tests.searching import Recorder

DEFAULTS = {name: p.default for name, p in inspect.signature(tacticopt.search).parameters.items()}


@pytest.fixture
def torch():
    if not find_spec("torch"):
        skip_outside_ci("needs PyTorch")
    import torch

    torch.manual_seed(0)
    return torch


@pytest.fixture
def module_of(torch):
    """Makes a module with a linear layer and dropout, whose forward is the given function."""

    def make(forward, **attributes):
        module = type("Net", (torch.nn.Module,), {"forward": forward})()
        module.linear, module.drop = torch.nn.Linear(4, 3), torch.nn.Dropout()
        vars(module).update(attributes)
        return module

    return make


@pytest.fixture
def export(torch, tmp_path, reference_in_process):
    """Exports a module and compares it with its export, as a search begins by doing."""
    from tacticopt.tuning.validation.export_check import check_export

    def run(module, **keywords):
        keywords, run.progress = DEFAULTS | keywords, Recorder()
        found = model_file(module, keywords, Store(tmp_path / "store"), run.progress)
        model, options = read_model(found.path), Options.from_keywords(keywords | found.changes)
        resolved = resolve(options, model, CpuBuilder(1))
        check_export(found.export, found.path, model, resolved, run.progress)
        return found.path

    return run
