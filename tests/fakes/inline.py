"""Work without child processes, whose starts would be most of a test of the driver's logic.

Tests of faults, of parallel builds and of the real commands keep the real processes.
"""

import json
from typing import get_type_hints

from tacticopt.backends import repeating
from tacticopt.backends.cpu import runtime as cpu
from tacticopt.core.errors import TacticoptError
from tacticopt.core.serial import from_json, to_json
from tacticopt.measure import race, sampling
from tacticopt.reference import activations, outputs, process
from tacticopt.tuning import finals
from tacticopt.workers import jobs, replays
from tacticopt.workers.executors import LocalExecutor, pools_of
from tacticopt.workers.jobs import Jobs, Setup
from tacticopt.workers.worker import _do


def run_model(model, inputs, outputs, *plugins, on_set):
    """What the reference's process would answer."""
    return process._answer(lambda: process.open_session(model, plugins), inputs, outputs, on_set)


def search_in_process(patch):
    """Processes and long races are most of what a small model's search costs."""
    patch.setattr(outputs, "_run_process", run_model)
    patch.setattr(LocalExecutor, "worker", _Executor.worker)
    patch.setattr(repeating, "CALLS", 4)
    shorten_races(patch)
    # Threads that spin would take the cores of the tests that run beside this one.
    options = cpu._session_options
    patch.setattr(cpu, "_session_options", lambda settings: options(settings | {"spinning": False}))


def shorten_races(patch):
    """The fewest loads and launches. A race of traffic replays every call for each sample."""
    race_on = finals.race_on
    patch.setattr(finals, "race_on", lambda *given, **_: race_on(*given[:5], seconds=0))
    patch.setattr(race, "_ROUNDS", 3)
    patch.setattr(race, "_LONGEST_TURN", 1)
    patch.setattr(race, "_SETTLING_LAUNCHES", 0)
    patch.setattr(sampling, "_WARM_BATCHES", 0)
    patch.setattr(jobs, "_PROFILING_MS", 0)
    patch.setattr(replays, "_TIMING_S", 0)


def inline_pools(backends, monkeypatch):
    needs_processes = any(backend.faults or backend.deterministic for backend in backends)
    monkeypatch.setattr(outputs, "_run_process", run_model)
    # The fakes' tensors have fewer elements than even this.
    monkeypatch.setattr(activations, "_SAMPLED", 1 << 14)
    # Enough calls for the fakes' races, whose launches are slow.
    monkeypatch.setattr(repeating, "CALLS", 32)
    return pools_of(map(LocalExecutor if needs_processes else _Executor, backends))


class _Executor(LocalExecutor):
    def worker(self, job_inputs, log):
        return _Worker(Setup.of(self._backend, job_inputs))


class _Worker:
    def __init__(self, setup):
        self._setup, self._jobs = setup, None

    def submit(self, job, argument):
        def result(deadline):
            self._jobs = self._jobs or Jobs(self._setup)
            try:
                # Through JSON both ways, as to a real worker.
                answer = _do(self._jobs, job.__name__, json.loads(json.dumps(to_json(argument))))
            except TacticoptError:
                self.stop()
                raise
            return from_json(get_type_hints(job)["return"], json.loads(json.dumps(answer)))

        return result

    def stop(self):
        self._jobs = None
