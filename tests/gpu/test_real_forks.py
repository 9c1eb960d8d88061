"""Forking a process that has an engine on a real GPU."""

import sys

import pytest

import tacticopt
from tests.conftest import run_python
from tests.deploy.forking import PRELUDE

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(sys.platform == "win32", reason="forks")]

ON_A_GPU = """
def load_and_call():
    return tacticopt.load(sys.argv[1])(X)["y"]

def be_refused():
    assert "spawn" in refusal(engine)

def be_refused_a_load():
    try:
        load_and_call()
    except tacticopt.MachineError as error:
        assert "spawn" in error.cure, error
    else:
        raise AssertionError("it loaded")

def drop():
    global engine
    engine = None
    gc.collect()

# Before CUDA has started a child may load, and not after another library has started it.
in_a_child(load_and_call)
from cuda.bindings import driver
driver.cuInit(0)
in_a_child(be_refused_a_load)

engine = tacticopt.load(sys.argv[1], contexts=2)
expected, is_over, are_right = engine(X)["y"], threading.Event(), []
in_a_child(drop)

def serve():
    while not is_over.is_set():
        are_right.append(np.allclose(engine(X)["y"], expected, atol=1e-3))

threads = [threading.Thread(target=serve, daemon=True) for _ in range(3)]
for thread in threads:
    thread.start()
for work in [be_refused, be_refused_a_load, engine.close, gc.collect] * 3:
    in_a_child(work)
is_over.set()
for thread in threads:
    thread.join()
assert are_right and all(are_right) and np.allclose(load_and_call(), expected, atol=1e-3)
"""


def test_a_child_is_refused_and_its_parent_goes_on(model, tmp_path, sources):
    options = {"dims": {"batch": 2}, "trials": 1, "tactic_sources": sources}
    found = tacticopt.search(model("open_batch"), store=tmp_path, **options)
    run_python("-c", PRELUDE + ON_A_GPU, found.entry)
