"""Trying candidates: build, check accuracy, screen.

Candidates go in rounds: one for each device, or several where builds leave the GPU alone. Each has
its own worker, and they all finish before any is timed.
"""

import shutil
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.backends.protocol import Plan
from tacticopt.core.errors import BackendError
from tacticopt.core.knobs import CUDA_GRAPH
from tacticopt.core.origins import ON_TACTICS, REPEAT, SURVEY
from tacticopt.core.record import Trial
from tacticopt.tuning.candidates import Workshop
from tacticopt.tuning.constraints import excess_of
from tacticopt.tuning.proposal import Notes, Proposal
from tacticopt.tuning.space import Space
from tacticopt.tuning.study import Study
from tacticopt.tuning.validation import Validator
from tacticopt.workers.executors import Worker
from tacticopt.workers.jobs import BuildJob, Jobs, ProfileJob, RunJob, Step
from tacticopt.workers.processes import WorkerTimeoutError

# Two loads of one engine differ, and so do their layers.
_PROFILED_LOADS = 3


@dataclass
class _Attempt:
    trial: Trial
    worker: Worker
    cache: Path | None
    notes: Notes | None = None
    is_over: bool = False


class TrialRunner:
    def __init__(self, shop: Workshop, study: Study, space: Space, validator: Validator) -> None:
        self._shop = shop
        self._study = study
        self._space = space
        self._validator = validator
        self._cutoff = self._timeout_s = 0.0
        self._was_cut = False

    def run(self, proposals: Sequence[Proposal], seconds: float) -> bool:
        """Tell the study of each trial. Returns False if `seconds` ran out and cut any short."""
        shop, study = self._shop, self._study
        self._cutoff = time.monotonic() + seconds
        self._timeout_s = shop.budget.timeout_s(study.trials)
        self._was_cut = False
        attempts = [self._begin(proposal, index) for index, proposal in enumerate(proposals)]
        try:
            self._build(attempts)
            copies = self._set_aside_copies(attempts)
            self._check([attempt for attempt in attempts if not attempt.is_over])
            for attempt in attempts:
                if not attempt.is_over:
                    self._screen(attempt)
            for attempt, number in copies:
                self._finish_copy(attempt, number)
        finally:
            study.abandon_open_trials()
        return not self._was_cut

    def _begin(self, proposal: Proposal, index: int) -> _Attempt:
        shop, settings, cache = self._shop, proposal.settings, proposal.cache
        if proposal.builds_on is not None and self._space.offer.has_timing_cache:
            earlier = shop.plan(shop.folder(proposal.builds_on), settings).cache
            cache = earlier if earlier and earlier.exists() else None
        number = self._study.ask(settings)
        trial = Trial(number, settings, "failed", proposal.origin, recipe=proposal.recipe)
        return _Attempt(trial, shop.workers.worker(index), cache)

    def _build(self, attempts: Sequence[_Attempt]) -> None:
        def start(attempt: _Attempt) -> Callable[[float], Step]:
            folder = self._shop.folder(attempt.trial.number)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            job = BuildJob(attempt.trial.settings, folder, attempt.cache, attempt.trial.recipe)
            return attempt.worker.submit(Jobs.build, job)

        for attempt, step in self._together(attempts, start):
            folder, cache = (
                self._shop.folder(attempt.trial.number),
                self._shop.pool.facts.cache_file,
            )
            attempt.trial = replace(
                attempt.trial,
                build_s=step.seconds,
                unheeded=step.built.unheeded,
                engine_bytes=sum((folder / n).stat().st_size for n in step.files if n != cache),
            )
            if attempt.trial.origin in ON_TACTICS:
                attempt.notes = Notes()
            if attempt.trial.origin == SURVEY:
                attempt.notes = Notes(survey := step.built.survey)
                # Should this build win, nothing else would tell a rebuild what it chose.
                chosen = {layer: tactics[0] for layer, tactics in survey.items()}
                recipe = replace(attempt.trial.recipe, tactics=chosen)
                attempt.trial = replace(attempt.trial, recipe=recipe)

    def _set_aside_copies(self, attempts: Sequence[_Attempt]) -> list[tuple[_Attempt, int]]:
        """Engines that are byte for byte an earlier one, each with that one's number."""
        space = self._space
        known = [trial for trial in self._study.trials if trial.screening_ms]
        copies = []
        for attempt in attempts:
            if attempt.is_over:
                continue
            trial = attempt.trial
            twins = (t for t in known if t.same_as is None and self._is_same_engine(t, trial))
            twin = next((t for t in twins if space.allows(t.settings)), None)
            # The race needs a baseline, or a lost engine's stand-in, on disk whatever it equals.
            if twin and trial.origin not in (*space.baselines, REPEAT, *ON_TACTICS):
                attempt.is_over = True
                copies.append((attempt, twin.number))
            else:
                known.append(trial)
        return copies

    def _is_same_engine(self, earlier: Trial, trial: Trial) -> bool:
        at_load = [knob.name for knob in self._space.knobs if knob.stage == "load"]
        # A cache is no part of the engine, and RTX writes its own only once it has run.
        files = trial.files.keys() - {self._shop.pool.facts.cache_file}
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
            )
            self._finish(attempt)

    def _check(self, attempts: Sequence[_Attempt]) -> None:
        def start(attempt: _Attempt) -> Callable[[float], Step]:
            job = RunJob(self._plan(attempt), self._outputs(attempt))
            return attempt.worker.submit(Jobs.run, job)

        for attempt, step in self._together(attempts, start):
            accuracy = self._validator.judge(self._outputs(attempt), attempt.trial.settings)
            trial = replace(attempt.trial, accuracy=accuracy, memory_bytes=step.memory_bytes)
            attempt.trial = replace(trial, excess=excess_of(trial, self._space.request))

    def _screen(self, attempt: _Attempt) -> None:
        with self._failures_of(attempt):
            # Cheap beside the build that it completes, so the budget does not cut it short.
            screening = self._shop.workers.call(Jobs.screen, self._plan(attempt), self._timeout_s)
            self._study.use.timing_s += screening.timing_s
            self._profile(attempt)
            trial = attempt.trial
            is_fit = trial.accuracy and trial.accuracy.passed and not trial.excess
            attempt.trial = replace(
                trial,
                status="passed" if is_fit else "rejected",
                seconds=trial.seconds + screening.seconds,
                load_s=screening.load_s,
                screening_ms=screening.by_launch_ms,
            )
            self._finish(attempt)

    def _profile(self, attempt: _Attempt) -> None:
        if attempt.notes is None:
            return
        # An engine that cannot be profiled is still a candidate.
        with suppress(BackendError):
            job = ProfileJob(self._plan(attempt), _PROFILED_LOADS)
            times = self._shop.workers.call(Jobs.layers, job, self._timeout_s)
            self._study.use.timing_s += times.timing_s
            attempt.notes = replace(attempt.notes, layers_ms={x.name: x.ms for x in times.layers})
            attempt.trial = replace(attempt.trial, seconds=attempt.trial.seconds + times.seconds)

    def _together(
        self, attempts: Sequence[_Attempt], start: Callable[[_Attempt], Callable[[float], Step]]
    ) -> Iterator[tuple[_Attempt, Step]]:
        """Run one step of several attempts at once, and yield those that come through it."""
        waits = [start(attempt) for attempt in attempts]
        deadline = min(self._cutoff, time.monotonic() + self._timeout_s)
        building_s = 0.0
        for attempt, wait in zip(attempts, waits, strict=True):
            step = None
            with self._failures_of(attempt, may_be_cut=deadline == self._cutoff):
                step = wait(deadline)
            if step:
                seconds = attempt.trial.seconds + step.seconds
                attempt.trial = replace(attempt.trial, seconds=seconds, files=step.files)
                building_s = max(building_s, step.built.seconds)
                yield attempt, step
        self._study.use.building_s += building_s

    @contextmanager
    def _failures_of(self, attempt: _Attempt, may_be_cut: bool = False) -> Iterator[None]:
        """A crash, a hang or a refusal costs this one trial. A full disk ends the search."""
        started = time.monotonic()
        try:
            yield
        except BackendError as error:
            if may_be_cut and isinstance(error, WorkerTimeoutError):
                attempt.is_over = self._was_cut = True
                return
            seconds = attempt.trial.seconds + time.monotonic() - started
            failure = " ".join(str(error).split())
            attempt.trial = replace(attempt.trial, seconds=seconds, failure=failure, files={})
            self._finish(attempt)

    def _finish(self, attempt: _Attempt) -> None:
        attempt.is_over = True
        self._study.tell(attempt.trial, attempt.notes)
        self._shop.progress.trial(attempt.trial)

    def _plan(self, attempt: _Attempt) -> Plan:
        settings = {**attempt.trial.settings, CUDA_GRAPH: self._space.has_graphs}
        return self._shop.plan(self._shop.folder(attempt.trial.number), settings)

    def _outputs(self, attempt: _Attempt) -> Path:
        return self._shop.slot.work / f"outputs-{attempt.trial.number}.npz"
