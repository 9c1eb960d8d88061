"""Where an entry's shapes hold a plan back, and the shapes that would do better."""

from tacticopt.core.records.batching import why_unbatched
from tacticopt.core.records.record import Record
from tacticopt.core.records.serving import LARGEST_BATCH_WITH_GRAPHS, Advice, ServingPlan
from tacticopt.core.records.tensors import ShapeRange, accepted_range

_USUAL_BATCH = 32
# The last doubling of the batch must have added this much throughput for another to be advised.
_STILL_GAINING = 1.1
# Kernels that were chosen for a batch this many times larger or smaller are worth choosing again.
_FAR = 3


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
    if batch_limit <= 1:
        reason = "The engine takes one request at a time, though the model could take a batch."
        return Advice(reason, _with_batch(record, _USUAL_BATCH // 4, _USUAL_BATCH))
    if plan.max_batch == batch_limit < LARGEST_BATCH_WITH_GRAPHS and _wants_more(plan):
        reason = f"Throughput still grows at the engine's largest batch, {batch_limit}."
        return Advice(reason, _with_batch(record, 2 * batch_limit, 4 * batch_limit))
    usual = max(1, round(plan.runs[-1].mean_batch))
    if minds_optimum and all(max(usual / size, size / usual) >= _FAR for size in tuned):
        reason = f"Batches of about {usual} form, and the engine was tuned for {tuned[0]}."
        return Advice(reason, _with_batch(record, usual, batch_limit))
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
