"""One search: try candidates until a limit is reached, race the best, and write the record."""

import math
from contextlib import suppress
from dataclasses import replace

from tacticopt.backends.tensorrt.library import Release
from tacticopt.backends.tensorrt.network_typing import is_strong
from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.knobs import (
    BUCKETS,
    PRECISION,
    Settings,
    format_settings,
    without_unset,
)
from tacticopt.core.records.profiles import profiles_of, with_buckets
from tacticopt.core.records.recipe import NO_RECIPE, Calibration, quantized_type
from tacticopt.core.records.record import (
    DEFAULT,
    REFIT,
    SURVEY,
    TRACE,
    Build,
    Effort,
    Outcome,
    Record,
    StopReason,
    Trial,
    now,
    wanders,
)
from tacticopt.core.records.request import Request
from tacticopt.core.text import counted, format_duration
from tacticopt.measure.race import caveats
from tacticopt.request.restrictions import without_precisions
from tacticopt.store.entry import Entry
from tacticopt.store.store import Slot
from tacticopt.tuning.budget import Budget, expected_trial_s, searched
from tacticopt.tuning.evaluator import Evaluator
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.finishing import Finishing
from tacticopt.tuning.notices import no_engine_error, nothing_to_quantize, shortfalls
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.proposer import Proposer, spares_analysis
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.tuning.study import Study, quiet_optuna
from tacticopt.tuning.validation.validator import FinalCheck
from tacticopt.workers.job_specs import RoutesJob
from tacticopt.workers.jobs import Jobs
from tacticopt.workers.plugin_probe import has_python_plugins_inside


class SearchLoop:
    def __init__(
        self,
        evaluator: Evaluator,
        study: Study,
        proposer: Proposer,
        finals: Finals,
        finishing: Finishing,
    ) -> None:
        self.finishing = finishing
        self.evaluator, self.study, self.proposer, self.finals = evaluator, study, proposer, finals
        self.space, self.candidates = proposer.space, evaluator.candidates
        self.budget, self.progress = evaluator.budget, evaluator.progress
        # By trial and settings, since a leader may be checked before its race as well as after.
        self._passed: dict[tuple[int, str], FinalCheck] = {}
        self._has_forecast = False
        self._notices: list[str] = []

    @property
    def _trials(self) -> list[Trial]:
        return self.study.trials

    def run(self) -> tuple[Outcome, FinalCheck, StopReason]:
        self.budget.carry_over(self.study.spent_s, len(searched(self._trials)))
        if self._trials:
            self.progress.notice(
                f"Going on from {counted(len(self._trials), 'finished trial')} "
                f"and {format_duration(self.study.spent_s)} spent."
            )
        self.progress.searching(self.space.baselines[DEFAULT])
        try:
            self.finishing.check()
            while True:
                stopped_by = self._try_candidates()
                self._finish_leader()
                on_disk = self.candidates.on_disk(self._trials)
                if not (ranking := self.space.ranking(on_disk)):
                    raise no_engine_error(self.space, self._trials, self.evaluator.validator.advice)
                self.finishing.check_outcome(on_disk)
                self.evaluator.workers.stop_idle()
                # After one veto the next leader may well fail too, and is then not worth a race.
                leader = ranking[0].trial.number, self.space.settings_of(ranking[0])
                if self.study.vetoes and self._final_check(*leader).veto:
                    continue
                outcome = self.finals.run(self._trials)
                if not (final := self._final_check(outcome.trial, outcome.settings)).veto:
                    notices = (*final.notices, *self._notices, *self.finishing.notices())
                    return outcome, replace(final, notices=notices), stopped_by
        finally:
            with suppress(TacticoptError):
                self.study.save_spent(self.budget.spent_s)

    def _final_check(self, number: int, settings: Settings) -> FinalCheck:
        plan = self.candidates.launched(number, settings, self.study.traffic)
        trial = next(trial for trial in self._trials if trial.number == number)
        accuracy = trial.accuracy
        assert accuracy
        if plan.packed_by and (exported := self._exported_check(trial)).veto:
            return exported
        key, timeout_s = (number, format_settings(settings)), self.budget.timeout_s(self._trials)
        final = self._passed.get(key) or self.evaluator.validator.final_check(
            plan, accuracy, self.budget.repeating_s, timeout_s, self.study.calls
        )
        is_padded = plan.buckets and not plan.packed_by
        if final.veto and is_padded and not self.space.needs_buckets:
            unpadded = self._final_check(number, settings | {BUCKETS: False})
            if not unpadded.veto:
                # The engine is right and its buckets are not, so the race is run again without.
                self.space.give_up_buckets()
                self._notices.append(f"No buckets are used, since with them {final.veto}.")
            return final
        if final.veto:
            self.study.veto(number, final.veto)
            how = "hundreds of times" if wanders(final.veto) else "on all samples"
            hint = " It may pass without --set buckets=on." if is_padded else ""
            self.progress.notice(
                f"Trial {number} is rejected, now that it has run {how}: {final.veto}.{hint}"
            )
            return final
        self._passed[key] = final
        if ruled_out := sum(not wanders(each) for each in self.study.vetoes.values()):
            notice = (
                f"The held-out samples ruled out {counted(ruled_out, 'engine')} "
                "before this one, so its figure may be slightly too good."
            )
            return replace(final, notices=(*final.notices, notice))
        return final

    def _exported_check(self, packed: Trial) -> FinalCheck:
        """The plain engine beside a packed one is stored too, and other runtimes are given it."""
        assert packed.finishes is not None
        is_kept = packed.finishes in (t.number for t in self.candidates.on_disk(self._trials))
        settings = self.space.settings_of(self.space.unpadded(packed))
        return self._final_check(packed.finishes if is_kept else packed.number, settings)

    def _finish_leader(self) -> None:
        budget, trials, finishing = self.budget, self._trials, self.finishing
        while proposal := finishing.propose(self.candidates.on_disk(trials)):
            self.evaluator.prepare([proposal])
            with self.evaluator.holding_devices():
                what = f"Building {proposal.purpose}"
                self.progress.stage(what, budget.spent_s, budget.total_s(trials))
                seconds = math.inf if finishing.is_needed() else budget.remaining_s(trials)
                if not self.evaluator.evaluate([proposal], self.space, self.study, seconds):
                    return
            self.study.save_spent(budget.spent_s)

    def _try_candidates(self) -> StopReason:
        candidates, budget, trials = self.candidates, self.budget, self._trials
        while True:
            on_disk = candidates.on_disk(trials)
            kept = self.finals.worth_keeping(on_disk) | self._foundations(searched(on_disk))
            leader = self.finishing.leader(on_disk)
            candidates.keep_only(kept | ({leader.number} if leader else set()))
            with self.evaluator.workers.host_work(), budget.preparing():
                proposals, stopped_by = self._next_round(candidates.on_disk(trials))
                self.evaluator.prepare(proposals)
            self.study.use.forms_s += self.evaluator.forms.take_seconds()
            if not proposals:
                return stopped_by
            with self.evaluator.holding_devices():
                if not self._has_forecast and (forecast := budget.forecast(trials)):
                    self._has_forecast = True
                    self.progress.forecast(forecast)
                what = "; ".join(proposal.describe(self.space) for proposal in proposals)
                self.progress.stage(f"Building {what}", budget.spent_s, budget.total_s(trials))
                seconds = self._seconds_for_trials(on_disk)
                finished = self.evaluator.evaluate(proposals, self.space, self.study, seconds)
            self.study.save_spent(budget.spent_s)
            if len(finished) < len(proposals):
                return "budget"

    def _foundations(self, on_disk: list[Trial]) -> set[int]:
        """The trials whose timing caches the stages may build on."""
        if not self.space.offer.has_timing_cache:
            return set()
        knob = self.space.accuracy_knob.name
        repairable = [t for t in on_disk if t.recipe.tactics is None and t.screening_ms]
        latest = {t.settings[knob]: t for t in repairable}
        surveys = [trial for trial in on_disk if trial.origin == SURVEY][-1:]
        in_repair = [t for t in latest.values() if _may_be_mended(t)]
        return {trial.number for trial in (*surveys, *in_repair)}

    def _seconds_for_trials(self, on_disk: list[Trial]) -> float:
        """Return the time left for trials, which is unlimited until there is an engine to store."""
        if not self.space.ranking(on_disk):
            return math.inf
        reserve = self.finals.reserve_s(on_disk, self.budget.total_s(self._trials))
        reserve += self.finishing.reserve_s(self._trials)
        return self.budget.remaining_s(self._trials) - reserve

    def _next_round(self, on_disk: list[Trial]) -> tuple[list[Proposal], StopReason]:
        """Return the next round's proposals, and the reason why there are no more."""
        seconds = self._seconds_for_trials(on_disk)
        has_engine = bool(self.space.ranking(on_disk))
        candidates = searched(self._trials)
        if (replays := self.proposer.replay.next_round(candidates, has_engine)) is not None:
            return replays, "replayed"
        proposals: list[Proposal] = []
        builds_left = min(
            seconds / (expected_trial_s(self._trials) or 1.0),
            self.budget.trials_left(self._trials),
        )
        # A refit that went wrong says nothing about its settings.
        telling = [t for t in candidates if t.origin != REFIT or t.status == "passed"]
        traces = [trial for trial in telling if trial.origin == TRACE]
        telling = [trial for trial in telling if trial.origin != TRACE]
        history = History(self.space, telling, self.study.notes, builds_left, traces=traces)
        while (
            len(proposals) < self.space.offer.parallel_builds * self.evaluator.workers.device_count
        ):
            proposal = self.proposer.propose(replace(history, pending=tuple(proposals)), on_disk)
            if proposal is None and not spares_analysis(history):
                return proposals, "exhausted"
            if proposal is None:
                has_trials = self.budget.trials_left(self._trials) > 0
                return proposals, "budget" if has_trials else "trials"
            is_baseline = proposal.origin in self.space.baselines
            if has_engine or proposals:
                if not is_baseline and self.budget.trials_left(self._trials) <= len(proposals):
                    return proposals, "trials"
                # A baseline is worth starting even if it may not finish in time.
                if seconds <= (0.0 if is_baseline else expected_trial_s(self._trials)):
                    return proposals, "budget"
            proposals.append(proposal)
        return proposals, "exhausted"


def _may_be_mended(trial: Trial) -> bool:
    is_quantized = quantized_type(trial.settings.get(PRECISION))
    return bool(not trial.is_accurate or trial.recipe.repair != NO_RECIPE or is_quantized)


def tune(
    evaluator: Evaluator, slot: Slot, earlier: Record | None, warm_start: WarmStart, seed: int
) -> Entry:
    """Run or resume the search in the slot, going on from `earlier`. Returns a draft."""
    workers, candidates, analysis = evaluator.workers, evaluator.candidates, evaluator.analysis
    offer, budget = evaluator.resolved.offer, evaluator.budget
    for notice in offer.notices:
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
            workers, candidates, budget, evaluator.progress, space, seed, champion, study
        )
        proposer = Proposer(space, analysis, seed, warm_start)
        finishing = Finishing(evaluator, space, study, warm_start)
        loop = SearchLoop(evaluator, study, proposer, finals, finishing)
        outcome, final, stopped_by = loop.run()
    effort = _effort(budget, study, stopped_by, seed)
    own = next(trial for trial in study.trials if trial.number == outcome.trial)
    if layers := outcome.layers.get(outcome.lane):
        costed = {outcome.lane: evaluator.forms.with_costs(layers, own)}
        outcome = replace(outcome, layers=outcome.layers | costed)
    record = _record(evaluator, space, study, outcome, effort, final)
    if calibration := analysis.quantization.calibration_file(outcome.settings):
        record = replace(record, calibration_method=Calibration.read(calibration).method)
    build = earlier.build if earlier and outcome.trial == champion else build_of(record)
    launched = candidates.launched(outcome.trial, outcome.settings, study.traffic)
    are_inside = has_python_plugins_inside(workers, launched, budget.timeout_s(study.trials))
    record = replace(record, build=replace(build, has_python_plugins_inside=are_inside))
    folder = candidates.folder(outcome.trial)
    files = [
        *folder.iterdir(),
        *evaluator.files_for_entry(launched),
        *filter(None, [calibration]),
    ]
    draft = slot.draft(record, files)
    raced = {outcome.trial, *(baseline.trial for baseline in outcome.baselines.values())}
    # A longer search would continue the tactic search on the survey's timing cache.
    surveys = {trial.number for trial in study.trials if trial.origin == SURVEY}
    # It would also compare its trials with the plain leader.
    candidates.keep_only(raced | surveys | {own.number if own.finishes is None else own.finishes})
    evaluator.references.trim()
    return draft


def build_of(record: Record) -> Build:
    """How this tacticopt builds the record's winner."""
    settings, target = record.outcome.settings, record.target
    buckets = record.winner.recipe.profiles
    profiles = tuple(with_buckets(profiles_of(record.request, settings), buckets))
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
        if quantized_type(value) in quantizable
        and not analysis.quantization.can_quantize({PRECISION: value})
    ]
    if not futile:
        return request
    why = nothing_to_quantize(futile, resolved.offer, evaluator.source.model)
    knobs = without_precisions(request.knobs, futile, why, "Allow a wider --precision too.")
    evaluator.progress.notice(why)
    return replace(request, knobs=knobs)


def _effort(budget: Budget, study: Study, stopped_by: StopReason, seed: int) -> Effort:
    limits = budget.total_s(study.trials), budget.trial_limit
    return Effort(*limits, budget.spent_s, stopped_by, seed, **vars(study.use))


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
