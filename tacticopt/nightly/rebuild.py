"""Runs a manifest within one budget: device pools in parallel, and each pool's models in turn."""

import logging
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, replace
from datetime import date
from functools import partial

from tacticopt.core.errors import CorruptEntryError, MachineError, TacticoptError, disk_errors
from tacticopt.core.memory import memory_errors
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import now
from tacticopt.core.records.request import Target
from tacticopt.nightly.manifest import Manifest, ModelConfig
from tacticopt.nightly.model_job import ModelJob, seconds_to_improve
from tacticopt.nightly.promotion import MOVED, race_seconds
from tacticopt.nightly.replanning import goal_to_renew, with_plan
from tacticopt.nightly.results import ModelResult, Night
from tacticopt.store.entry import Entry, intact_plan
from tacticopt.store.exports import stale_exports
from tacticopt.store.store import Store
from tacticopt.tuning.releases import Searched
from tacticopt.workers.executors import DevicePool
from tacticopt.workers.machines import Machines

_log = logging.getLogger("tacticopt")
_JOIN_S = 0.2


@dataclass(frozen=True)
class Rebuild:
    manifest: Manifest
    store: Store
    # Makes a `Progress` from the label of a model and pool.
    progress_of: Callable[[str], Progress]
    dry_run: bool = False
    improve: bool = False
    clock: Callable[[], float] = time.monotonic
    today: Callable[[], date] = date.today

    def run(self) -> Night:
        started, origin, configs = now(), self.clock(), self.manifest.configs
        groups: dict[Machines, list[ModelConfig]] = {}
        for config in configs:
            groups.setdefault(replace(config.machines, gpu_types=()), []).append(config)
        results: list[ModelResult] = []
        configs_left = len(configs)
        for machines, group in groups.items():
            deadline = None
            if budget_s := self.manifest.budget_s:
                left_s = origin + budget_s - self.clock()
                deadline = self.clock() + left_s * len(group) / configs_left
            results += self._on_machines(machines, group, deadline)
            configs_left -= len(group)
        places = {config.name: place for place, config in enumerate(configs)}
        return Night(
            self.manifest.path,
            self.store.root,
            started,
            self.clock() - origin,
            self.dry_run,
            changed=any(result.changed for result in results),
            exit_status=max(result.exit_status for result in results),
            models=tuple(sorted(results, key=lambda r: (places[r.name], str(r.target)))),
        )

    def _on_machines(
        self, machines: Machines, configs: Sequence[ModelConfig], deadline: float | None
    ) -> list[ModelResult]:
        with ExitStack() as opened:
            try:
                pools = opened.enter_context(machines.pools(self.progress_of("")))
                if machines.backend != "cpu" and pools[0].target.backend == "cpu":
                    raise MachineError(
                        "This machine has no NVIDIA GPU.",
                        "Start a container with --gpus all. To tune for the processor, say so "
                        'with --backend cpu, or backend = "cpu" in the manifest.',
                    )
            except TacticoptError as error:
                return [_failure(config, None, error) for config in configs]
            results = [_failure(c, None, e) for c in configs for e in c.machines.missing(pools)]

            def work_on(pool: DevicePool) -> None:
                own = [config for config in configs if config.machines.wants(pool.target)]
                label = f" on {pool.target.device}" if len(pools) > 1 else ""
                results.extend(_PoolQueue(self, pool, own, deadline, label).run())

            _side_by_side([partial(work_on, pool) for pool in pools])
            return results


class _PoolQueue:
    """The models of one pool."""

    def __init__(
        self,
        job: Rebuild,
        pool: DevicePool,
        configs: Sequence[ModelConfig],
        deadline: float | None,
        label: str,
    ) -> None:
        self._job = job
        self._pool = pool
        self._configs = configs
        self._deadline = deadline
        self._label = label

    def run(self) -> list[ModelResult]:
        results = {
            config.name: self._attempt(config, ModelJob.forecast) for config in self._configs
        }
        if self._job.dry_run:
            return [self._finish(config, results[config.name]) for config in self._configs]
        # The quick checks first, so that the builds share what time is really left.
        for status in ("unchanged", "stale"):
            due = [config for config in self._configs if results[config.name].status == status]
            for done, config in enumerate(due):
                refresh = partial(ModelJob.refresh, seconds=self._share(len(due) - done))
                results[config.name] = self._attempt(config, refresh)
        if self._job.improve:
            self._improve(results)
        return [self._finish(config, results[config.name]) for config in self._configs]

    def _finish(self, config: ModelConfig, result: ModelResult) -> ModelResult:
        """Renew the serving plan, once for the night's last engine, and find stale exports."""
        store, goal = self._job.store, None
        if result.entry and result.status != "failed" and not intact_plan(result.entry):
            with suppress(TacticoptError, OSError):
                goal = goal_to_renew(store, config.name, self._pool.target)
        if goal and self._job.dry_run:
            result = replace(result, detail=f"{result.detail} Its serving plan would be renewed.")
        elif goal:
            later = self._attempt(config, partial(ModelJob.replan, result=result, goal=goal))
            if later.status == "failed":
                # The name has moved all the same, which the result must still say.
                detail = f"{result.detail} Its serving plan could not be renewed. {later.detail}"
                status = max(result.exit_status, later.exit_status)
                later = replace(result, detail=detail, exit_status=status, seconds=later.seconds)
            result = replace(later, seconds=result.seconds + later.seconds)
        if result.entry and result.reason != "rolled back":
            with suppress(TacticoptError, OSError):
                if notice := Searched.of(Entry.read(result.entry)).notice():
                    result = replace(result, notices=(*result.notices, notice))
        stale = stale_exports(store, [config.name])
        return replace(with_plan(result), stale_exports=tuple(stale))

    def _improve(self, results: dict[str, ModelResult]) -> None:
        due = []
        for config in self._configs:
            result = results[config.name]
            if result.entry and _may_improve(result, self._deadline):
                # An entry that was pruned meanwhile is for the next night's check to report.
                with suppress(CorruptEntryError):
                    due.append((config, Entry.read(result.entry).record))
        # Rotate the order daily, so that a budget too small for all models starves none.
        turn = self._job.today().toordinal() % max(1, len(due))
        for done, (config, record) in enumerate(due[turn:] + due[:turn]):
            seconds, needed_s = self._share(1), seconds_to_improve(record)
            if seconds is not None:
                if seconds < needed_s:
                    continue
                # Most of these searches find no challenger, so the promotion race is held back
                # from the night's remaining time, and not from every model's share.
                share_s = max(seconds / (len(due) - done), needed_s)
                seconds = min(share_s, seconds - race_seconds(record))
            later = self._attempt(
                replace(config, force=False), partial(ModelJob.improve, seconds=seconds)
            )
            results[config.name] = _combined(results[config.name], later)

    def _share(self, models: int) -> float | None:
        return None if self._deadline is None else (self._deadline - self._job.clock()) / models

    def _attempt(self, config: ModelConfig, step: Callable[[ModelJob], ModelResult]) -> ModelResult:
        """Run a step on a fresh `ModelJob`, since hours may have passed since the last step."""
        job, started = self._job, self._job.clock()
        progress = job.progress_of(config.name + self._label)
        try:
            with (
                disk_errors(),
                memory_errors(),
                closing(ModelJob(config, self._pool, job.store, progress, job.clock)) as model_job,
            ):
                result = step(model_job)
        except TacticoptError as error:
            result = _failure(config, self._pool.target, error)
        except Exception as error:
            # Even a bug in tacticopt must not stop the other models.
            _log.exception("%s failed", config.name)
            result = _failure(config, self._pool.target, MachineError(f"Unexpected: {error!r}"))
        return replace(result, seconds=job.clock() - started)


def _may_improve(result: ModelResult, deadline: float | None) -> bool:
    """Whether `--improve` applies. With no total budget, it skips models searched tonight."""
    if result.status == "kept":
        return result.speedup is not None and deadline is not None and result.detail != MOVED
    return result.status == "unchanged" or (result.status == "promoted" and deadline is not None)


def _combined(first: ModelResult, later: ModelResult) -> ModelResult:
    seconds = first.seconds + later.seconds
    if first.status == "promoted" and later.status == "kept":
        return replace(first, detail=f"{first.detail} {later.detail}", seconds=seconds)
    return replace(
        later,
        reason=first.reason,
        why=first.why,
        changed=first.changed or later.changed,
        entry=later.entry or first.entry,
        latency_ms=later.latency_ms or first.latency_ms,
        previous_entry=first.previous_entry,
        previous_ms=first.previous_ms,
        output_change=first.output_change,
        scores=first.scores,
        notices=(*first.notices, *later.notices),
        seconds=seconds,
    )


def _failure(config: ModelConfig, target: Target | None, error: TacticoptError) -> ModelResult:
    return ModelResult(
        config.name, config.path, target, "failed", detail=str(error), exit_status=error.exit_status
    )


def _side_by_side(works: Sequence[Callable[[], None]]) -> None:
    """Run in parallel: the first on this thread, where interrupts arrive, the rest on daemons."""
    errors: list[BaseException] = []

    def guarded(work: Callable[[], None]) -> None:
        try:
            work()
        except BaseException as error:
            errors.append(error)

    threads = [threading.Thread(target=guarded, args=(work,), daemon=True) for work in works[1:]]
    for thread in threads:
        thread.start()
    works[0]()
    for thread in threads:
        while thread.is_alive():
            thread.join(_JOIN_S)
    if errors:
        raise errors[0]
