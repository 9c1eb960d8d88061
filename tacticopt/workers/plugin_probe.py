"""Whether an engine needs its Python plugins. Those compiled ahead of time lie in it."""

from dataclasses import replace

from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.errors import BackendError
from tacticopt.core.records.request import is_python_plugin
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs


def has_python_plugins_inside(workers: WorkerGroup, plan: EngineFiles, timeout_s: float) -> bool:
    libraries = tuple(path for path in plan.plugins if not is_python_plugin(path))
    if libraries == plan.plugins:
        return False
    # A process that has imported them would find them anyway.
    workers.stop()
    outputs = workers.source.scratch / "without-python-plugins.npz"
    job = RunJob(replace(plan, plugins=libraries), outputs, is_stored=True, sets=(0,))
    try:
        workers.call(Jobs.run, job, timeout_s)
    except BackendError:
        return False
    return True
