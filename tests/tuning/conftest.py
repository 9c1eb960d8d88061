import pytest

from tacticopt.store.store import Store
from tacticopt.tuning import jobs
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.cache_file import CacheFile
from tacticopt.tuning.head_start import HeadStart
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.tuning.options import Options
from tacticopt.tuning.progress import Progress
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
        head_start = options.pop("head_start", HeadStart())
        shared = options.pop("timing_cache", None)
        task = Task.of(path, Options(**options), pool, store)
        cache = shared and CacheFile(shared, progress)
        more = {"force": force, "timing_cache": cache, "head_start": head_start}
        return Search(task, pool, store, clock, progress, **more).run()

    return run
