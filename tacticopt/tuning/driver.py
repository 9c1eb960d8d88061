"""The search loop: propose and try candidates until a limit is reached, then race the best."""

import math
from contextlib import suppress
from dataclasses import dataclass, field, replace

from tacticopt.accuracy.wandering import wanders
from tacticopt.core.errors import TacticoptError
from tacticopt.core.knobs import PRECISION, Settings, format_settings
from tacticopt.core.origins import REFIT, REPLAY, RUNNERS_UP, SPLICE, SURVEY
from tacticopt.core.progress import Progress
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.record import Outcome, StopReason, Trial
from tacticopt.core.units import counted, format_duration
from tacticopt.tuning.budget import Budget, expected_trial_s
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.notices import no_engine_error
from tacticopt.tuning.proposal import History, Proposal
from tacticopt.tuning.proposer import Proposer, spares_analysis
from tacticopt.tuning.space import Space
from tacticopt.tuning.study import Study
from tacticopt.tuning.trials import TrialRunner
from tacticopt.tuning.validation import FinalCheck, Validator
from tacticopt.workers.group import WorkerGroup

_PURPOSES = {
    REPLAY: "the earlier winner again",
    REFIT: "nothing: the earlier winner is refitted",
    SURVEY: "the leader again, to learn each layer's runners-up",
    RUNNERS_UP: "with each hot layer's next tactic",
    SPLICE: "with the tactics that ran best",
}


@dataclass(frozen=True)
class Driver:
    workers: WorkerGroup
    candidates: CandidateFiles
    budget: Budget
    progress: Progress
    space: Space
    study: Study
    proposer: Proposer
    runner: TrialRunner
    finals: Finals
    validator: Validator
    # By trial and settings, since a leader may be checked before its race as well as after.
    _passed: dict[tuple[int, str], FinalCheck] = field(default_factory=dict)

    @property
    def _trials(self) -> list[Trial]:
        return self.study.trials

    def run(self) -> tuple[Outcome, FinalCheck, StopReason]:
        self.budget.carry_over(self.study.spent_s, len(self._trials))
        if self._trials:
            self.progress.notice(
                f"Going on from {counted(len(self._trials), 'finished trial')} "
                f"and {format_duration(self.study.spent_s)} spent."
            )
        try:
            while True:
                stopped_by = self._try_candidates()
                if not (ranking := self.space.ranking(self.candidates.on_disk(self._trials))):
                    raise no_engine_error(self.space, self._trials, self.validator.advice)
                self.workers.stop_idle()
                # After one veto the next leader may well fail too, and is then not worth a race.
                leader = ranking[0].trial.number, self.space.settings_of(ranking[0])
                if self.study.vetoes and self._final_check(*leader).veto:
                    continue
                outcome = self.finals.run(self._trials)
                if not (final := self._final_check(outcome.trial, outcome.settings)).veto:
                    return outcome, final, stopped_by
        finally:
            with suppress(TacticoptError):
                self.study.save_spent(self.budget.spent_s)

    def _final_check(self, number: int, settings: Settings) -> FinalCheck:
        plan = self.candidates.plan(self.candidates.folder(number), settings)
        accuracy = next(trial.accuracy for trial in self._trials if trial.number == number)
        assert accuracy
        key, timeout_s = (number, format_settings(settings)), self.budget.timeout_s(self._trials)
        final = self._passed.get(key) or self.validator.final_check(
            plan, accuracy, self.budget.repeating_s, timeout_s
        )
        if final.veto:
            self.study.veto(number, final.veto)
            how = "hundreds of times" if wanders(final.veto) else "on all samples"
            self.progress.notice(
                f"Trial {number} is rejected, now that it has run {how}: {final.veto}."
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

    def _try_candidates(self) -> StopReason:
        candidates, budget, trials = self.candidates, self.budget, self._trials
        while True:
            on_disk = candidates.on_disk(trials)
            candidates.keep_only(self.finals.worth_keeping(on_disk) | self._foundations(on_disk))
            with self.workers.all_devices():
                with budget.preparing():
                    proposals, stopped_by = self._next_round(candidates.on_disk(trials))
                    self.runner.prepare(proposals)
                if not proposals:
                    return stopped_by
                what = "; ".join(self._describe(proposal) for proposal in proposals)
                self.progress.stage(f"Building {what}", budget.spent_s, budget.total_s(trials))
                seconds = self._seconds_for_trials(on_disk)
                is_whole = self.runner.run(proposals, seconds, budget.timeout_s(trials))
            self.study.save_spent(budget.spent_s)
            if not is_whole:
                return "budget"

    def _foundations(self, on_disk: list[Trial]) -> set[int]:
        """The trials whose timing caches the stages may build on."""
        if not self.space.offer.has_timing_cache:
            return set()
        knob = self.space.accuracy_knob.name
        repairable = [t for t in on_disk if t.recipe.tactics is None and t.status != "failed"]
        latest = {t.settings[knob]: t for t in repairable}
        surveys = [trial for trial in on_disk if trial.origin == SURVEY][-1:]
        in_repair = [t for t in latest.values() if _may_be_mended(t)]
        return {trial.number for trial in (*surveys, *in_repair)}

    def _seconds_for_trials(self, on_disk: list[Trial]) -> float:
        """Return the time left for trials, which is unlimited until there is an engine to store."""
        if not self.space.ranking(on_disk):
            return math.inf
        reserve = self.finals.reserve_s(on_disk, self.budget.total_s(self._trials))
        return self.budget.remaining_s(self._trials) - reserve

    def _next_round(self, on_disk: list[Trial]) -> tuple[list[Proposal], StopReason]:
        """Return the next round's proposals, and the reason why there are no more."""
        seconds = self._seconds_for_trials(on_disk)
        has_engine = bool(self.space.ranking(on_disk))
        proposals: list[Proposal] = []
        warm_start = self.proposer.warm_start
        origins = {trial.origin for trial in self._trials}
        if warm_start.replays and origins <= {REFIT, REPLAY}:
            if has_engine:
                return [], "replayed"
            for origin in (REFIT, REPLAY) if warm_start.refittable else (REPLAY,):
                if origin not in origins:
                    return [warm_start.proposal(self.space, origin)], "replayed"
        builds_left = min(
            seconds / (expected_trial_s(self._trials) or 1.0),
            self.budget.trials_left(self._trials),
        )
        # A refit that went wrong says nothing about its settings.
        telling = [t for t in self._trials if t.origin != REFIT or t.status == "passed"]
        history = History(self.space, telling, self.study.notes, builds_left)
        while len(proposals) < self.space.offer.parallel_builds * self.workers.device_count:
            proposal = self.proposer.propose(replace(history, pending=tuple(proposals)), on_disk)
            if proposal is None and not spares_analysis(history):
                return proposals, "exhausted"
            if proposal is None:
                return proposals, "budget" if self.budget.trials_left(
                    self._trials
                ) > 0 else "trials"
            is_baseline = proposal.origin in self.space.baselines
            if has_engine or proposals:
                if not is_baseline and self.budget.trials_left(self._trials) <= len(proposals):
                    return proposals, "trials"
                # A baseline is worth starting even if it may not finish in time.
                if seconds <= (0.0 if is_baseline else expected_trial_s(self._trials)):
                    return proposals, "budget"
            proposals.append(proposal)
        return proposals, "exhausted"

    def _describe(self, proposal: Proposal) -> str:
        if proposal.origin in self.space.baselines:
            return f"the {proposal.origin} baseline"
        if proposal.origin in _PURPOSES:
            return _PURPOSES[proposal.origin]
        if proposal.cache:
            return "on the given timing cache"
        start = self.space.start
        changes = {name: value for name, value in proposal.settings.items() if value != start[name]}
        settings = format_settings(changes) or "the starting settings"
        return ", ".join([settings, *proposal.recipe.in_short()])


def _may_be_mended(trial: Trial) -> bool:
    is_eight_bit = eight_bit_type(trial.settings.get(PRECISION))
    return bool(not trial.is_accurate or trial.recipe.fp32_nodes or is_eight_bit)
