"""The nightly job for one model: verify its engine, or rebuild and decide on promotion."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path

from tacticopt.backends.matching import stored_plan
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Record
from tacticopt.core.records.serving import Goal
from tacticopt.frontends.objects import model_file
from tacticopt.nightly.manifest import ModelConfig
from tacticopt.nightly.promotion import (
    MOVED,
    Decision,
    PromotionCheck,
    narrowed_by,
    race_seconds,
    refiled,
)
from tacticopt.nightly.replanning import renew_plan
from tacticopt.nightly.results import ModelResult, Status
from tacticopt.nightly.staleness import assess
from tacticopt.store.entry import Entry
from tacticopt.store.leftovers import scratch_folder
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits, expected_trial_s
from tacticopt.tuning.cache_file import CacheFile
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.tuning.releases import Searched
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.tuning.validation.export_check import check_export
from tacticopt.workers.executors import DevicePool
from tacticopt.workers.machines import require_version

_SHORTEST_S = 1.0


class ModelJob:
    def __init__(
        self,
        config: ModelConfig,
        pool: DevicePool,
        store: Store,
        progress: Progress,
        clock: Callable[[], float],
    ) -> None:
        require_version(pool.target, config.require_tensorrt)
        found = model_file(config.path, config.options.keywords, store, progress)
        self._config = config = replace(config, options=replace(config.options, **found.changes))
        self._store = store
        self._clock = clock
        self._scratch_folders = ExitStack()
        # The search that this job ran last, whether or not its winner was stored.
        self._searched: Searched | None = None
        task = Task.of(found.path, config.options, pool, store, progress)
        if found.export:
            check_export(found.export, found.path, *task.uncut, progress)
        cache = CacheFile(config.timing_cache, progress) if config.timing_cache else None
        self._search = Search(
            task,
            pool,
            store,
            Budget(config.limits, clock),
            progress,
            seed=config.seed,
            timing_cache=cache,
        )
        self.found = assess(config.name, task.key, store, config.force)

    def close(self) -> None:
        self._scratch_folders.close()

    def forecast(self) -> ModelResult:
        """Say what `refresh` would do, without doing it. A dry run reports this result."""
        found, config = self.found, self._config
        if found.reason in ("unchanged", "rolled back"):
            return self._result("unchanged", "It would get a quick check.")
        if found.built:
            plan = "Its engine is built already, and would be judged for promotion."
        elif found.reason == "new weights" and found.champion:
            plan = "It would be built once, with the winning settings and timing cache."
            if found.champion.record.request.features.refit:
                plan = "Its engine would be refitted with the new weights."
        else:
            start = ", starting from the old winner" if found.ancestor else ""
            plan = f"It would be searched{start}."
        resolved = self._search.task.resolved
        is_lowered = resolved.offer.has_expert or narrowed_by(resolved.request)
        if is_lowered and not (config.options.inputs or config.allow_made_up_inputs):
            plan += " With no `inputs`, a winner of reduced precision would be held back."
        return self._result("stale", plan)

    def refresh(self, seconds: float | None) -> ModelResult:
        """Verify or rebuild the engine. `seconds` is this model's share of the total budget."""
        found, started = self.found, self._clock()
        if found.reason in ("unchanged", "rolled back"):
            is_sound, detail = self._quick_check()
            if is_sound:
                return self._result("unchanged" if found.reason == "unchanged" else "kept", detail)
            if found.reason == "rolled back":
                return replace(self._result("held", detail), exit_status=1)
            found = replace(found, reason="damaged", why=detail, champion=None, built=None)
            self.found = found
        limits = replace(self._config.limits, ceiling_s=self._less_a_race(seconds))
        if found.built:
            entry, decision = found.built, self._decide_on_stored(found.built)
        else:
            replays = found.reason == "new weights" and found.champion is not None
            entry, decision = self._search_for(
                limits, replays, found.reason in ("damaged", "forced")
            )
        if decision.is_too_slow and entry.record.effort.stopped_by == "replayed":
            self._search.progress.notice(
                "The replay is slower than its original, so a search follows."
            )
            left = self._less_a_race(None if seconds is None else seconds + started - self._clock())
            entry, decision = self._search_for(replace(limits, are_additional=True, ceiling_s=left))
        return self._carry_out(entry, decision)

    def improve(self, seconds: float | None) -> ModelResult:
        """Continue the search for `seconds`, or with None for the model's own budget or trials."""
        limits = replace(self._config.limits, are_additional=True)
        if built := self.found.built:
            searched = Searched.of(built)
            limits = replace(limits, reopens=bool(searched.notice()) or not searched.is_exhausted)
        if seconds is not None:
            limits = replace(limits, budget_s=seconds, trials=None)
        return self._carry_out(*self._search_for(limits))

    def replan(self, result: ModelResult, goal: Goal) -> ModelResult:
        """Give the engine of the night's result a serving plan for this goal."""
        assert result.entry
        entry = Entry.read(result.entry)
        entry.verify_engine()
        return renew_plan(result, entry, goal, self._search)

    def _search_for(
        self, limits: Limits, replays: bool = False, force: bool = False
    ) -> tuple[Entry, Decision]:
        ancestor, decisions = self.found.ancestor, []
        warm_start = WarmStart(ancestor.record.outcome.settings if ancestor else {})
        if (
            ancestor
            and ancestor.record.model.graph_sha256 == self._search.task.key.model.graph_sha256
        ):
            warm_start = replace(warm_start, recipe=ancestor.record.winner.recipe)
        if replays and ancestor:
            has_cache = self._search.task.resolved.offer.has_timing_cache
            warm_start = replace(
                warm_start, replays=True, cache=ancestor.cache if has_cache else None
            )
            warm_start = replace(warm_start, calibration_method=ancestor.record.calibration_method)
            if ancestor.record.request.features.refit:
                plugins = self._search.task.resolved.plugins
                plan = stored_plan(ancestor.folder, ancestor.record, plugins)
                warm_start = replace(warm_start, refittable=plan)

        def admit(draft: Entry) -> bool:
            self._searched = Searched.by(draft.record)
            decisions.append(self._promotion_check().decide(draft))
            return decisions[-1].status == "promoted" or self.found.reason == "damaged"

        budget = Budget(limits, self._clock)
        search = replace(
            self._search, budget=budget, force=force, warm_start=warm_start, admit=admit
        )
        result = search.run()
        entry = Entry(result.entry, result.record)
        if result.status == "tuned":
            if not decisions:
                self._searched = Searched.by(entry.record)
            if ancestor and entry.record.effort.stopped_by == "replayed" and not decisions:
                self._searched = replace(Searched.of(ancestor), is_exhausted=False)
            if self._searched:
                self._searched.note_for(entry)
        return entry, decisions[-1] if decisions else self._decide_on_stored(entry)

    def _decide_on_stored(self, entry: Entry) -> Decision:
        with self._guarded(entry):
            return self._promotion_check().decide(entry)

    def _quick_check(self) -> tuple[bool, str]:
        champion = self.found.champion
        if champion is None:
            return False, "The name has no intact engine here."
        self._search.progress.stage("Checking the stored engine")
        accuracy = self._promotion_check().accuracy(champion)
        verdict = "loads and is accurate" if accuracy.passed else "is no longer accurate"
        return accuracy.passed, f"The stored engine {verdict}: {accuracy}."

    def _carry_out(self, entry: Entry, decision: Decision) -> ModelResult:
        champion, naming = self.found.champion, self.found.naming
        result = replace(
            self._result(decision.status, decision.detail),
            speedup=decision.speedup,
            output_change=decision.output_change,
            scores=decision.scores,
            notices=decision.notices,
        )
        if decision.status != "promoted" and not decision.judged:
            return replace(result, exit_status=int(decision.status == "held"))
        with self._guarded(entry):
            if champion and decision.judged:
                searched = self._searched or Searched.of(entry)
                entry = refiled(champion, entry, decision.judged)
                searched.note_for(entry)
            # Drop a damaged champion from the history, so that no rollback returns to it.
            sound = naming if champion else replace(naming, reigns=naming.reigns[:-1])
            lost = self.found.score_lost if decision.score_lost is None else decision.score_lost
            moved = sound.leading_to(entry, lost)
            if not Names(self._store).swap(self._config.name, naming, moved):
                return replace(result, status="kept", detail=MOVED)
        changed = champion is None or champion.fingerprint != entry.fingerprint
        latency_ms = entry.record.outcome.median_ms
        return replace(result, changed=changed, entry=entry.folder, latency_ms=latency_ms)

    @contextmanager
    def _guarded(self, entry: Entry) -> Iterator[None]:
        """Hold the key's lock, which alone keeps `prune` from an entry that has no name yet."""
        with self._search.holding_key():
            entry.verify_engine()
            yield

    def _promotion_check(self) -> PromotionCheck:
        return PromotionCheck(self._config, self._search, self.found, self._scratch)

    def _scratch(self) -> Path:
        return self._scratch_folders.enter_context(scratch_folder(self._store, "judging"))

    def _less_a_race(self, seconds: float | None) -> float | None:
        """The seconds that remain after reserving time for the promotion race."""
        champion = self.found.champion
        if seconds is None:
            return None
        return max(_SHORTEST_S, seconds - (race_seconds(champion.record) if champion else 0.0))

    def _result(self, status: Status, detail: str) -> ModelResult:
        config, found, champion = self._config, self.found, self.found.champion
        folder = champion.folder if champion else None
        latency_ms = champion.record.outcome.median_ms if champion else None
        return ModelResult(
            config.name,
            config.path,
            self._search.pool.target,
            status,
            found.reason,
            found.why,
            detail,
            entry=folder,
            latency_ms=latency_ms,
            previous_entry=folder,
            previous_ms=latency_ms,
        )


def seconds_to_improve(record: Record) -> float:
    """The shortest time that allows one more trial, with its races."""
    return expected_trial_s(record.trials) + 3 * race_seconds(record)
