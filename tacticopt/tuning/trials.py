"""Trying candidates: build, check accuracy, screen.

A round has one candidate for each device, or several where builds do not use the GPU. Each
candidate has its own worker, and all builds of a round finish before any engine is timed.
"""

import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.accuracy.gate import without_samples
from tacticopt.backends.protocol import EngineFiles
from tacticopt.core.arrays.saved_sets import load_sets
from tacticopt.core.errors import BackendError, LoadError
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import BUCKETED, ON_TACTICS, PACKED, REPEAT, SURVEY, TRACE, Trial
from tacticopt.core.records.traffic import Call
from tacticopt.tuning.buckets import GRAPH_BYTES
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import Notes, Proposal
from tacticopt.tuning.strategy.space import Contender, Space, excess_of
from tacticopt.tuning.traffic import TrafficChoice
from tacticopt.tuning.validation.validator import Validator
from tacticopt.workers.executors import Worker
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import BuildJob, CompileJob, ProfileJob, RunJob, TrafficJob
from tacticopt.workers.jobs import JobResult, Jobs
from tacticopt.workers.processes import WorkerTimeoutError

if TYPE_CHECKING:
    from tacticopt.tuning.study import Study

# Layer times differ between two loads of the same engine.
_PROFILED_LOADS = 3

Meanwhile = Callable[[], object] | None


@dataclass
class _Attempt:
    trial: Trial
    worker: Worker
    cache: Path | None
    refits: EngineFiles | None = None
    # For a packed engine: the trial whose plain one it lies beside.
    plain: Trial | None = None
    calibration: Path | None = None
    notes: Notes | None = None
    # Only a trace has these.
    set_errors: dict[int, float] | None = None
    has_buckets: bool = False
    is_over: bool = False

    def add(self, step: JobResult) -> None:
        seconds, files = self.trial.seconds + step.seconds, self.trial.files | step.files
        self.trial = replace(self.trial, seconds=seconds, files=files)


class Round:
    """One batch of the `Evaluator`. A trial that outlasts `seconds` is dropped."""

    def __init__(
        self,
        workers: WorkerGroup,
        candidates: CandidateFiles,
        validator: Callable[[], Validator],
        analysis: Analysis,
        traffic: TrafficChoice,
        progress: Progress,
        space: Space,
        study: "Study",
        seconds: float,
        timeout_s: float,
    ) -> None:
        self._workers = workers
        self._candidates = candidates
        self._study = study
        self._space = space
        self._validator = validator
        self._analysis = analysis
        self._traffic = traffic
        self._progress = progress
        self._end = self._workers.now() + seconds
        self._timeout_s = timeout_s

    def _deadline(self, began: float, more_s: float = 0.0) -> float:
        return min(self._end, began + self._timeout_s + more_s) + self._workers.waited_s

    def run(self, proposals: Sequence[Proposal], meanwhile: Meanwhile = None) -> None:
        """`meanwhile` is done during the builds. With it, the caller holds no device's lock."""
        attempts = [self._begin(proposal, index) for index, proposal in enumerate(proposals)]
        try:
            self._build(attempts, meanwhile)
            validator = self._validator()
            copies = self._set_aside_copies(attempts)
            with self._workers.all_devices():
                self._check([attempt for attempt in attempts if not attempt.is_over], validator)
                self._compile([a for a in attempts if not a.is_over and a.trial.origin != TRACE])
                for attempt in attempts:
                    if not attempt.is_over:
                        (self._trace if attempt.trial.origin == TRACE else self._screen)(attempt)
            for attempt, number in copies:
                self._finish_copy(attempt, number)
        finally:
            self._study.abandon_open_trials()

    def _begin(self, proposal: Proposal, index: int) -> _Attempt:
        candidates, settings, cache = self._candidates, proposal.settings, proposal.cache
        if proposal.builds_on is not None and self._space.offer.has_timing_cache:
            earlier = candidates.plan(candidates.folder(proposal.builds_on), settings).cache
            cache = earlier if earlier and earlier.exists() else None
        number = self._study.ask(settings)
        trial = Trial(number, settings, "failed", proposal.origin, recipe=proposal.recipe)
        trial = replace(trial, predicted_error=proposal.predicted_error)
        trial = replace(trial, finishes=proposal.finishes.number if proposal.finishes else None)
        plain = proposal.finishes if proposal.origin == PACKED else None
        return _Attempt(trial, self._workers.worker(index), cache, proposal.refits, plain)

    def _build(self, attempts: Sequence[_Attempt], meanwhile: Meanwhile) -> None:
        takes_lock = meanwhile is not None and not self._workers.facts.builds_on_host

        def start(attempt: _Attempt) -> Callable[[float], JobResult]:
            trial, folder = attempt.trial, self._candidates.folder(attempt.trial.number)
            shutil.rmtree(folder, ignore_errors=True)
            if attempt.plain:
                shutil.copytree(self._candidates.folder(attempt.plain.number), folder)
            folder.mkdir(exist_ok=True)
            job = BuildJob(trial.settings, folder, attempt.cache, trial.recipe, attempt.calibration)
            packing = self._study.traffic.packing if attempt.plain and self._study.traffic else None
            job = replace(job, refits=attempt.refits, takes_lock=takes_lock, packing=packing)
            return attempt.worker.submit(Jobs.build, job)

        for attempt in attempts:
            with self._failures_of(attempt):
                attempt.calibration = self._analysis.quantization.calibration_file(
                    attempt.trial.settings
                )
        building = [attempt for attempt in attempts if not attempt.is_over]
        for attempt, step in self._together(building, start, meanwhile):
            folder = self._candidates.folder(attempt.trial.number)
            files = self._candidates.engine_files(attempt.trial)
            attempt.trial = replace(
                attempt.trial,
                build_s=step.seconds,
                unheeded=step.built.unheeded,
                unguarded=step.built.unguarded,
                graph_sha256=step.graph_sha256,
                engine_bytes=sum((folder / name).stat().st_size for name in files),
            )
            if plain := attempt.plain:
                # An export gives the plain engine, so the record must say how that was built.
                attempt.trial = replace(
                    attempt.trial, recipe=plain.recipe, graph_sha256=plain.graph_sha256
                )
            if attempt.trial.origin in ON_TACTICS:
                attempt.notes = Notes()
            if attempt.trial.origin == SURVEY:
                attempt.notes = Notes(survey := step.built.survey)
                # Record the chosen tactics, so that a rebuild can replay them if this trial wins.
                chosen = {layer: tactics[0] for layer, tactics in survey.items()}
                recipe = replace(attempt.trial.recipe, tactics=chosen)
                attempt.trial = replace(attempt.trial, recipe=recipe)

    def _set_aside_copies(self, attempts: Sequence[_Attempt]) -> list[tuple[_Attempt, int]]:
        """Return the attempts that duplicate an earlier trial's engine, with its number."""
        space = self._space
        known = [t for t in self._study.trials if t.screening_ms and t.origin != PACKED]
        copies = []
        for attempt in attempts:
            if attempt.is_over:
                continue
            trial = attempt.trial
            twins = (t for t in known if t.same_as is None and self._is_same_engine(t, trial))
            twin = next((t for t in twins if space.allows(t.settings) and not t.unguarded), None)
            # The race needs baselines and rebuilt engines on disk, even if they are duplicates.
            if twin and trial.origin not in (*space.baselines, REPEAT, TRACE, *ON_TACTICS):
                attempt.is_over = True
                copies.append((attempt, twin.number))
            else:
                known.append(trial)
        return copies

    def _is_same_engine(self, earlier: Trial, trial: Trial) -> bool:
        at_load = [knob.name for knob in self._space.knobs if knob.stage == "load"]
        files = self._candidates.engine_files(trial)
        return all(earlier.files.get(name) == trial.files[name] for name in files) and all(
            earlier.settings[name] == trial.settings[name] for name in at_load
        )

    def _finish_copy(self, attempt: _Attempt, number: int) -> None:
        if twin := next((trial for trial in self._study.trials if trial.number == number), None):
            own = attempt.trial
            attempt.trial = replace(
                twin,
                number=own.number,
                settings=own.settings,
                origin=own.origin,
                recipe=own.recipe,
                seconds=own.seconds,
                build_s=own.build_s,
                same_as=number,
                finishes=own.finishes,
            )
            self._finish(attempt)

    def _check(self, attempts: Sequence[_Attempt], validator: Validator) -> None:
        checks = {
            number: validator.check(self._plan(attempt), self._candidates.outputs_file(number))
            for attempt in attempts
            for number in [attempt.trial.number]
        }

        def start(attempt: _Attempt) -> Callable[[float], JobResult]:
            return attempt.worker.submit(Jobs.run, checks[attempt.trial.number].first_job())

        for attempt, first in self._together(attempts, start):
            check = checks[attempt.trial.number]
            if attempt.trial.origin == TRACE:
                check.set_errors = attempt.set_errors = {}
            with self._failures_of(attempt, may_be_cut=True):
                step = check.finish(first, partial(self._submit_run, attempt.worker))
                trial = replace(
                    attempt.trial,
                    seconds=attempt.trial.seconds + step.seconds - first.seconds,
                    files=attempt.trial.files | step.files,
                    accuracy=without_samples(check.accuracy()),
                    memory_bytes=step.memory_bytes,
                )
                attempt.trial = replace(trial, excess=excess_of(trial, self._space.request))

    def _submit_run(self, worker: Worker, job: RunJob) -> Callable[[float], JobResult]:
        wait = worker.submit(Jobs.run, job)
        return lambda more_s: wait(self._deadline(self._workers.now(), more_s))

    def _compile(self, attempts: Sequence[_Attempt]) -> None:
        """Make the engines ready for the traffic, side by side and before any is timed."""
        for attempt in attempts:
            if self._study.lacks_traffic:
                with self._failures_of(attempt):
                    self._settle_traffic(attempt)
        if not (traffic := self._study.traffic):
            return

        def start(attempt: _Attempt, plan: EngineFiles) -> Callable[[float], JobResult]:
            return attempt.worker.submit(Jobs.compile, CompileJob(plan, traffic.calls))

        going_on = [attempt for attempt in attempts if not attempt.is_over]
        compiled = [a for a, _ in self._together(going_on, lambda a: start(a, self._plan(a)))]
        padding = [a for a in compiled if not a.plain and self._has_room_for_buckets(a.trial)]
        waits = [start(attempt, self._launched(attempt, BUCKETED)) for attempt in padding]
        began = self._workers.now()
        for attempt, wait in zip(padding, waits, strict=True):
            try:
                step = wait(began + self._timeout_s + self._workers.waited_s)
            except BackendError as error:
                # The engine may still win without them.
                self._progress.notice(f"Trial {attempt.trial.number} has no buckets. {error.cause}")
            else:
                attempt.has_buckets = True
                attempt.add(step)

    def _settle_traffic(self, attempt: _Attempt) -> None:
        def measure(calls: Sequence[Call]) -> Sequence[float]:
            job = TrafficJob(self._plan(attempt), tuple(calls))
            return self._workers.call(Jobs.steady_times, job, self._timeout_s)

        memory_bytes = attempt.trial.memory_bytes
        self._study.settle(self._traffic.settle(measure, self._space.has_buckets, memory_bytes))

    def _has_room_for_buckets(self, trial: Trial) -> bool:
        traffic, limit = self._study.traffic, self._space.request.max_memory
        if not (traffic and traffic.buckets and self._space.has_buckets):
            return False
        needed = (trial.memory_bytes or 0) + len(traffic.buckets.ready) * GRAPH_BYTES
        return not (limit and trial.memory_bytes) or needed <= limit

    def _screen(self, attempt: _Attempt) -> None:
        with self._failures_of(attempt):
            # Screening is cheap beside the build, so the budget does not cut it short.
            plans = [
                self._plan(attempt),
                *[self._launched(attempt, BUCKETED)] * attempt.has_buckets,
            ]
            jobs = (TrafficJob(plan, self._study.calls) for plan in plans)
            screenings = [self._workers.call(Jobs.screen, job, self._timeout_s) for job in jobs]
            self._study.use.timing_s += sum(each.timing_s for each in screenings)
            self._profile(attempt)
            trial = attempt.trial
            is_fit = trial.accuracy and trial.accuracy.passed and not trial.excess
            attempt.trial = replace(
                trial,
                status="passed" if is_fit else "rejected",
                seconds=trial.seconds + sum(each.seconds for each in screenings),
                load_s=screenings[-1].load_s,
                screening_ms=(attempt.plain.screening_ms if attempt.plain else {})
                | {launch: ms for each in screenings for launch, ms in each.by_launch_ms.items()},
            )
            self._finish(attempt)

    def _trace(self, attempt: _Attempt) -> None:
        """Read the inner tensors on the set where the outputs are worst."""
        trial, errors = attempt.trial, attempt.set_errors or {}
        worst = max(errors, key=errors.__getitem__)
        plan = self._plan(attempt).with_traced(trial.recipe.traced)
        job = RunJob(plan, self._candidates.outputs_file(trial.number), True, (worst,))
        with self._failures_of(attempt, may_be_cut=True):
            seconds = self._submit_run(attempt.worker, job)(0.0).seconds
            (found,) = load_sets(job.outputs)
            job.outputs.unlink()
            attempt.notes = Notes(repairs=self._analysis.tracer.repairs(trial, worst, found))
            recipe = replace(trial.recipe, cause=attempt.notes.repairs[0].cause)
            trial = replace(trial, status="traced", seconds=trial.seconds + seconds)
            attempt.trial = replace(trial, recipe=recipe)
            self._finish(attempt)

    def _profile(self, attempt: _Attempt) -> None:
        if attempt.notes is None:
            return
        # An engine that cannot be profiled is still a candidate.
        with suppress(BackendError):
            job = ProfileJob(self._plan(attempt), _PROFILED_LOADS)
            times = self._workers.call(Jobs.layers, job, self._timeout_s)
            self._study.use.timing_s += times.timing_s
            attempt.notes = replace(attempt.notes, layers_ms={x.name: x.ms for x in times.layers})
            attempt.trial = replace(attempt.trial, seconds=attempt.trial.seconds + times.seconds)

    def _together(
        self,
        attempts: Sequence[_Attempt],
        start: Callable[[_Attempt], Callable[[float], JobResult]],
        meanwhile: Meanwhile = None,
    ) -> Iterator[tuple[_Attempt, JobResult]]:
        """Run one step of several attempts at once, and yield those that come through it."""
        waits = [start(attempt) for attempt in attempts]
        if meanwhile:
            meanwhile()
        began, building_s = self._workers.now(), 0.0
        for attempt, wait in zip(attempts, waits, strict=True):
            step = None
            with self._failures_of(attempt, may_be_cut=self._end <= began + self._timeout_s):
                step = wait(self._deadline(began))
            if step:
                attempt.add(step)
                building_s = max(building_s, step.built.seconds)
                yield attempt, step
        self._study.use.building_s += building_s

    @contextmanager
    def _failures_of(self, attempt: _Attempt, may_be_cut: bool = False) -> Iterator[None]:
        """A crash, a hang or a refusal costs this one trial. A full disk ends the search."""
        started = self._workers.now()
        try:
            yield
        except BackendError as error:
            is_late = self._workers.now() >= self._end
            if may_be_cut and is_late and isinstance(error, WorkerTimeoutError):
                attempt.is_over = True
                return
            seconds = attempt.trial.seconds + self._workers.now() - started
            failure = " ".join(str(error).split())
            trial = replace(attempt.trial, seconds=seconds, failure=failure, files={})
            attempt.trial = replace(trial, failed_to_load=isinstance(error, LoadError))
            self._finish(attempt)

    def _finish(self, attempt: _Attempt) -> None:
        attempt.is_over = True
        self._study.tell(attempt.trial, attempt.notes)
        self._progress.trial(attempt.trial)

    def _plan(self, attempt: _Attempt) -> EngineFiles:
        if attempt.plain:
            return self._launched(attempt, PACKED)
        settings = {**attempt.trial.settings, CUDA_GRAPH: self._space.has_graphs}
        return self._candidates.plan(self._candidates.folder(attempt.trial.number), settings)

    def _launched(self, attempt: _Attempt, launch: str) -> EngineFiles:
        settings = self._space.settings_of(Contender(attempt.trial, launch))
        return self._candidates.launched(attempt.trial.number, settings, self._study.traffic)
