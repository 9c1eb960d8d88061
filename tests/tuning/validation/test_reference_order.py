"""The reference is computed beside the first builds, and leaves the device to other searches."""

import os

import pytest

from tacticopt import InputError
from tacticopt.tuning import evaluator
from tacticopt.tuning.validation import reference
from tests.searching import Recorder
from tests.tuning.waiting import is_locked, wait_until


@pytest.fixture
def before_reference(monkeypatch):
    write = reference.write_reference

    def do(action):
        monkeypatch.setattr(reference, "write_reference", lambda *a: (action(), write(*a))[1])

    return do


def test_a_build_ends_and_frees_the_device_during_the_reference(noisy, search, before_reference):
    backend, progress, seen = noisy(deterministic=True), Recorder(), []

    def outlast_the_build():
        wait_until(lambda: backend.builds and not is_locked())
        seen.append((len(backend.builds), len(progress.trials)))

    before_reference(outlast_the_build)
    record = search(backend, trials=1, progress=progress).record
    assert seen == [(1, 0)]
    assert record.trials[0].status == "passed"
    assert len(backend.builds) == len(record.trials)


def test_a_large_model_has_its_reference_first(noisy, search, before_reference, monkeypatch):
    monkeypatch.setattr(evaluator, "_LARGEST_BESIDE_BUILDS", 0)
    progress, seen = Recorder(), []
    before_reference(lambda: seen.append((progress.stages[-1].split()[0], is_locked())))
    search(noisy(), trials=1, progress=progress)
    assert seen == [("Checking", False)]


@pytest.mark.parametrize("error", [InputError("It does not run.", ""), KeyboardInterrupt()])
def test_a_reference_that_ends_early_leaves_no_build_and_no_study(
    noisy, search, before_reference, tmp_path, error
):
    backend = noisy(faults={"1": "hang"})

    def fail():
        wait_until(lambda: backend.builds)
        assert is_locked()
        raise error

    before_reference(fail)
    with pytest.raises(type(error)):
        search(backend, trials=1)
    assert not is_locked()
    if os.name == "posix":
        with pytest.raises(ProcessLookupError):
            os.kill(backend.builds[0]["pid"], 0)
    assert not list(tmp_path.rglob("study*"))
    assert bool(list(tmp_path.rglob("candidates"))) == isinstance(error, KeyboardInterrupt)
