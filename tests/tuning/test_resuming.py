import shutil

import pytest

from tacticopt import CorruptEntryError, NoAccurateEngineError
from tests.searching import Recorder


def test_the_same_search_again_builds_nothing(noisy, search):
    backend = noisy()
    first = search(backend, budget=100)
    builds = len(backend.builds)
    for limits in ({"budget": 100}, {"budget": 50}, {}, {"trials": builds}):
        again = search(backend, **limits)
        assert (again.status, again.entry) == ("cached", first.entry)
    assert len(backend.builds) == builds


def test_a_larger_budget_goes_on_and_counts_what_was_spent(noisy, search):
    backend = noisy()
    first = search(backend, budget=100)
    second = search(backend, budget=200)
    assert second.status == "tuned"
    assert second.record.trials[: len(first.record.trials)] == first.record.trials
    assert len(backend.builds) == len(second.record.trials) > len(first.record.trials)
    assert 150 < backend.now() <= 200
    assert f"trial {first.record.outcome.trial} graph" in second.record.outcome.race.lanes
    assert second.entry != first.entry
    assert first.engine.exists()


def test_more_trials_go_on(noisy, search):
    backend = noisy()
    search(backend, trials=3)
    assert search(backend, trials=3, budget=9999).status == "cached"
    assert len(search(backend, trials=5).record.trials) == len(backend.builds) == 5


def test_an_interrupted_search_keeps_its_trials(noisy, search):
    backend = noisy()
    interrupted = Recorder(interrupt_after=3)
    with pytest.raises(KeyboardInterrupt):
        search(backend, trials=5, progress=interrupted)
    resumed = Recorder()
    result = search(backend, trials=5, progress=resumed)
    assert list(result.record.trials) == interrupted.trials + resumed.trials
    assert len(backend.builds) == 5
    assert any("Going on from 3" in notice for notice in resumed.notices)


def test_force_starts_afresh_and_the_old_entry_serves_until_it_is_done(noisy, search):
    backend = noisy()
    first = search(backend, trials=4)
    engine = first.engine.read_bytes()
    with pytest.raises(KeyboardInterrupt):
        search(backend, trials=3, force=True, progress=Recorder(interrupt_after=1))
    assert first.engine.read_bytes() == engine
    result = search(backend, trials=3)
    assert (result.status, len(result.record.trials), len(backend.builds)) == ("tuned", 3, 7)


@pytest.mark.parametrize("traits", [{}, {"deterministic": True}])
def test_going_on_rebuilds_engines_that_were_deleted(noisy, search, traits):
    backend = noisy(**traits)
    first = search(backend, trials=3)
    shutil.rmtree(first.entry.parent / "candidates")
    second = search(backend, trials=4)
    assert set(second.record.outcome.baselines) == {"default", "expert"}
    assert second.latency_ms <= first.latency_ms * 1.01


def test_a_damaged_engine_is_never_answered_as_cached(noisy, search):
    backend = noisy()
    first = search(backend, trials=2)
    first.engine.write_bytes(b"x" + first.engine.read_bytes()[1:])
    with pytest.raises(CorruptEntryError, match="--force"):
        search(backend, trials=2)
    assert search(backend, trials=2, force=True).status == "tuned"


def test_lost_engines_that_cannot_be_built_again_end_the_search(search, noisy):
    shutil.rmtree(search(noisy(), trials=2).entry.parent / "candidates")
    with pytest.raises(NoAccurateEngineError, match="Every candidate failed"):
        search(noisy(faults={"all": "refusal"}), trials=3, progress=Recorder(interrupt_after=20))
