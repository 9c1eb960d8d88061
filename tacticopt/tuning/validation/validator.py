"""The accuracy gate of a search: which sets judge which engine, and the winner's own figure.

An engine runs over growing chunks of sets, each judged while the next runs. An accurate one must
then give the same answers on a few hundred calls.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.accuracy.choice import (
    Circumstances,
    choose_gates,
    has_something_to_find,
    suitable_gate,
)
from tacticopt.accuracy.gate import Gate, Judgement, without_samples
from tacticopt.accuracy.jumps import outputs_error
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.repeating import Disagreement
from tacticopt.core.arrays.saved_sets import SavedSets, load_sets, save_sets
from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION, Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.record import (
    WANDERING,
    Accuracy,
    Evidence,
    OutputError,
    TaskFigure,
    wanders,
)
from tacticopt.core.records.tensors import Arrays
from tacticopt.core.records.traffic import Call
from tacticopt.data.traffic import call_in_bucket
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.request.resolve import Resolved
from tacticopt.store.entry import INPUTS_FILE, REFERENCE_FILE, SAMPLES_FILE, TIMING_INPUTS_FILE
from tacticopt.tuning.validation.reference import ReferenceOutputs
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RepeatJob, RunJob, TrafficJob
from tacticopt.workers.jobs import JobResult, Jobs

# Starts a job, and returns a function that waits for it, given seconds beyond the usual timeout.
Submit = Callable[[RunJob], Callable[[float], JobResult]]

_FIRST_CHUNK = 4
_LARGEST_CHUNK = 32
# A verdict may cost as much as the whole judgement, so it is asked only after the first chunks.
_EARLY_VERDICTS = 4
_PATIENCE = 6

_KEPT_BYTES = 64 << 20
# Two launches of the same kernels differ at most by the order of their atomic sums.
_SAME_KERNELS = 2e-3


@dataclass
class EngineCheck:
    plan: EngineFiles
    indexes: Sequence[int]
    sets: ValidationSets
    reference: SavedSets
    judgement: Judgement
    # The outputs go into files of this name, with a number.
    outputs: Path
    progress: Progress
    # A candidate's first check may drop it early, and saves its runtime cache.
    is_first: bool
    repeat_gate: RepeatGate
    # Filled only if it is given: the relative L2 error of each set that ran, by its index.
    set_errors: dict[int, float] | None = None
    _dropped_after: int | None = None
    _disagreement: tuple[Disagreement, list[Arrays]] | None = None

    def __post_init__(self) -> None:
        self._chunks: list[tuple[int, ...]] = []
        rest, size = tuple(self.indexes), _FIRST_CHUNK
        while rest:
            # A short rest is not worth a job of its own.
            size = len(rest) if len(rest) <= size + _FIRST_CHUNK else size
            self._chunks.append(rest[:size])
            rest, size = rest[size:], min(_LARGEST_CHUNK, sum(map(len, self._chunks)))

    def first_job(self) -> RunJob:
        return self._job(0)

    def finish(self, step: JobResult, submit: Submit) -> JobResult:
        """Go on from the first job's step. Returns the last job's, with the seconds of all."""
        seconds, done = step.seconds, 0
        for number, chunk in enumerate(self._chunks):
            has_more = number + 1 < len(self._chunks)
            wait = submit(self._job(number + 1)) if has_more else None
            path = self._job(number).outputs
            expected, samples = self.reference.select(chunk), self.sets.samples(chunk)
            self.judgement.add(expected, SavedSets(path), samples)
            if self.set_errors is not None:
                errors = map(outputs_error, expected, SavedSets(path))
                self.set_errors.update(zip(chunk, errors, strict=True))
            path.unlink()
            self.progress.advance("Judging", done := done + len(chunk), len(self.indexes))
            if wait is None:
                last = self._job(number)
                break
            # An 8-bit engine's error is advice on the tolerance, and steers the engine's repair.
            is_float = not quantized_type(self.plan.settings.get(PRECISION))
            may_drop = self.is_first and is_float and number < _EARLY_VERDICTS
            is_hopeless = may_drop and self.judgement.is_hopeless()
            step = wait(_PATIENCE * step.seconds)
            seconds += step.seconds
            if is_hopeless:
                self._dropped_after = done
                if (last := self._job(number + 1)).has_more:
                    step = submit(replace(last, count=0, has_more=False))(0.0)
                    seconds += step.seconds
                last.outputs.unlink()
                break
        if step.disagreement:
            self._disagreement = step.disagreement, load_sets(last.disagreeing)
        last.disagreeing.unlink()
        return replace(step, seconds=seconds)

    def accuracy(self) -> Accuracy:
        accuracy = replace(self.judgement.accuracy(), dropped_after=self._dropped_after)
        if not self._disagreement:
            return accuracy
        found, answers = self._disagreement
        reference = self.reference[self.indexes[found.index]]
        return self.repeat_gate.judge(accuracy, reference, answers, found.launches)

    def _job(self, number: int) -> RunJob:
        outputs = self.outputs.with_stem(f"{self.outputs.stem}-{number}")
        has_more = number + 1 < len(self._chunks)
        sets, count = None if number else tuple(self.indexes), len(self._chunks[number])
        return RunJob(self.plan, outputs, not self.is_first, sets, count, has_more)


@dataclass(frozen=True)
class FinalCheck:
    """What the winner shows on repeated calls, and on the samples that did not choose it."""

    task: TaskFigure | None = None
    notices: tuple[str, ...] = ()
    # Its accuracy, if its answers wander or it fails the gate on the whole dataset.
    veto: Accuracy | None = None
    kept_sets_error: float = 0.0
    repeated_calls: int = 0


class Validator:
    def __init__(
        self,
        source: BuildInput,
        resolved: Resolved,
        sets: ValidationSets,
        reference: ReferenceOutputs,
        workers: WorkerGroup,
        progress: Progress,
    ) -> None:
        self._source, self._resolved, self._sets = source, resolved, sets
        self._reference, self._workers, self._progress = reference, workers, progress
        request, split = source.request, sets.split
        validating = split.without_holding_out().selection
        known = Circumstances(
            source.model.inputs, sets.is_synthetic, resolved.has_label_file, resolved.gates.named
        )
        choice = choose_gates(
            request.gates, reference.sets.select(validating), sets.samples(validating), known
        )
        self._kinds, self._choice_notices = choice.kinds, [*sets.notices, *choice.notices]
        functions, ignored = resolved.gates.functions, source.interface.ignored_padding
        self._gate = Gate(source.model.outputs, choice.kinds, request.tolerance, functions, ignored)
        self._repeat_gate = RepeatGate(source.model, workers.facts.target)
        self._has_task = bool(self._gate.begin().tasks)
        parts = map(reference.sets.select, (split.selection, split.held_out))
        holds_out = self._has_task and all(has_something_to_find(choice.kinds, p) for p in parts)
        holds_out = holds_out and any(each.has_originals for each in sets.samples(split.held_out))
        self._split = split if holds_out else split.without_holding_out()
        reference.check_repeatable(self._gate)
        reference.check_interface(self._gate)
        self.notices = [*reference.notices, *self._choice_notices]

    def check(self, plan: EngineFiles, outputs: Path) -> EngineCheck:
        """A candidate's check, on the selection sets."""
        return self._check(plan, self._judging(plan.settings), outputs, is_first=True)

    def accuracy_of_stored(self, plan: EngineFiles, timeout_s: float) -> Accuracy:
        """The same check for an engine of the store, whose files must not change."""
        return self._run(plan, self._judging(plan.settings), timeout_s).accuracy()

    def final_check(
        self,
        plan: EngineFiles,
        accuracy: Accuracy,
        repeating_s: float,
        timeout_s: float,
        calls: Sequence[Call],
    ) -> FinalCheck:
        """The last checks of an engine that has shown `accuracy` as a candidate."""
        if (
            plan.buckets
            and not (found := self._in_buckets(plan, calls, accuracy, timeout_s)).passed
        ):
            return FinalCheck(veto=without_samples(found))
        self._progress.stage("Checking that the winner's answers repeat")
        check = RepeatCheck(self._workers, self._repeat_gate, self._reference.sets)
        indexes = self._judging(plan.settings)
        repeated, count = check.run(plan, accuracy, indexes, repeating_s, timeout_s)
        if wanders(repeated):
            return FinalCheck(veto=without_samples(repeated))
        return replace(self._task_check(plan, timeout_s), repeated_calls=count)

    def _in_buckets(
        self, plan: EngineFiles, calls: Sequence[Call], accuracy: Accuracy, timeout_s: float
    ) -> Accuracy:
        """A candidate was judged unpadded, as other runtimes run it. This is how `load` does."""
        assert plan.buckets
        self._progress.stage("Checking the winner's buckets")
        try:
            padded = self._run(plan, self._judging(plan.settings), timeout_s).accuracy()
            if not (padded.passed and plan.settings.get(CUDA_GRAPH)):
                return padded
            job = TrafficJob(plan, (*map(call_in_bucket, plan.buckets.ready), *calls))
            error = self._workers.call(Jobs.graphs_error, job, timeout_s)
        except BackendError as failure:
            return _failed(accuracy, f"is lost in a bucket: {failure.cause}")
        if error > _SAME_KERNELS:
            return _failed(accuracy, f"is off by {error:.2g} in a graph that was kept")
        return padded

    def _task_check(self, plan: EngineFiles, timeout_s: float) -> FinalCheck:
        """The held-out samples give the figure. The winner must also pass on all samples."""
        if not self._has_task:
            return FinalCheck(notices=tuple(self._choice_notices))
        self._progress.stage("Measuring the winner's accuracy")
        held_out, selecting = self._split.held_out, self._selecting(plan.settings)
        check = self._run(plan, held_out or selecting, timeout_s)
        accuracy, notices = check.accuracy(), [*self._choice_notices, *check.judgement.notices()]
        if wanders(accuracy):
            return FinalCheck(veto=without_samples(accuracy))
        if held_out and not accuracy.passed:
            whole = self._run(plan, self._validating(plan.settings), timeout_s).accuracy()
            if not whole.passed:
                return FinalCheck(veto=without_samples(whole))
            notices.append(
                f"On the held-out samples alone the winner misses the tolerance: {accuracy}. "
                f"On all samples it has {whole}."
            )
        if not held_out and not self._sets.is_synthetic:
            notices.append(
                "There are too few inputs to hold any out, so the samples that chose the winner "
                "also give its figure. Give more with --inputs."
            )
        kept_error = 0.0
        # A user's metric may be undefined on so few samples.
        with suppress(InputError):
            kept = self._run(plan, self._kept(plan.settings), timeout_s).accuracy()
            if wanders(kept):
                return FinalCheck(veto=without_samples(kept))
            kept_error = kept.worst.error
        task = replace(accuracy.task, is_held_out=bool(held_out)) if accuracy.task else None
        return FinalCheck(task, tuple(notices), kept_sets_error=kept_error)

    def advice(self, output: str) -> str | None:
        """The gate that suits an output, unless a task metric judges it already."""
        if self._has_task:
            return None
        return suitable_gate(output, self._reference.sets[0])

    def evidence(self, settings: Settings, final: FinalCheck) -> Evidence:
        sets = self._sets
        own = {*self._validating(settings)} - {*sets.resized}
        calibrating = {*range(sets.own_count)} - own
        return Evidence(
            self._reference.origin,
            sets.is_synthetic,
            len(own),
            len(sets.resized),
            calibration_sets=len(calibrating),
            held_out_sets=len(self._split.held_out),
            gates=None if self._kinds == self._source.request.gates else self._kinds,
            has_label_file=self._resolved.has_label_file,
            kept_sets_error=final.kept_sets_error,
            repeated_calls=final.repeated_calls,
            samples=self._samples_in(own),
            calibration_samples=self._samples_in(calibrating),
        )

    def save_for_entry(self, settings: Settings) -> list[Path]:
        """Save the first sets and their reference, to check an entry without its model."""
        sets, kept = self._sets, self._kept(settings)
        contents = {
            INPUTS_FILE: iter(sets.for_engines.select(kept)),
            REFERENCE_FILE: iter(self._reference.sets.select(kept)),
        }
        if sets.timed != kept[:1]:
            contents[TIMING_INPUTS_FILE] = iter(sets.for_engines.select(sets.timed))
        if self._has_task or any(samples.labels for samples in sets.samples(kept)):
            contents[SAMPLES_FILE] = iter(sets.samples(kept).sets)
        paths = [self._source.scratch / name for name in contents]
        for path, content in zip(paths, contents.values(), strict=True):
            # An earlier generation may hold a link to a file left here.
            path.unlink(missing_ok=True)
            save_sets(path, content)
        return paths

    def _samples_in(self, indexes: Collection[int]) -> int:
        """A first axis counts samples if they have names, or if an output has that axis too."""
        (first,) = self._sets.samples([0])
        outputs = self._reference.sets[0].values()
        if not first.names and all(each.shape[:1] != (first.rows,) for each in outputs):
            return len(indexes)
        return sum(max(1, each.rows - each.repeated) for each in self._sets.samples(indexes))

    def _selecting(self, settings: Settings) -> list[int]:
        """An engine is never judged on the sets that calibrated it."""
        quantizes = quantized_type(settings.get(PRECISION)) and not self._source.model.quantized
        return sorted((*self._split.selection, *(() if quantizes else self._split.calibration)))

    def _judging(self, settings: Settings) -> list[int]:
        return [*self._selecting(settings), *self._sets.resized]

    def _validating(self, settings: Settings) -> list[int]:
        return sorted((*self._selecting(settings), *self._split.held_out, *self._sets.resized))

    def _kept(self, settings: Settings) -> list[int]:
        kept: list[int] = []
        size = 0
        for index in self._validating(settings):
            for arrays in (self._sets.for_engines[index], self._reference.sets[index]):
                size += sum(array.nbytes for array in arrays.values())
            if kept and size > _KEPT_BYTES:
                break
            kept.append(index)
        return kept

    def _check(
        self, plan: EngineFiles, indexes: Sequence[int], outputs: Path, is_first: bool
    ) -> EngineCheck:
        return EngineCheck(
            plan,
            indexes,
            self._sets,
            self._reference.sets,
            self._gate.begin(),
            outputs,
            self._progress,
            is_first,
            self._repeat_gate,
        )

    def _run(self, plan: EngineFiles, indexes: Sequence[int], timeout_s: float) -> EngineCheck:
        def submit(job: RunJob) -> Callable[[float], JobResult]:
            wait = self._workers.submit(Jobs.run, job)
            return lambda more_s: wait(timeout_s + more_s)

        check = self._check(plan, indexes, self._source.scratch / "winner.npz", is_first=False)
        with self._workers.first_device():
            check.finish(submit(check.first_job())(0.0), submit)
        return check


@dataclass(frozen=True)
class RepeatCheck:
    workers: WorkerGroup
    gate: RepeatGate
    # For each of the workers' input sets.
    reference: Sequence[Arrays]

    def run(
        self,
        plan: EngineFiles,
        accuracy: Accuracy,
        indexes: Sequence[int],
        seconds: float,
        timeout_s: float,
    ) -> tuple[Accuracy, int]:
        """The engine's accuracy, failed if its answers wander, and the number of calls."""
        scratch = self.workers.job_inputs.source.scratch
        job = RepeatJob(plan, tuple(indexes), seconds, scratch / "disagreeing.npz")
        try:
            repeats = self.workers.call(Jobs.repeat, job, timeout_s + seconds)
        except BackendError as error:
            detail = f"is lost when the engine is called again and again: {error.cause}"
            return _failed(accuracy, detail), 0
        if found := repeats.disagreement:
            answers, expected = load_sets(job.disagreeing), self.reference[found.index]
            accuracy = self.gate.judge(accuracy, expected, answers, found.launches)
        return accuracy, repeats.calls


def _failed(accuracy: Accuracy, detail: str) -> Accuracy:
    failed = OutputError(accuracy.worst.output, WANDERING, math.inf, detail.rstrip("."))
    return replace(accuracy, outputs=(failed,))
