"""Time what judging a folder of pictures costs one candidate, beside the engine's own time.

Usage: python -m benchmarks judging FOLDER NAME

FOLDER is from `prepare_zoo`, and `zoo` must have searched NAME there. Its winner is
judged on every picture as a search judges a candidate: in a worker, from the files on disk, with
the metric in this process. The engine's own time is its upload, launch and download on the GPU.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from statistics import median

from benchmarks.common.searched_sets import input_sets, reference_outputs
from benchmarks.zoo import MODELS
from tacticopt.accuracy.gate import Gate
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.matching import stored_plan
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.progress import Progress
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.store.entry import Entry
from tacticopt.store.lookup import find_entries
from tacticopt.store.store import Store
from tacticopt.tuning.validation.validator import EngineCheck
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RunJob, TimingJob
from tacticopt.workers.jobs import JobInputs, JobResult, Jobs
from tacticopt.workers.machines import Machines

_REPEATS = 5
_TIMEOUT_S = 3600


def judge_once(entry: Entry, sets: ValidationSets, workers: WorkerGroup) -> tuple[float, str]:
    def submit(job: RunJob) -> Callable[[float], JobResult]:
        wait = workers.submit(Jobs.run, job)
        return lambda more_s: wait(_TIMEOUT_S)

    record, plan = entry.record, stored_plan(entry.folder, entry.record)
    reference = reference_outputs(entry)
    judgement = Gate(record.model.outputs, record.gates, record.request.tolerance).begin()
    outputs = sets.all.path.with_name("outputs.npz")
    # Loading the engine is no part of judging: a search loads it whatever the dataset.
    submit(RunJob(plan, outputs, True, (), has_more=True))(0)
    started = time.perf_counter()
    indexes = range(len(sets.all))
    repeats = RepeatGate(record.model, record.target)
    check = EngineCheck(
        plan, indexes, sets, reference, judgement, outputs, Progress(), False, repeats
    )
    check.finish(submit(check.first_job())(0), submit)
    task = check.accuracy().task
    return time.perf_counter() - started, str(task)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("name", choices=[name for name, model in MODELS.items() if model.options])
    arguments = parser.parse_args()
    (entry,) = find_entries(Store(arguments.folder / "engines"), arguments.name)
    record, request = entry.record, entry.record.request
    machines = Machines(record.target.backend)
    with tempfile.TemporaryDirectory() as name, machines.pools(Progress()) as pools:
        scratch, started = Path(name), time.perf_counter()
        sets = input_sets(entry, arguments.folder / arguments.name / "inputs", scratch)
        print(f"Decoding, once for a search: {time.perf_counter() - started:.1f} s")
        source = BuildInput(Path(record.model_path), record.model, request, (), scratch)
        files = JobInputs(source, sets.all.path, entry.timing_inputs_file)
        workers = WorkerGroup(machines.only(pools), files, scratch, nullcontext)
        try:
            times, figures = zip(
                *(judge_once(entry, sets, workers) for _ in range(_REPEATS)), strict=True
            )
            costs = workers.call(
                Jobs.costs, TimingJob(stored_plan(entry.folder, record)), _TIMEOUT_S
            )
        finally:
            workers.stop()
    batch_ms = (
        costs.medians_ms[0] + (costs.overheads.upload_ms or 0) + (costs.overheads.download_ms or 0)
    )
    own_s = batch_ms * len(sets.all) / 1000
    print(f"{record.target}: {figures[0]}")
    print(f"The engine's own time for {len(sets.all)} batches, with transfers: {own_s:.3f} s")
    print(f"Judging: {median(times):.3f} s ({min(times):.3f} to {max(times):.3f}), ", end="")
    print(f"{median(times) / own_s:.2f}x that")
