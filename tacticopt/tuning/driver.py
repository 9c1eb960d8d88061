"""The search itself: propose and try until a limit is reached, then race and store."""

import math
from contextlib import suppress

from tacticopt.core.errors import NoAccurateEngineError, TacticoptError
from tacticopt.core.knobs import format_settings
from tacticopt.core.record import Effort, Outcome, Record, StopReason, Trial, now
from tacticopt.core.units import counted, format_duration
from tacticopt.measure.disturbance import caveats
from tacticopt.measure.race import LOADS
from tacticopt.store.entry import Entry
from tacticopt.tuning.budget import expected_trial_s
from tacticopt.tuning.examiner import Examiner
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.head_start import REPLAY, HeadStart
from tacticopt.tuning.options import Resolved
from tacticopt.tuning.proposer import Proposal, Proposer
from tacticopt.tuning.space import Space
from tacticopt.tuning.study import Study, quiet_optuna
from tacticopt.tuning.wave import Wave
from tacticopt.tuning.workshop import Workshop


def tune(
    shop: Workshop, resolved: Resolved, seed: int, earlier: Entry | None, head_start: HeadStart
) -> Entry:
    """Run or resume the search in the workshop's slot, going on from `earlier`; return a draft."""
    with quiet_optuna():
        shop.progress.stage("Checking the model and computing its reference outputs")
        examiner = Examiner(shop, resolved.inputs)
        for notice in (*resolved.offer.notices, *examiner.notices):
            shop.progress.notice(notice)
        space = Space(resolved.offer, resolved.request)
        record = earlier.record if earlier else None
        return _Driver(shop, space, examiner, seed, record, head_start).run()


class _Driver:
    def __init__(
        self,
        shop: Workshop,
        space: Space,
        examiner: Examiner,
        seed: int,
        earlier: Record | None,
        head_start: HeadStart,
    ) -> None:
        self._head_start = head_start
        self._shop = shop
        self._budget = shop.budget
        self._space = space
        self._examiner = examiner
        self._seed = seed
        self._study = Study(shop.slot.study, space)
        self._trials = self._study.trials
        self._proposer = Proposer(space, seed, head_start)
        # After --force the study is new, and the stored winner's number means another trial.
        winners = (
            [t for t in earlier.trials if t.number == earlier.outcome.trial] if earlier else []
        )
        champion = next(
            (t.number for t in self._trials for w in winners if t.files == w.files), None
        )
        self._finals = Finals(shop, space, seed, champion)

    def run(self) -> Entry:
        shop = self._shop
        self._budget.carry_over(self._study.spent_s, len(self._trials))
        if self._trials:
            shop.progress.notice(
                f"Going on from {counted(len(self._trials), 'finished trial')} "
                f"and {format_duration(self._study.spent_s)} spent."
            )
        try:
            stopped_by = self._try_candidates()
            if not self._space.ranking(shop.on_disk(self._trials)):
                raise _no_engine_error(self._trials, self._space)
            shop.crew.stop_idle()
            entry = self._draft(self._finals.run(self._trials), stopped_by)
        finally:
            with suppress(TacticoptError):
                self._study.save_spent(self._budget.spent_s)
        baselines = entry.record.outcome.baselines.values()
        shop.keep_only({entry.record.outcome.trial, *(baseline.trial for baseline in baselines)})
        return entry

    def _try_candidates(self) -> StopReason:
        shop, trials = self._shop, self._trials
        wave = Wave(shop, self._study, self._space, self._examiner)
        while True:
            on_disk = shop.on_disk(trials)
            shop.keep_only(self._finals.worth_keeping(on_disk))
            with shop.crew.devices(shop.pool.stations):
                proposals, stopped_by = self._next_wave(shop.on_disk(trials))
                if not proposals:
                    return stopped_by
                what = "; ".join(self._describe(proposal) for proposal in proposals)
                shop.progress.stage(
                    f"Building {what}", self._budget.spent_s, self._budget.total_s(trials)
                )
                is_whole = wave.run(proposals, self._seconds_for_trials(on_disk))
            self._study.save_spent(self._budget.spent_s)
            if not is_whole:
                return "budget"

    def _seconds_for_trials(self, on_disk: list[Trial]) -> float:
        """No limit holds until there is an engine to store."""
        if not self._space.ranking(on_disk):
            return math.inf
        reserve = self._finals.reserve_s(on_disk, self._budget.total_s(self._trials))
        return self._budget.remaining_s(self._trials) - reserve

    def _next_wave(self, on_disk: list[Trial]) -> tuple[list[Proposal], StopReason]:
        """The next proposals, and why there are no more than these."""
        seconds = self._seconds_for_trials(on_disk)
        has_engine = bool(self._space.ranking(on_disk))
        proposals: list[Proposal] = []
        head_start = self._head_start
        if head_start.replays and all(trial.origin == REPLAY for trial in self._trials):
            if not self._trials:
                settings = self._space.nearest(head_start.settings)
                return [Proposal(settings, REPLAY, head_start.cache)], "replayed"
            if has_engine:
                return [], "replayed"
        while len(proposals) < self._space.offer.parallel_builds * len(self._shop.pool.stations):
            proposal = self._proposer.propose(self._trials, on_disk, proposals)
            if proposal is None:
                return proposals, "exhausted"
            is_baseline = proposal.origin in self._space.baselines
            if has_engine or proposals:
                if not is_baseline and self._budget.trials_left(self._trials) <= len(proposals):
                    return proposals, "trials"
                # A baseline is worth starting even if it may not finish in time.
                if seconds <= (0.0 if is_baseline else expected_trial_s(self._trials)):
                    return proposals, "budget"
            proposals.append(proposal)
        return proposals, "exhausted"

    def _describe(self, proposal: Proposal) -> str:
        if proposal.origin in self._space.baselines:
            return f"the {proposal.origin} baseline"
        if proposal.origin == REPLAY:
            return "the earlier winner again"
        if proposal.cache:
            return "on the given timing cache"
        start = self._space.start
        changes = {name: value for name, value in proposal.settings.items() if value != start[name]}
        return format_settings(changes) or "the starting settings"

    def _draft(self, outcome: Outcome, stopped_by: StopReason) -> Entry:
        shop, facts, source = self._shop, self._shop.pool.facts, self._shop.source
        winner = next(trial for trial in self._trials if trial.number == outcome.trial)
        assert winner.accuracy
        budget = self._budget
        effort = Effort(
            budget.total_s(self._trials),
            budget.trial_limit,
            budget.spent_s,
            stopped_by,
            self._seed,
        )
        record = Record(
            created=now(),
            model=source.model,
            model_path=str(source.path),
            request=source.request,
            target=facts.target,
            environment=shop.pool.ask(lambda station: station.environment()),
            engine_file=facts.engine_file,
            cache_file=facts.cache_file,
            plugins=source.plugins,
            outcome=outcome,
            accuracy=winner.accuracy,
            evidence=self._examiner.evidence,
            effort=effort,
            trials=tuple(self._trials),
            notices=(*self._shortfalls(outcome, effort), *caveats(outcome.confirmation)),
        )
        files = [*shop.folder(winner.number).iterdir(), *self._examiner.save_for_entry()]
        return shop.slot.draft(record, files)

    def _shortfalls(self, outcome: Outcome, effort: Effort) -> list[str]:
        notes = []
        is_replay = effort.stopped_by == "replayed"
        if is_replay:
            notes.append("It replays the winner for this graph's earlier weights, with no search.")
        for name, settings in self._space.baselines.items():
            if name not in outcome.baselines and not is_replay:
                failures = [t.failure for t in self._trials if t.settings == settings and t.failure]
                why = f"it failed. {failures[-1]}" if failures else "the budget ran out first."
                notes.append(f"There is no {name} baseline to compare with: {why}")
        searched = sum(trial.origin not in self._space.baselines for trial in self._trials)
        if effort.budget_s and effort.stopped_by == "budget" and not searched:
            enough = effort.spent_s + 10 * expected_trial_s(self._trials)
            notes.append(
                f"The budget of {format_duration(effort.budget_s)} was too small to search. "
                "The stored engine is accurate; to look for a faster one, run again with "
                f"--budget {format_duration(10 * math.ceil(enough / 10))}."
            )
        if outcome.confirmation.loads < LOADS:
            notes.append(
                f"Time allowed {outcome.confirmation.loads} loads of each engine, not {LOADS}, "
                "so the intervals are wide. A larger --budget narrows them."
            )
        return notes


def _no_engine_error(trials: list[Trial], space: Space) -> NoAccurateEngineError:
    """One line for each different reason."""
    knob = space.accuracy_knob.name
    reasons = {
        (trial.settings[knob], trial.failure): (
            f"  {knob}={trial.settings[knob]}: {trial.failure or trial.accuracy}"
        )
        for trial in trials
        if trial.status != "passed"
    }
    errors = [t.accuracy.worst.error for t in trials if t.accuracy and space.allows(t.settings)]
    cure = "Mend the cause above, then run again with --force."
    if errors:
        cure = "Allow a wider --precision, give real --inputs, or choose another --gate."
        if math.isfinite(min(errors)):
            cure += f" If the error is acceptable, add --tolerance {1.5 * min(errors):.1e}."
    headline = "No allowed candidate was accurate enough:" if errors else "Every candidate failed:"
    return NoAccurateEngineError("\n".join([headline, *reasons.values()]), cure)
