"""Setting up the parts of one search, and writing the record of its result."""

from dataclasses import replace

from tacticopt.backends.tensorrt.network_typing import is_strong
from tacticopt.backends.tensorrt.release import Release
from tacticopt.core.records.knobs import PRECISION, without_unset
from tacticopt.core.records.origins import SURVEY
from tacticopt.core.records.profiles import profiles_of
from tacticopt.core.records.recipe import Calibration, eight_bit_type
from tacticopt.core.records.record import Build, Effort, Outcome, Record, StopReason, now
from tacticopt.core.records.request import Request
from tacticopt.measure.disturbance import caveats
from tacticopt.request.restrictions import without_precisions
from tacticopt.store.entry import Entry
from tacticopt.store.slot import Slot
from tacticopt.tuning.budget import Budget
from tacticopt.tuning.eight_bit_notices import nothing_to_quantize
from tacticopt.tuning.evaluator import Evaluator
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.loop import Driver
from tacticopt.tuning.notices import shortfalls
from tacticopt.tuning.strategy.proposer import Proposer
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.tuning.study import Study, quiet_optuna
from tacticopt.tuning.validation.validator import FinalCheck
from tacticopt.workers.job_specs import RoutesJob
from tacticopt.workers.jobs import Jobs


def tune(
    evaluator: Evaluator, slot: Slot, earlier: Record | None, warm_start: WarmStart, seed: int
) -> Entry:
    """Run or resume the search in the slot, going on from `earlier`. Returns a draft."""
    workers, candidates, analysis = evaluator.workers, evaluator.candidates, evaluator.analysis
    offer, budget = evaluator.resolved.offer, evaluator.budget
    for notice in (*offer.notices, *evaluator.validator.notices):
        evaluator.progress.notice(notice)
    request = _with_usable_precisions(evaluator)
    job, timeout_s = RoutesJob(request), budget.timeout_s([])
    space = Space(
        offer, request, workers.call(Jobs.routes, job, timeout_s) if offer.has_routes else ()
    )
    with quiet_optuna():
        study = Study(slot.study, space)
        # After --force the study is new, and the stored winner's number means another trial.
        stored = earlier.winner.files if earlier else None
        champion = next((trial.number for trial in study.trials if trial.files == stored), None)
        finals = Finals(
            workers, candidates, budget, evaluator.progress, space, seed, champion, study.use
        )
        proposer = Proposer(space, analysis, seed, warm_start)
        outcome, final, stopped_by = Driver(evaluator, study, proposer, finals).run()
    effort = _effort(budget, study, stopped_by, seed)
    record = _record(evaluator, space, study, outcome, effort, final)
    if calibration := analysis.eight_bits.calibration_file(outcome.settings):
        record = replace(record, calibration_method=Calibration.read(calibration).method)
    build = earlier.build if earlier and outcome.trial == champion else build_of(record)
    record = replace(record, build=build)
    folder = candidates.folder(outcome.trial)
    files = [
        *folder.iterdir(),
        *evaluator.files_for_entry(candidates.plan(folder, outcome.settings)),
        *filter(None, [calibration]),
    ]
    draft = slot.draft(record, files)
    raced = {outcome.trial, *(baseline.trial for baseline in outcome.baselines.values())}
    # A longer search would continue the tactic search on the survey's timing cache.
    candidates.keep_only(raced | {t.number for t in study.trials if t.origin == SURVEY})
    evaluator.references.trim()
    return draft


def build_of(record: Record) -> Build:
    """How this tacticopt builds the record's winner."""
    settings, target = record.outcome.settings, record.target
    profiles = tuple(profiles_of(record.request, settings))
    if target.backend == "cpu":
        return Build(profiles)
    library = Release(target.backend, target.version)
    return Build(profiles, is_strong(library, settings), library.qdq_form)


def _with_usable_precisions(evaluator: Evaluator) -> Request:
    """Drop the 8-bit precisions for which calibration finds no quantizable layer."""
    resolved, analysis = evaluator.resolved, evaluator.analysis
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
    why = nothing_to_quantize(futile, resolved.offer, evaluator.source.model)
    knobs = without_precisions(request.knobs, futile, why, "Allow a wider --precision too.")
    evaluator.progress.notice(why)
    return replace(request, knobs=knobs)


def _effort(budget: Budget, study: Study, stopped_by: StopReason, seed: int) -> Effort:
    limits = budget.total_s(study.trials), budget.trial_limit
    return Effort(
        *limits, budget.spent_s, stopped_by, seed, study.use.building_s, study.use.timing_s
    )


def _record(
    evaluator: Evaluator,
    space: Space,
    study: Study,
    outcome: Outcome,
    effort: Effort,
    final: FinalCheck,
) -> Record:
    source, workers, trials = evaluator.source, evaluator.workers, study.trials
    winner = next(trial for trial in trials if trial.number == outcome.trial)
    assert winner.accuracy
    record = Record(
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
        evidence=evaluator.validator.evidence(winner.settings, final),
        effort=effort,
        trials=tuple(replace(t, settings=without_unset(t.settings)) for t in trials),
        notices=(
            *evaluator.resolved.input_notices,
            *final.notices,
            *shortfalls(space, trials, outcome, effort),
            *caveats(outcome.confirmation),
        ),
        task=final.task,
    )
    return evaluator.reference.noted_in(record)
