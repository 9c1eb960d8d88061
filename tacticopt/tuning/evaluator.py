"""`Evaluator`: builds, judges and times engines, for a search and for a nightly rebuild."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from tacticopt.accuracy.gate import without_samples
from tacticopt.backends.protocol import EngineFiles
from tacticopt.backends.repeating import CHECKING_S
from tacticopt.core.arrays.saved_sets import save_sets
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.progress import Progress, watching_builds
from tacticopt.core.records.recipe import quantized_type
from tacticopt.core.records.record import Accuracy, Evidence, Trial
from tacticopt.core.records.traffic import Call
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.request.resolve import Resolved
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.forms.choice import LayerForms
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import Proposal
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.traffic import TrafficChoice
from tacticopt.tuning.trials import Round
from tacticopt.tuning.validation.reference import ReferenceCache, ReferenceOutputs
from tacticopt.tuning.validation.stand_ins import winners_stand_ins
from tacticopt.tuning.validation.validator import FinalCheck, Validator
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import TrafficJob
from tacticopt.workers.jobs import Jobs

if TYPE_CHECKING:
    from tacticopt.tuning.study import Study

# A larger model's builds and its reference might not fit into memory together.
_LARGEST_BESIDE_BUILDS = 512 << 20


@dataclass(frozen=True)
class Judged:
    """One engine's own results on all of a request's input sets."""

    accuracy: Accuracy
    evidence: Evidence
    final: FinalCheck
    # The sets for an entry to keep, if the engine passed.
    files: list[Path]


class Evaluator:
    """Has the workers, and the input sets, reference outputs and gate of one request."""

    def __init__(
        self,
        workers: WorkerGroup,
        resolved: Resolved,
        store: Path,
        folder: Path,
        references: ReferenceCache,
        budget: Budget,
        progress: Progress,
        calibration_method: str | None = None,
    ) -> None:
        """Engines go into `folder`."""
        self.workers, self.resolved = workers, resolved
        self.budget, self.progress, self.references = budget, progress, references
        files, timeout_s = workers.job_inputs, budget.timeout_s([])
        self.source = source = files.source
        self.candidates = CandidateFiles(folder, source, workers.facts)
        with budget.preparing():
            specs = source.interface.model_inputs
            sets = ValidationSets(
                files.inputs, resolved.dataset, specs, source.request, progress, resolved.made_up
            )
            save_sets(files.timing_inputs, sets.for_engines.select(sets.timed))
            self.reference = ReferenceOutputs(
                source, sets, workers, self.candidates, references, progress, timeout_s
            )
        self._sets, self.traffic = sets, TrafficChoice(source, sets, self.reference)
        self._validator: Validator | None = None
        self._proves_padding = False
        self.forms = LayerForms(workers, self.candidates, store, budget, progress)
        self.analysis = Analysis(
            source, sets, resolved.offer, progress, calibration_method, self.forms
        )

    @property
    def has_reference(self) -> bool:
        return self._validator is not None

    @property
    def validator(self) -> Validator:
        """Its first use computes the reference, and refuses a model that cannot be judged."""
        if self._validator is None:
            with self.budget.preparing(), watching_builds(self.progress):
                self.reference.complete()
            parts = self.source, self.resolved, self._sets, self.reference, self.workers
            self._validator = Validator(*parts, self.progress)
        return self._validator

    def begin_search(self, is_resumed: bool) -> None:
        """Compute the reference now, unless that can be done beside the first builds."""
        space = Space(self.resolved.offer, self.source.request)
        self._proves_padding = space.has_buckets and not is_resumed
        # Calibration takes it for granted that the model runs on the sets.
        quantizes = any(map(quantized_type, self.source.request.knobs.get(PRECISION, ())))
        is_large = self.source.model.size_bytes > _LARGEST_BESIDE_BUILDS
        if is_resumed or quantizes or is_large or self.workers.facts.is_host:
            self._announced_validator()
        else:
            with self.budget.preparing():
                self.reference.inspect()

    def _announced_validator(self) -> Validator:
        for notice in () if self.has_reference else self.validator.notices:
            self.progress.notice(notice)
        return self.validator

    def _beside_builds(self) -> None:
        with self.budget.preparing():
            is_from_host = self.reference.compute_on_host()
        # So that a refusal waits for no build. A reference engine must wait for a worker.
        if is_from_host:
            self._announced_validator()
            self._prove_padding()

    def _prove_padding(self) -> None:
        """Ahead of its use, which is under the device's lock."""
        if self._proves_padding and self.has_reference:
            self.reference.padding_proof()

    def holding_devices(self) -> AbstractContextManager[None]:
        """For `evaluate`, which takes the locks itself while the reference is still to come."""
        return self.workers.all_devices() if self.has_reference else nullcontext()

    def prepare(self, proposals: Sequence[Proposal]) -> None:
        """Calibrate on the host. A failure is left for the trial to meet again and record."""
        self._prove_padding()
        for proposal in proposals:
            with suppress(BackendError):
                self.analysis.quantization.calibration_file(proposal.settings)

    def evaluate(
        self, proposals: Sequence[Proposal], space: Space, study: "Study", seconds: float
    ) -> list[Trial]:
        """Return the trials, which the study keeps. Those that outlast `seconds` are left out."""
        known, timeout_s = len(study.trials), self.budget.timeout_s(study.trials)
        timeout_s *= 1 + max(len(proposal.recipe.profiles) for proposal in proposals)
        parts = (
            self.workers,
            self.candidates,
            self._announced_validator,
            self.analysis,
            self.traffic,
        )
        meanwhile = None if self.has_reference else self._beside_builds
        with watching_builds(self.progress):
            Round(*parts, self.progress, space, study, seconds, timeout_s).run(proposals, meanwhile)
        return study.trials[known:]

    def why_not_packed(self) -> str | None:
        self._announced_validator()
        with self.workers.host_work():
            return self.reference.why_not_packed()

    def steady_times(self, trial: Trial, space: Space, calls: Sequence[Call]) -> Sequence[float]:
        plan = self.candidates.launched(
            trial.number, space.settings_of(space.unpadded(trial)), None
        )
        job, timeout_s = TrafficJob(plan, tuple(calls)), self.budget.timeout_s([trial])
        return self.workers.call(Jobs.steady_times, job, timeout_s)

    def judge_stored(self, plan: EngineFiles, calls: Sequence[Call]) -> Judged:
        """Judge a stored engine of this model, as a search judges its winner."""
        validator, timeout_s = self.validator, self.budget.timeout_s([])
        accuracy = without_samples(validator.accuracy_of_stored(plan, timeout_s))
        final = FinalCheck()
        if accuracy.passed:
            final = validator.final_check(plan, accuracy, CHECKING_S, timeout_s, calls)
        accuracy = final.veto or accuracy
        files = self.files_for_entry(plan) if accuracy.passed else []
        return Judged(accuracy, validator.evidence(plan.settings, final), final, files)

    def files_for_entry(self, plan: EngineFiles) -> list[Path]:
        """Save what an entry needs to check this engine without its model."""
        return [
            *self.validator.save_for_entry(plan.settings),
            *winners_stand_ins(self.source, plan, self.workers, self.budget.timeout_s([])),
        ]
