"""Repeated calls find an engine that is wrong in any one way of launching it."""

import itertools
import time

import numpy as np
import pytest

from tacticopt.backends.device_caller import DeviceCaller
from tacticopt.backends.repeating import Repeater, _one_round, varied_sets
from tacticopt.backends.tensorrt.run.session import TensorRTSession
from tests.fakes.driver import HostStream
from tests.fakes.tensorrt import IExecutionContext


@pytest.fixture
def repeated(runtime, built):
    def run(batches=(4, 4, 1, 8), seconds=1.0, clock=lambda: 0.0, **settings):
        _, plan = built("open_batch", ["batch=1:4:8"], **settings)
        random = np.random.default_rng(0)
        sets = [{"x": random.random((rows, 16), "f")} for rows in batches]
        repeater = Repeater(runtime, plan, dict(enumerate(sets)))
        repeater.run(seconds, clock)
        return repeater

    return run


@pytest.mark.parametrize("cuda_graph", [True, False])
def test_a_sound_engine_gives_one_answer_on_hundreds_of_calls(repeated, runtime, cuda_graph):
    repeater = repeated(cuda_graph=cuda_graph)
    assert repeater.disagreements.widest is None
    assert repeater.calls >= 320
    assert (runtime.driver.graph_launches > 100) == cuda_graph


def spoil(monkeypatch, is_wrong):
    """Makes the launches for which `is_wrong(session)` holds give other answers."""
    run = TensorRTSession.run

    def spoiled(session, inputs):
        outputs = run(session, inputs)
        return {name: y + 1 for name, y in outputs.items()} if is_wrong(session) else outputs

    monkeypatch.setattr(TensorRTSession, "run", spoiled)


def test_one_wrong_call_among_all_is_found(repeated, monkeypatch):
    calls = itertools.count()
    spoil(monkeypatch, lambda session: next(calls) == 68)
    found = repeated(batches=(4, 4)).disagreements
    assert found.widest.launches == ("on a plain launch", "on a plain launch")
    np.testing.assert_allclose(found.answers[1]["y"], found.answers[0]["y"] + 1)


def test_a_fault_of_the_graph_alone_is_found(repeated, monkeypatch):
    spoil(monkeypatch, lambda session: session._graph is not None)
    assert repeated().disagreements.widest.launches[1].startswith("under a CUDA graph")


def test_a_fault_of_a_second_context_alone_is_found(repeated, monkeypatch):
    spoil(monkeypatch, lambda session: len(session._loaded._holders) > 1)
    assert repeated().disagreements.widest.launches[1].endswith("beside another context")


def test_a_fault_of_device_arrays_alone_is_found(repeated, runtime, monkeypatch):
    relay = runtime.driver.relay

    def without_copies():
        made = relay()
        made.copy = lambda destination, source, size: None
        return made

    monkeypatch.setattr(runtime.driver, "relay", without_copies)
    assert repeated().disagreements.widest.launches[1].endswith("with device arrays")


def test_a_lone_set_alternates_with_other_inputs(repeated, monkeypatch):
    """An engine that answers with the inputs of the call before is right on repeated ones."""
    run = TensorRTSession.run

    def late(session, inputs):
        before, session.before = getattr(session, "before", inputs), inputs
        return run(session, before)

    monkeypatch.setattr(TensorRTSession, "run", late)
    assert repeated(batches=(8,)).disagreements.widest


def test_a_slow_engine_gets_fewer_calls_in_each_way(repeated, runtime):
    repeater = repeated(clock=itertools.count().__next__)
    # Four in each of five ways, and three in the second context.
    assert repeater.calls == 23
    assert runtime.driver.graph_launches


def test_the_sets_to_repeat_include_both_ends():
    assert varied_sets([5, 5, 5, 9, 1, 5]) == [0, 1, 3, 4]
    assert varied_sets([5]) == [0]


def test_offsets_keep_their_order_in_a_decoy():
    given = {"x": np.arange(200.0), "offsets": np.arange(0, 201, 2)}
    decoy = next(call for call in _one_round({0: given}) if call.index is None).inputs
    assert np.array_equal(decoy["offsets"], given["offsets"])
    assert not np.array_equal(decoy["x"], given["x"])


def test_the_callers_stream_outlives_the_session(repeated, monkeypatch):
    closed = []
    for kind in (TensorRTSession, DeviceCaller):

        def close(self, close=kind.close):
            closed.append(type(self))
            close(self)

        monkeypatch.setattr(kind, "close", close)
    repeated(cuda_graph=False)
    assert closed == [TensorRTSession, TensorRTSession, DeviceCaller]


@pytest.mark.parametrize("step", ["capture", "enqueue"])
def test_two_contexts_of_rtx_take_turns(repeated, monkeypatch, step):
    owner, name = (
        (HostStream, "capture") if step == "capture" else (IExecutionContext, "execute_async_v3")
    )
    original, inside, counts = getattr(owner, name), [], []

    def slowly(self, *arguments):
        inside.append(self)
        time.sleep(0.001)
        counts.append(len(inside))
        inside.remove(self)
        return original(self, *arguments)

    monkeypatch.setattr(owner, name, slowly)
    repeated()
    assert set(counts) == {1}
