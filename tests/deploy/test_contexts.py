"""`load(contexts=N)`: who gets which context, and when."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tacticopt import BackendError, InputError
from tacticopt.deploy.engine import Engine

X = {"x": np.ones((1, 16), "f")}
PATIENCE_S = 60


class Sessions:
    """Makes sessions that call `work`, and that fail if two threads are in one."""

    def __init__(self, work=lambda: None, most=99):
        self.work, self.most, self.open = work, most, 0

    def new(self):
        if self.open == self.most:
            raise BackendError("CUDA reports CUDA_ERROR_OUT_OF_MEMORY.")
        self.open += 1
        inside = threading.Lock()

        def run(inputs):
            assert inside.acquire(blocking=False)
            self.work()
            inside.release()
            return {"y": id(inside)}

        def close():
            assert not inside.locked()
            self.open -= 1

        return SimpleNamespace(run=run, close=close, new_context=self.new)


def test_as_many_calls_run_at_once_as_there_are_contexts(tuned):
    sessions = Sessions(threading.Barrier(3, timeout=PATIENCE_S).wait)
    with Engine(tuned, sessions.new(), 3) as engine, ThreadPoolExecutor(9) as threads:
        assert len({outputs["y"] for outputs in threads.map(engine, [X] * 9)}) == 3
    assert sessions.open == 0


def test_a_thread_keeps_its_context_and_a_failed_call_returns_it(tuned):
    sessions = Sessions()
    with Engine(tuned, sessions.new(), 2) as engine:
        assert len({engine(X)["y"] for _ in range(4)}) == 1
        for session in engine._pool.sessions:
            session.run = lambda inputs: 1 / 0
        for _ in range(3):
            with pytest.raises(ZeroDivisionError):
                engine(X)


def test_closing_waits_for_a_running_call(tuned):
    entered, may_end = threading.Event(), threading.Event()
    sessions = Sessions(lambda: (entered.set(), may_end.wait(PATIENCE_S)))
    engine = Engine(tuned, sessions.new(), 2)
    with ThreadPoolExecutor(2) as threads:
        call = threads.submit(engine, X)
        entered.wait(PATIENCE_S)
        closed = threads.submit(engine.close)
        while not (engine._pool._waiting or closed.done()):
            may_end.wait(0.001)
        assert sessions.open == 2
        may_end.set()
        assert call.result()
        closed.result()
    assert sessions.open == 0
    with pytest.raises(InputError, match="closed"):
        engine(X)


def test_contexts_that_do_not_fit_leave_nothing_behind(tuned):
    sessions = Sessions(most=2)
    with pytest.raises(BackendError, match="OUT_OF_MEMORY"):
        Engine(tuned, sessions.new(), 3)
    assert sessions.open == 0


@pytest.mark.parametrize("contexts", [0, -1, 1.5, "2", True, None])
def test_contexts_are_a_whole_number(tuned, contexts):
    with pytest.raises(InputError, match="contexts"):
        tacticopt.load(tuned.entry, contexts=contexts)


def test_every_caller_gets_its_own_result_under_stress(tuned):
    reference = onnxruntime.InferenceSession(str(tuned.model))
    random = np.random.default_rng(0)
    calls = [{"x": random.normal(size=(1 + n % 8, 16)).astype("f")} for n in range(600)]
    with tacticopt.load(tuned.entry, contexts=4) as engine, ThreadPoolExecutor(12) as threads:
        for inputs, outputs in zip(calls, threads.map(engine, calls), strict=True):
            assert np.allclose(outputs["y"], reference.run(None, inputs)[0], atol=1e-5)
