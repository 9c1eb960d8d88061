"""An engine in a forked child: the right answer on the processor, and an error on a GPU."""

import os
import pickle
import sys

import pytest

import tacticopt
from tacticopt.gpu import choice, presence
from tests.conftest import run_python
from tests.deploy.forking import PRELUDE

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="forks")
ON_THE_PROCESSOR = """
engine = tacticopt.load(sys.argv[1], contexts=2)
expected = engine(X)["y"]

def call(*_):
    assert np.array_equal(engine(X)["y"], expected)

def call_and_leave():
    with engine:
        call()
        in_a_child(call)
    assert "closed" in refusal(engine)

def close():
    engine.close()
    assert "closed" in refusal(engine)

def load_afresh():
    assert np.array_equal(tacticopt.load(sys.argv[1])(X)["y"], expected)

in_a_child(call)
finish = occupy(engine)
for work in call_and_leave, close, load_afresh, gc.collect:
    in_a_child(work)
with multiprocessing.get_context("fork").Pool(2) as pool:
    pool.map(call, range(8))
finish()
call()
"""
# Whatever would touch the device says so, with the process that it happened in.
ON_A_DEVICE = """
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace
from tacticopt.deploy.libraries import DeviceArray
from tacticopt.store.entry import Entry

class Native:
    address = 256
    def run(self, inputs):
        return inputs
    def new_context(self):
        return Native()
    def close(self, what=b"closed", parent=os.getpid(), getpid=os.getpid, write=os.write):
        write(1, what + (b" by the parent\\n" if getpid() == parent else b" by a child\\n"))
    def __del__(self):
        self.close(b"destroyed")

engine = tacticopt.Engine(Entry.read(Path(sys.argv[1])), Native(), 2)
driver = SimpleNamespace(allocate=lambda size: Native(), activate=nullcontext)
array = DeviceArray(driver, (2,), "float32", 0)

def call(*_):
    return engine(X)

def be_refused():
    assert "spawn" in refusal(engine)

def leave():
    with engine:
        pass

def drop():
    global engine, array
    engine = array = None
    gc.collect()

in_a_child(drop)
array = None
finish = occupy(engine)
for work in be_refused, leave:
    in_a_child(work)
with multiprocessing.get_context("fork").Pool(1) as pool:
    assert "spawn" in refusal(lambda x: pool.apply(call))
finish()
assert call()
engine.close()
"""

DURING_AN_IMPORT = """
inside, go_on = threading.Event(), threading.Event()

def be_refused():
    try:
        tacticopt.load(sys.argv[1])
    except tacticopt.InputError as error:
        assert "spawn" in error.cure
    else:
        sys.exit(1)

def answer():
    assert tacticopt.load(sys.argv[1])(X)

class Blocking:
    def find_spec(self, name, *_):
        if name == "tacticopt.deploy.engine":
            sys.meta_path.remove(self)
            spec = importlib.util.find_spec(name)
            run = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (inside.set(), go_on.wait(), run(module))
            return spec

sys.meta_path.insert(0, Blocking())
(thread := threading.Thread(target=answer)).start()
inside.wait()
in_a_child(be_refused)
go_on.set()
thread.join()
in_a_child(answer)
"""


def test_a_child_that_is_forked_during_the_first_load_is_refused(tuned):
    run_python("-c", PRELUDE + DURING_AN_IMPORT, tuned.entry)


def test_a_child_gets_right_answers_from_an_engine_for_the_processor(tuned):
    run_python("-c", PRELUDE + ON_THE_PROCESSOR, tuned.entry)


def test_a_child_is_refused_and_leaves_the_device_to_its_parent(tuned):
    said = run_python("-c", PRELUDE + ON_A_DEVICE, tuned.entry).stdout
    assert said.count("closed by the parent") == 3
    assert "child" not in said


def test_a_child_does_not_start_cuda_after_its_parent(monkeypatch):
    monkeypatch.setattr(choice, "_starters", set())
    monkeypatch.setattr(choice, "_open", lambda name, ordinal: name)
    assert [choice.open_driver("bindings", 0) for _ in range(2)] == ["bindings"] * 2
    monkeypatch.setattr(os, "getpid", os.getppid)
    with pytest.raises(tacticopt.MachineError, match="spawn"):
        choice.open_driver("bindings", 0)


def test_a_fork_is_suspected_where_another_library_started_cuda(monkeypatch):
    monkeypatch.setattr(presence, "has_nvidia_gpu", lambda: True)
    monkeypatch.setattr(presence, "driver_cuda_version", lambda: (13, 0))
    assert "spawn" in presence.driver_failure("CUDA reports CUDA_ERROR_NOT_INITIALIZED.").cure
    assert "spawn" not in presence.driver_failure("CUDA reports CUDA_ERROR_NO_DEVICE.").cure


def test_an_engine_is_not_sent_to_another_process(tuned):
    with tacticopt.load(tuned.entry) as engine, pytest.raises(tacticopt.InputError, match="load"):
        pickle.dumps(engine)
