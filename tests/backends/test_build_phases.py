"""The phases of a real build reach the driver's process, and leave the plan as it is."""

import math
from dataclasses import dataclass

from tacticopt.backends.tensorrt.build import configure
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.core.records.progress import Progress, watching_builds
from tacticopt.workers.job_specs import BuildJob
from tacticopt.workers.jobs import JobInputs, Jobs, Setup
from tacticopt.workers.processes import WorkerProcess, build_reporter
from tacticopt.workers.turns import IN_TURN, WAITING
from tests.backends.sources import source_of


@dataclass(frozen=True)
class BuildingOnly:
    def runtime(self):
        return None

    def builder(self, runtime):
        return TensorRTBuilder(import_library("tensorrt-rtx", "tensorrt_rtx"), None)


class Watcher(Progress):
    def __init__(self):
        self.phases, self.seconds = [], []

    def building(self, phase, seconds):
        self.phases.append(phase)
        self.seconds.append(seconds)


class RecordingWorker(WorkerProcess):
    """Keeps every phase, of which a watcher sees only those that last."""

    phases = ()
    phase = property(lambda self: self.phases[-1], lambda self, new: self.keep(new))

    def keep(self, phase):
        self.phases = (*self.phases, phase)


def test_a_workers_build_names_its_phases(rtx, model, tmp_path, monkeypatch):
    source = source_of(model("plain"), TensorRTBuilder(rtx, None), tmp_path)
    setup = Setup.of(BuildingOnly(), JobInputs(source, tmp_path / "a", tmp_path / "b"))
    (folder := tmp_path / "engine").mkdir()
    job, watcher = BuildJob({"precision": "fp32"}, folder), Watcher()
    worker = RecordingWorker(setup, tmp_path / "log")
    monkeypatch.setattr("tacticopt.workers.processes._POLL_S", 0.001)
    try:
        with watching_builds(watcher):
            watched = worker.submit(Jobs.build, job)(math.inf)
    finally:
        worker.stop()
    assert any(phase.startswith("Building engine 0/") for phase in worker.phases)
    assert worker.phase == ""
    assert 0 < watcher.seconds[0] < watcher.seconds[-1]
    monkeypatch.setattr(configure, "_progress_monitor", lambda trt: None)
    assert Jobs(setup).build(job).files == watched.files


def test_a_build_that_takes_the_lock_itself_shows_only_its_wait(tmp_path):
    phases, watcher = iter([WAITING, IN_TURN, "Timing 3/9"]), Watcher()
    report = build_reporter(BuildJob({}, tmp_path), lambda: next(phases))
    with watching_builds(watcher):
        for _ in range(3):
            report()
    assert watcher.phases == [WAITING, "", "Timing 3/9"]
