import pytest

from tacticopt.store.store import Store
from tacticopt.tuning import jobs
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search
from tacticopt.tuning.options import Options
from tacticopt.tuning.progress import Progress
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
def search(tmp_path, model):
    path = model("plain")

    def run(backend, budget=None, trials=None, timeout=None, progress=None, force=False, **options):
        clock = Budget(Limits(budget, trials, timeout), backend.now)
        store = Store(tmp_path / "store")
        return Search(
            path, backend, store, Options(**options), clock, progress or Recorder(), force=force
        ).run()

    return run
