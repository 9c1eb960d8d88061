"""Fixtures that run whole searches on the fake back ends."""

import pytest

from tacticopt.core.records.progress import Progress
from tacticopt.request.resolve import Options
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.cache_file import CacheFile
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.workers import jobs
from tests.fakes.inline import inline_pools
from tests.fakes.layered import LayeredBackend
from tests.fakes.noisy import NoisyBackend


class Recorder(Progress):
    def __init__(self, interrupt_after=None):
        self.notices, self.stages, self.trials = [], [], []
        self.interrupt_after = interrupt_after

    def notice(self, message):
        self.notices.append(message)

    def stage(self, message, spent_s=0.0, budget_s=None):
        self.stages.append(message)

    def trial(self, trial):
        self.trials.append(trial)
        if len(self.trials) == self.interrupt_after:
            raise KeyboardInterrupt


@pytest.fixture
def noisy(tmp_path, monkeypatch):
    # The back end swaps this for its own clock.
    monkeypatch.setattr(jobs, "time", jobs.time)
    return lambda **traits: NoisyBackend(str(tmp_path), **traits)


@pytest.fixture
def layered(tmp_path, noisy):
    return lambda **traits: LayeredBackend(str(tmp_path), **traits)


@pytest.fixture
def search(tmp_path, model, monkeypatch):
    def run(backend, budget=None, trials=None, timeout=None, progress=None, force=False, **options):
        backends = backend if isinstance(backend, list) else [backend]
        (pool,) = inline_pools(backends, monkeypatch)
        clock = Budget(Limits(budget, trials, timeout), backends[0].now)
        store, progress = Store(tmp_path / "store"), progress or Recorder()
        path = options.pop("path", None) or model("plain")
        warm_start = options.pop("warm_start", WarmStart())
        shared = options.pop("timing_cache", None)
        task = Task.of(path, Options(**options), pool, store)
        cache = shared and CacheFile(shared, progress)
        more = {"force": force, "timing_cache": cache, "warm_start": warm_start}
        return Search(task, pool, store, clock, progress, **more).run()

    return run
