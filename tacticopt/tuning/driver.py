"""The search itself: propose and try until a limit is reached, then race and store."""

import math
from contextlib import suppress
from dataclasses import replace

from tacticopt.core.errors import TacticoptError
from tacticopt.core.knobs import PRECISION, format_settings, without_unset
from tacticopt.core.origins import REPLAY, RUNNERS_UP, SPLICE, SURVEY
from tacticopt.core.recipe import eight_bit_type
from tacticopt.core.record import Effort, Outcome, Record, StopReason, Trial, now
from tacticopt.core.request import Request
from tacticopt.core.units import counted, format_duration
from tacticopt.measure.disturbance import caveats
from tacticopt.store.entry import Entry
from tacticopt.tuning.analysis import Analysis
from tacticopt.tuning.budget import expected_trial_s
from tacticopt.tuning.candidates import Workshop
from tacticopt.tuning.finals import Finals
from tacticopt.tuning.notices import no_engine_error, shortfalls
from tacticopt.tuning.proposal import History, Proposal
from tacticopt.tuning.proposer import Proposer
from tacticopt.tuning.request import Resolved
from tacticopt.tuning.restrictions import without_precisions
from tacticopt.tuning.space import Space
from tacticopt.tuning.study import Study, quiet_optuna
from tacticopt.tuning.trials import TrialRunner
from tacticopt.tuning.validation import Validator
from tacticopt.tuning.warm_start import WarmStart
from tacticopt.workers.jobs import Jobs

_PURPOSES = {
    REPLAY: "the earlier winner again",
    SURVEY: "the leader again, to learn each layer's runners-up",
    RUNNERS_UP: "with each hot layer's next tactic",
    SPLICE: "with the tactics that ran best",
}


def tune(
    shop: Workshop, resolved: Resolved, seed: int, earlier: Entry | None, warm_start: WarmStart
) -> Entry:
    """Run or resume the search in the workshop's slot, going on from `earlier`; return a draft."""
    with quiet_optuna():
        shop.progress.stage("Checking the model and computing its reference outputs")
        validator = Validator(shop, resolved.inputs)
        for notice in (*resolved.offer.notices, *validator.notices):
            shop.progress.notice(notice)
        analysis = Analysis(shop.source, validator.sets, resolved.inputs, shop.progress)
        offer, request = resolved.offer, _with_usable_precisions(resolved, analysis, shop)
        timeout_s = shop.budget.timeout_s([])
        routes = shop.workers.call(Jobs.routes, request, timeout_s) if offer.has_routes else ()
        space = Space(offer, request, routes)
        proposer = Proposer(space, analysis, seed, warm_start)
        record = earlier.record if earlier else None
        return _Driver(shop, space, validator, proposer, seed, record, warm_start).run()


def _with_usable_precisions(resolved: Resolved, analysis: Analysis, shop: Workshop) -> Request:
    """Calibrates if 8 bits are allowed, since only that shows whether a layer can take them."""
    request, quantizable = resolved.request, resolved.offer.quantizable
    allowed = request.knobs.get(PRECISION, ())
    futile = [
        value
        for value in allowed
        if (kinds := quantizable.get(eight_bit_type(value) or ""))
        and not analysis.calibration.of_kinds(kinds).sites
    ]
    if not futile:
        return request
    why = (
        f"Nothing in this model can be quantized to {', '.join(map(str, futile))}: that takes "
        "layers with constant weights, in a model that ONNX Runtime runs."
    )
    knobs = without_precisions(request.knobs, futile, why, "Allow a wider --precision too.")
    shop.progress.notice(why)
    return replace(request, knobs=knobs)


class _Driver:
    def __init__(
        self,
        shop: Workshop,
        space: Space,
        validator: Validator,
        proposer: Proposer,
        seed: int,
        earlier: Record | None,
        warm_start: WarmStart,
    ) -> None:
        self._warm_start = warm_start
        self._shop = shop
        self._budget = shop.budget
        self._space = space
        self._validator = validator
        self._seed = seed
        self._study = Study(shop.slot.study, space)
        self._trials = self._study.trials
        self._proposer = proposer
        # After --force the study is new, and the stored winner's number means another trial.
        stored = earlier.winner.files if earlier else None
        champion = next((t.number for t in self._trials if t.files == stored), None)
        self._finals = Finals(shop, space, seed, champion, self._study.use)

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
                raise no_engine_error(self._space, self._trials)
            shop.workers.stop_idle()
            entry = self._draft(self._finals.run(self._trials), stopped_by)
        finally:
            with suppress(TacticoptError):
                self._study.save_spent(self._budget.spent_s)
        baselines = entry.record.outcome.baselines.values()
        raced = {entry.record.outcome.trial, *(baseline.trial for baseline in baselines)}
        # A longer search would go on with the tactics, on their survey's timing cache.
        shop.keep_only(raced | {t.number for t in self._trials if t.origin == SURVEY})
        return entry

    def _try_candidates(self) -> StopReason:
        shop, trials = self._shop, self._trials
        runner = TrialRunner(shop, self._study, self._space, self._validator)
        while True:
            on_disk = shop.on_disk(trials)
            shop.keep_only(self._finals.worth_keeping(on_disk) | self._foundations(on_disk))
            with shop.workers.devices(shop.pool.executors):
                proposals, stopped_by = self._next_round(shop.on_disk(trials))
                if not proposals:
                    return stopped_by
                what = "; ".join(self._describe(proposal) for proposal in proposals)
                shop.progress.stage(
                    f"Building {what}", self._budget.spent_s, self._budget.total_s(trials)
                )
                is_whole = runner.run(proposals, self._seconds_for_trials(on_disk))
            self._study.save_spent(self._budget.spent_s)
            if not is_whole:
                return "budget"

    def _foundations(self, on_disk: list[Trial]) -> set[int]:
        """The trials whose timing caches the stages may build on."""
        if not self._space.offer.has_timing_cache:
            return set()
        knob = self._space.accuracy_knob.name
        mendable = [t for t in on_disk if t.recipe.tactics is None and t.status != "failed"]
        latest = {t.settings[knob]: t for t in mendable}
        surveys = [trial for trial in on_disk if trial.origin == SURVEY][-1:]
        in_repair = [t for t in latest.values() if _may_be_mended(t)]
        return {trial.number for trial in (*surveys, *in_repair)}

    def _seconds_for_trials(self, on_disk: list[Trial]) -> float:
        """No limit holds until there is an engine to store."""
        if not self._space.ranking(on_disk):
            return math.inf
        reserve = self._finals.reserve_s(on_disk, self._budget.total_s(self._trials))
        return self._budget.remaining_s(self._trials) - reserve

    def _next_round(self, on_disk: list[Trial]) -> tuple[list[Proposal], StopReason]:
        """The next proposals, and why there are no more than these."""
        seconds = self._seconds_for_trials(on_disk)
        has_engine = bool(self._space.ranking(on_disk))
        proposals: list[Proposal] = []
        warm_start = self._warm_start
        if warm_start.replays and all(trial.origin == REPLAY for trial in self._trials):
            if not self._trials:
                return [warm_start.proposal(self._space, REPLAY)], "replayed"
            if has_engine:
                return [], "replayed"
        builds_left = min(
            seconds / (expected_trial_s(self._trials) or 1.0),
            self._budget.trials_left(self._trials),
        )
        history = History(self._space, self._trials, self._study.notes, builds_left)
        while len(proposals) < self._space.offer.parallel_builds * len(self._shop.pool.executors):
            proposal = self._proposer.propose(history, on_disk, proposals)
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
        if proposal.origin in _PURPOSES:
            return _PURPOSES[proposal.origin]
        if proposal.cache:
            return "on the given timing cache"
        start = self._space.start
        changes = {name: value for name, value in proposal.settings.items() if value != start[name]}
        settings = format_settings(changes) or "the starting settings"
        return ", ".join([settings, *proposal.recipe.in_short()])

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
            self._study.use.building_s,
            self._study.use.timing_s,
        )
        missed = shortfalls(self._space, self._trials, outcome, effort)
        record = Record(
            created=now(),
            model=source.model,
            model_path=str(source.path),
            request=source.request,
            target=facts.target,
            environment=shop.pool.ask(lambda executor: executor.environment()),
            engine_file=facts.engine_file,
            cache_file=facts.cache_file,
            plugins=source.plugins,
            outcome=outcome,
            accuracy=winner.accuracy,
            evidence=self._validator.evidence(winner.settings),
            effort=effort,
            trials=tuple(replace(t, settings=without_unset(t.settings)) for t in self._trials),
            notices=(*missed, *caveats(outcome.confirmation)),
        )
        files = [
            *shop.folder(winner.number).iterdir(),
            *self._validator.save_for_entry(winner.settings),
        ]
        return shop.slot.draft(record, files)


def _may_be_mended(trial: Trial) -> bool:
    is_eight_bit = eight_bit_type(trial.settings.get(PRECISION))
    return bool(not trial.is_accurate or trial.recipe.fp32_nodes or is_eight_bit)
