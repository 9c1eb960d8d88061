"""Planning for a stored entry: the job on its device, its result, and advice on its shapes."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from tacticopt.backends.matching import exported_plan
from tacticopt.backends.protocol import Runtime
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.commands import spell_point
from tacticopt.core.records.knobs import CUDA_GRAPH
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Record
from tacticopt.core.records.request import Workload, heaviest
from tacticopt.core.records.serving import (
    LARGEST_BATCH,
    MOST_GRAPHS,
    Advice,
    Goal,
    ServerConfig,
    ServingPlan,
    has_batch_axis,
    lists_every_shape,
    loses_graph,
    max_batch_size,
    requests_in,
    why_unbatched,
)
from tacticopt.core.records.tensors import ShapeRange, TensorSpec, accepted_range
from tacticopt.core.records.traffic import Call
from tacticopt.core.text import counted, format_bytes, format_ms
from tacticopt.data.traffic import replay_of
from tacticopt.serving.mix import Mix
from tacticopt.serving.planner import Planned, Planner
from tacticopt.serving.testbed import Choices, DeviceTestbed, batch_sizes
from tacticopt.store.entry import INPUTS_FILE, Entry
from tacticopt.workers.job_specs import TimingJob
from tacticopt.workers.jobs import runtime_job

_USUAL_BATCH = 32
# The last doubling of the batch must have added this much throughput for another to be advised.
_STILL_GAINING = 1.1
# Kernels that were chosen for a batch this many times larger or smaller are worth choosing again.
_FAR = 3
# Where even a backlog gives batches below this mean size, the shapes are what holds a plan back.
_SMALL_BATCH = 2


class UnmetGoalError(TacticoptError):
    """No configuration meets the limit on latency or on memory."""

    def __init__(
        self, cause: str, cure: str, best_p99_ms: float | None = None, advice: Advice | None = None
    ) -> None:
        super().__init__(cause, cure)
        self.best_p99_ms = best_p99_ms
        self.advice = advice


@dataclass(frozen=True)
class PlanJob(TimingJob):
    goal: Goal
    budget_s: float
    choices: Choices
    is_batched: bool
    # The files of the timed input sets, with their weights, and of all that the entry keeps.
    timed: Path
    weights: tuple[float, ...]
    kept: Path
    specs: tuple[TensorSpec, ...]
    # A call for each shape of request, with that shape's share. Empty without traffic.
    calls: tuple[Call, ...]

    def testbed(self, runtime: Runtime, opened: ExitStack) -> DeviceTestbed:
        return DeviceTestbed(runtime, self.plan, self._requests(), self.is_batched, opened)

    def _requests(self) -> Workload:
        timed = list(zip(SavedSets(self.timed), self.weights, strict=False))
        if not self.calls:
            return [(heaviest(timed), 1.0)]
        return replay_of(self.calls, self.specs, timed, SavedSets(self.kept)).calls


@dataclass(frozen=True)
class PlanningResult:
    # None if not even one context fits in the memory.
    planned: Planned | None
    least_bytes: int


def run_plan_job(runtime: Runtime, job: PlanJob, progress: Progress) -> PlanningResult:
    """The caller holds the device's lock."""
    with ExitStack() as opened:
        testbed = job.testbed(runtime, opened)
        least_bytes = testbed.footprint.of(ServerConfig())
        if job.goal.max_memory is not None and least_bytes > job.goal.max_memory:
            return PlanningResult(None, least_bytes)
        planned = Planner(testbed, job.choices, job.goal, job.budget_s, progress).plan()
    if planned.plan:
        shapes = {name: array.shape for name, array in testbed.request.items()}
        planned = replace(planned, plan=replace(planned.plan, shapes=shapes))
    return PlanningResult(planned, least_bytes)


@runtime_job
def plan_in_worker(runtime: Runtime, job: PlanJob) -> PlanningResult:
    return run_plan_job(runtime, job, Progress())


class EntryPlanning:
    """What an entry allows a plan, and what a user should know about that."""

    def __init__(
        self, entry: Entry, goal: Goal, budget_s: float, plugins: Sequence[str] | None = None
    ) -> None:
        self._record = record = entry.record
        specs = record.interface.inputs
        self._batch_limit = max_batch_size(record, entry.checked_sets()[1])
        self._loses_graph = loses_graph(record, self._batch_limit)
        self._origin = origin = record.outcome.traffic.origin if record.outcome.traffic else None
        # A spread over the range says nothing of how many rows come at each of its other sizes.
        requests = requests_in(record.outcome.replayed, self._batch_limit > 0, origin != "range")
        fixed = {s.name: accepted_range(s, record.interface.shapes).opt for s in specs}
        self._mix = tuple(replace(each, shapes=fixed | each.shapes) for each, _ in requests)
        plan = exported_plan(entry.folder, record, plugins)
        is_listed = lists_every_shape(self._mix, origin)
        self._lacks_graphs = bool(plan.settings.get(CUDA_GRAPH)) and not is_listed
        if self._loses_graph or self._lacks_graphs:
            plan = replace(plan, settings={**plan.settings, CUDA_GRAPH: False})
        mix = Mix.of(self._mix)
        most = MOST_GRAPHS // len(mix) if plan.settings.get(CUDA_GRAPH) else LARGEST_BATCH
        points = [each.shapes for each in record.request.served]
        tuned = [shape[0] for point in points for shape in point.values() if self._batch_limit]
        choices = Choices(
            batch_sizes(mix.useful_batch(max(1, min(self._batch_limit, most))), tuned)
        )
        if record.target.backend == "cpu":
            choices = replace(choices, most_contexts=record.target.cores)
        self.job = PlanJob(
            plan,
            replace(goal, max_memory=goal.max_memory or record.request.max_memory),
            budget_s,
            choices,
            is_batched=self._batch_limit > 0,
            timed=entry.verified(entry.timing_inputs_file.name),
            weights=tuple(record.request.weights),
            kept=entry.verified(INPUTS_FILE),
            specs=specs,
            calls=tuple(Call(call.shapes, each.weight) for each, call in requests),
        )
        self._goal = goal

    def run(self, on_device: Callable[[PlanJob], PlanningResult]) -> ServingPlan:
        result = on_device(self.job)
        if result.planned is None:
            raise UnmetGoalError(
                f"One context for one request needs {format_bytes(result.least_bytes)}, "
                f"and the limit is {format_bytes(self.job.goal.max_memory or 0)}.",
                "Raise --max-memory, or search with --max-memory for a smaller engine.",
            )
        plan, best_ms = result.planned.plan, result.planned.best_p99_ms
        plan = plan and replace(plan, mix=self._mix, origin=self._origin)
        advice = advise(self._record, has_batch_axis(self._record), self._batch_limit, plan)
        if plan is None:
            raise self._unmet(best_ms, advice)
        notices = (*plan.notices, *self._notices(plan))
        return replace(plan, goal=self._goal, notices=notices, advice=advice)

    def _unmet(self, best_ms: float, advice: Advice | None) -> UnmetGoalError:
        limit_ms, best = self._goal.p99_ms, f"The best p99 is {format_ms(best_ms)} ms"
        if limit_ms is None:
            cause = f"No run kept up with its requests. {best}."
            return UnmetGoalError(cause, "Plan again on a quiet machine.", best_ms)
        cause = f"Nothing meets a p99 of {limit_ms:g} ms. {best}"
        if best_ms <= limit_ms:
            cause += ", but too many requests were late to be sure of it."
            return UnmetGoalError(cause, "Raise --p99, or plan again on a quiet machine.", best_ms)
        cure = "Raise --p99, or search for a faster engine."
        return UnmetGoalError(f"{cause}.", cure, best_ms, advice)

    def _notices(self, plan: ServingPlan) -> list[str]:
        record, notices, first = self._record, [], int(self.job.is_batched)
        ranges = record.interface.shapes.values()
        if plan.mix[1:] and plan.origin != "served":
            calls = counted(len(record.outcome.replayed), "call")
            notices.append(
                f"The requests' shapes are from a sample of {calls}. If over 1% of yours are "
                "larger than all of these, the p99 is higher."
            )
        elif not plan.mix[1:] and any(each.min[first:] != each.max[first:] for each in ranges):
            notices.append(
                f"The plan holds for requests of {spell_point(plan.shapes)}. Larger ones take "
                "longer, and Triton batches only requests of one shape."
            )
        if why := why_unbatched(record):
            notices.append(why)
        if self._loses_graph:
            notices.append("Triton cannot launch this engine's CUDA graph, so the plan has none.")
        elif self._lacks_graphs:
            notices.append(
                "Triton has CUDA graphs only for shapes that are listed beforehand, so the plan "
                "has none. To get them, have the clients pad to a few shapes, and search with "
                "those as --serve."
            )
        if self.job.choices.batch_sizes[-1] == plan.max_batch < self._batch_limit:
            notices.append(f"No batch above {plan.max_batch} was tried.")
        if record.target.backend == "cpu" and self.job.goal.max_memory:
            notices.append(
                "ONNX Runtime does not report its working memory, so --max-memory counts only "
                "each context's copy of the model, its inputs and its outputs."
            )
        return notices


def advise(
    record: Record, has_batch_axis: bool, batch_limit: int, plan: ServingPlan | None
) -> Advice | None:
    """Advice on a plan, or with None on a limit that nothing met."""
    if not has_batch_axis:
        return _on_the_model(record, plan)
    ranges = record.request.shapes
    least = max(each.min[0] for each in ranges.values())
    tuned = [max(each.opt[0] for each in profile.values()) for profile in record.build.profiles]
    if least > 1:
        most = max(each.max[0] for each in ranges.values())
        reason = f"The engine takes no fewer than {least} rows, so it cannot batch single requests."
        return Advice(reason, _with_batch(record, tuned[0] if plan else 1, most))
    # ONNX Runtime chooses no kernel by the optimum.
    minds_optimum = record.target.backend != "cpu"
    if plan is None:
        if minds_optimum and min(tuned) >= _FAR:
            reason = f"The engine was tuned for a batch of {min(tuned)}, and not for one request."
            return Advice(reason, _with_batch(record, 1, batch_limit))
        return None
    if not _is_rate_bound(plan):
        return None
    is_scattered = Mix.of(plan.mix).batches(LARGEST_BATCH).sum() > 1 / _SMALL_BATCH
    if batch_limit <= 1 and not is_scattered:
        reason = "The engine takes one request at a time, though the model could take a batch."
        return Advice(reason, _with_batch(record, _USUAL_BATCH // 4, _USUAL_BATCH))
    if 1 < plan.max_batch == batch_limit < MOST_GRAPHS and _wants_more(plan):
        reason = f"Throughput still grows at the engine's largest batch, {batch_limit}."
        return Advice(reason, _with_batch(record, 2 * batch_limit, 4 * batch_limit))
    usual = max(1, round(plan.runs[-1].mean_batch))
    if minds_optimum and all(max(usual / size, size / usual) >= _FAR for size in tuned):
        reason = f"Batches of about {usual} form, and the engine was tuned for {tuned[0]}."
        return Advice(reason, _with_batch(record, usual, batch_limit))
    if is_scattered:
        return Advice(
            f"Requests have {len(plan.mix)} shapes, and Triton joins only neighbours of one shape, "
            "so it forms hardly any batches. If the model gains from them, have the clients pad "
            "most requests to one shape, and search with the padded shapes as --serve."
        )
    return None


def _on_the_model(record: Record, plan: ServingPlan | None) -> Advice | None:
    if plan is None or not _is_rate_bound(plan) or why_unbatched(record):
        return None
    return Advice(
        "Requests cannot be batched, since the model's inputs and outputs share no open first "
        "dimension. Export it with a dynamic batch axis, and search with a range from 1."
    )


def _is_rate_bound(plan: ServingPlan) -> bool:
    """Whether more throughput would serve the goal. A light load gains nothing from batches."""
    capacity = max(each.rate_per_s for each in plan.service_times)
    return plan.goal.rate_per_s is None or plan.gpus > 1 or plan.rate_per_s > capacity / 2


def _wants_more(plan: ServingPlan) -> bool:
    """Whether a batch twice as large would carry more, and fit the limits."""
    goal = plan.goal
    times = {each.batch: each for each in plan.service_times if each.contexts == plan.contexts}
    full, half = times[plan.max_batch], times[max(b for b in times if 2 * b <= plan.max_batch)]
    # At worst a request waits for one batch and runs in the next.
    has_time = goal.p99_ms is None or 3 * full.ms < goal.p99_ms
    has_memory = goal.max_memory is None or 2 * plan.memory_bytes <= goal.max_memory
    return has_time and has_memory and full.rate_per_s > _STILL_GAINING * half.rate_per_s


def _with_batch(record: Record, opt: int, most: int) -> dict[str, ShapeRange]:
    ranges = {s.name: accepted_range(s, record.request.shapes) for s in record.model.inputs}
    return {
        name: ShapeRange((1, *each.min[1:]), (opt, *each.opt[1:]), (most, *each.max[1:]))
        for name, each in ranges.items()
    }
