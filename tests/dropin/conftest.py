import os
import shutil
from importlib.util import find_spec

import pytest

import tacticopt
from tests.fakes.inline import search_in_process
from tests.searching import Recorder

# Where CI lacks it, the imports fail instead.
collect_ignore_glob = [] if find_spec("torch") or os.environ.get("CI") else ["test_*.py"]
# No test depends on which of PyTorch and an engine is faster.
QUICK = {"backend": "cpu", "trials": 1, "min_speedup": 0}


@pytest.fixture(autouse=True)
def _inference(quick_searches):
    import torch

    with torch.no_grad():
        yield


@pytest.fixture
def optimize(tmp_path):
    def run(module, inputs=None, **options):
        run.progress = Recorder()
        options = {**QUICK, "store": tmp_path / "store", "progress": run.progress, **options}
        return tacticopt.optimize(module, inputs, **options)

    return run


@pytest.fixture(scope="session")
def net_store(tmp_path_factory):
    """Has `Net` as the bundle `net`."""
    from tests.dropin.models import Net, rows

    folder = tmp_path_factory.mktemp("net")
    with pytest.MonkeyPatch.context() as patch:
        search_in_process(patch)
        patch.setenv("TACTICOPT_LOCK_DIR", str(folder / "locks"))
        tacticopt.optimize(Net(), [rows(2), rows(4)], store=folder / "store", name="net", **QUICK)
    return folder / "store"


@pytest.fixture
def store(net_store, tmp_path):
    return shutil.copytree(net_store, tmp_path / "store")


@pytest.fixture
def net(net_store):
    from tests.dropin.models import Net

    return tacticopt.optimize(Net(), name="net", store=net_store, backend="cpu")


def calls(module):
    """How many the engines have had, and how many ran in PyTorch."""
    found = tacticopt.status(module)
    return sum(found.engine_calls.values()), sum(found.fallbacks.values())


def left(module):
    return {each.role: each for each in tacticopt.status(module).bundle.left}


def roles(module):
    return {each.role for each in tacticopt.status(module).bundle.parts}
