"""Setting up the parts of one search, and writing the record of its result."""

from dataclasses import replace

from tacticopt.core.knobs import PRECISION, without_unset
from tacticopt.core.origins import SURVEY
from tacticopt.core.progress import Progress
from tacticopt.core.recipe import Calibration, eight_bit_type
from tacticopt.core.record import Effort, Outcome, Record, StopReason, Trial, now
from tacticopt.core.request import Request
from tacticopt.core.saved_sets import save_sets
from tacticopt.core.source import Source
from tacticopt.core.tensors import ModelInfo
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.measure.disturbance import caveats
from tacticopt.store.entry import Entry
from tacticopt.store.slot import Slot
from tacticopt.tuning.analysis import Analysis
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.driver import Driver
from tacticopt.tuning.eight_bit_notices import nothing_to_quantize
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.notices import shortfalls
from tacticopt.tuning.proposer import Proposer
from tacticopt.tuning.reference_cache import ReferenceCache
from tacticopt.tuning.reference_outputs import ReferenceOutputs
from tacticopt.tuning.request import Resolved
from tacticopt.tuning.restrictions import without_precisions
from tacticopt.tuning.space import Space
from tacticopt.tuning.stand_ins import winners_stand_ins
from tacticopt.tuning.study import Study, quiet_optuna
from tacticopt.tuning.trials import TrialRunner
from tacticopt.tuning.validation import FinalCheck, Validator
from tacticopt.tuning.warm_start import WarmStart
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import RoutesJob
from tacticopt.workers.jobs import Jobs


def tune(
    source: Source,
    resolved: Resolved,
    slot: Slot,
    workers: WorkerGroup,
    budget: Budget,
    progress: Progress,
    seed: int,
    earlier: Record | None,
    warm_start: WarmStart,
    references: ReferenceCache,
) -> Entry:
    """Run or resume the search in the slot, going on from `earlier`. Returns a draft."""
    candidates = CandidateFiles(slot.candidates, source, workers.facts)
    offer, timeout_s = resolved.offer, budget.timeout_s([])
    with quiet_optuna():
        progress.stage("Checking the model and computing its reference outputs")
        with budget.preparing():
            sets = save_inputs(source, resolved, workers, progress)
            reference = ReferenceOutputs(
                source, sets, workers, candidates, references, progress, timeout_s
            )
        validator = Validator(source, resolved, sets, reference, workers, progress)
        for notice in (*offer.notices, *validator.notices):
            progress.notice(notice)
        analysis = Analysis(source, sets, offer, progress, warm_start.calibration_method)
        request = _with_usable_precisions(resolved, source.model, analysis, progress)
        routes = (
            workers.call(Jobs.routes, RoutesJob(request), timeout_s) if offer.has_routes else ()
        )
        space = Space(offer, request, routes)
        study = Study(slot.study, space)
        # After --force the study is new, and the stored winner's number means another trial.
        stored = earlier.winner.files if earlier else None
        champion = next((trial.number for trial in study.trials if trial.files == stored), None)
        driver = Driver(
            workers,
            candidates,
            budget,
            progress,
            space,
            study,
            Proposer(space, analysis, seed, warm_start),
            TrialRunner(workers, candidates, study, space, validator, analysis, progress),
            Finals(workers, candidates, budget, progress, space, seed, champion, study.use),
            validator,
        )
        outcome, final, stopped_by = driver.run()
        effort = _effort(budget, study, stopped_by, seed)
        record = _record(source, workers, space, study.trials, outcome, effort, validator, final)
        record = replace(record, notices=(*resolved.input_notices, *record.notices))
        record = reference.noted_in(record)
        if calibration := analysis.eight_bits.calibration_file(outcome.settings):
            record = replace(record, calibration_method=Calibration.read(calibration).method)
        plan = candidates.plan(candidates.folder(outcome.trial), outcome.settings)
        files = [
            *candidates.folder(outcome.trial).iterdir(),
            *validator.save_for_entry(outcome.settings),
            *winners_stand_ins(source, plan, workers, timeout_s),
            *filter(None, [calibration]),
        ]
        draft = slot.draft(record, files)
    raced = {outcome.trial, *(baseline.trial for baseline in outcome.baselines.values())}
    # A longer search would continue the tactic search on the survey's timing cache.
    candidates.keep_only(raced | {t.number for t in study.trials if t.origin == SURVEY})
    references.trim()
    return draft


def save_inputs(
    source: Source, resolved: Resolved, workers: WorkerGroup, progress: Progress
) -> ValidationSets:
    files, specs = workers.job_inputs, source.interface.model_inputs
    sets = ValidationSets(files.inputs, resolved.dataset, specs, source.request, progress)
    save_sets(files.timing_inputs, sets.for_engines.select(sets.timed))
    return sets


def _with_usable_precisions(
    resolved: Resolved, model: ModelInfo, analysis: Analysis, progress: Progress
) -> Request:
    """Drop the 8-bit precisions for which calibration finds no quantizable layer."""
    request, quantizable = resolved.request, resolved.offer.quantizable
    allowed = request.knobs.get(PRECISION, ())
    futile = [
        value
        for value in allowed
        if eight_bit_type(value) in quantizable
        and not analysis.eight_bits.can_quantize({PRECISION: value})
    ]
    if not futile:
        return request
    why = nothing_to_quantize(futile, resolved.offer, model)
    knobs = without_precisions(request.knobs, futile, why, "Allow a wider --precision too.")
    progress.notice(why)
    return replace(request, knobs=knobs)


def _effort(budget: Budget, study: Study, stopped_by: StopReason, seed: int) -> Effort:
    limits = budget.total_s(study.trials), budget.trial_limit
    return Effort(
        *limits, budget.spent_s, stopped_by, seed, study.use.building_s, study.use.timing_s
    )


def _record(
    source: Source,
    workers: WorkerGroup,
    space: Space,
    trials: list[Trial],
    outcome: Outcome,
    effort: Effort,
    validator: Validator,
    final: FinalCheck,
) -> Record:
    winner = next(trial for trial in trials if trial.number == outcome.trial)
    assert winner.accuracy
    return Record(
        created=now(),
        model=source.model,
        model_path=str(source.path),
        request=source.request,
        target=workers.facts.target,
        environment=workers.environment(),
        engine_file=workers.facts.engine_file,
        cache_file=workers.facts.cache_file,
        plugins=source.plugins,
        outcome=outcome,
        accuracy=winner.accuracy,
        evidence=validator.evidence(winner.settings, final),
        effort=effort,
        trials=tuple(replace(t, settings=without_unset(t.settings)) for t in trials),
        notices=(
            *final.notices,
            *shortfalls(space, trials, outcome, effort),
            *caveats(outcome.confirmation),
        ),
        task=final.task,
    )
