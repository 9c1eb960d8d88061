"""Derives findings from measurements. Nothing here touches a device."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise
from statistics import median_low

from tacticopt.backends.host import usable_cores
from tacticopt.core.records.timing import Conditions, Overheads, Race
from tacticopt.core.text import format_duration, format_ms
from tacticopt.diagnose.findings import Finding
from tacticopt.measure.patterns import Change, Stalls, find_changes, find_modes, find_stalls
from tacticopt.measure.race import POWER_CAP, slowdowns
from tacticopt.measure.sampling import Series

# Stalls matter once they are this share of the time, and too many to be one hiccup.
_STALLED_SHARE = 0.15
_FEWEST_STALLS = 5
_IDLE_PENALTY = 1.10
_LAUNCH_BOUND = 0.7
_GRAPH_GAIN = 1.10
_BUSY_SHARE = 0.25
_CROWDED = 0.75
_NO_STALLS = Stalls(0, 0.0, 0.0)


@dataclass(frozen=True)
class Observation:
    is_gpu: bool
    is_graph: bool
    # The median of launches one after another, and the mean of launches queued ahead.
    steady_ms: float
    queued_ms: float
    overheads: Overheads
    graph_ms: float | None = None
    series: Series | None = None
    # The processor time that others took meanwhile, in cores.
    busy_cores: float | None = None
    interval_ms: float | None = None
    paced_ms: float | None = None


def diagnose(seen: Observation, race: Race | None = None) -> list[Finding]:
    readings = [reading for _, reading in seen.series.readings] if seen.series else []
    readings += race.conditions if race else ()
    changes = find_changes(seen.series) if seen.series else []
    late, waiting = find_stalls(seen.series, changes) if seen.series else (_NO_STALLS, _NO_STALLS)
    # A preempted thread waits too, so on a busy host a wait is not blamed on the GPU.
    is_crowded = (seen.busy_cores or 0.0) >= _CROWDED * usable_cores() or _matters(late)
    if not seen.is_gpu or (is_crowded and not any(reading.neighbours for reading in readings)):
        late, waiting = late + waiting, _NO_STALLS
    return [
        *(_over_time(seen.series, changes, seen) if seen.series else ()),
        *(_shared_gpu(readings, waiting) if seen.is_gpu else ()),
        *_throttled(readings),
        *_busy_host(seen, late),
        *_idle_gaps(seen),
        *_launch_costs(seen),
    ]


def unknown_telemetry(reading: Conditions) -> tuple[str, ...]:
    parts = {
        "clocks": reading.clock_mhz,
        "throttle reasons": reading.throttle,
        "other processes": reading.neighbours,
        "temperature": reading.temperature_c,
    }
    return tuple(name for name, value in parts.items() if value is None)


def _over_time(series: Series, changes: list[Change], seen: Observation) -> Iterator[Finding]:
    """Findings for steps, drift and bimodal latency.

    The penalty for idling between launches varies, so a change below that penalty is ignored unless
    the telemetry changed too.
    """
    idle_cost_ms = _idle_cost_ms(seen)
    bounds = [0.0, *(change.start_s for change in changes), math.inf]
    stretches = [series.between(start, end) for start, end in pairwise(bounds)]
    for change, (before, after) in zip(changes, pairwise(stretches), strict=True):
        if change.kind == "drift":
            end_s = float(series.at_s[-1])
            before, after = series.between(0, end_s / 5), series.between(end_s * 0.8, math.inf)
        has_cause = any(_telemetry_moves(_typical(before), _typical(after)))
        if has_cause or abs(change.after_ms - change.before_ms) > idle_cost_ms:
            yield _change_finding(change, before, after, seen.is_gpu)
    is_drifting = any(change.kind == "drift" for change in changes)
    longest = max(stretches, key=lambda stretch: len(stretch.at_s))
    modes = None if is_drifting else find_modes(longest)
    if modes and modes.slow_ms - modes.fast_ms > idle_cost_ms:
        yield Finding(
            "two-modes",
            f"Launches take either {format_ms(modes.fast_ms)} or {format_ms(modes.slow_ms)} ms, "
            f"the slower {modes.slow_share:.0%} of the time, "
            f"from {format_duration(modes.start_s)} on; {_telemetry_range(longest)}.",
            "Look for something that takes turns with the engine, such as another process, "
            "a display or a clock that flips; --samples saves every launch to line up with it.",
            modes.start_s,
        )


def _change_finding(change: Change, before: Series, after: Series, is_gpu: bool) -> Finding:
    old, new = _typical(before), _typical(after)
    moves = list(_telemetry_moves(old, new))
    slower = change.after_ms > change.before_ms
    levels = f"from {format_ms(change.before_ms)} to {format_ms(change.after_ms)} ms"
    when = format_duration(change.start_s)
    figure = f"{change.figure} {'wait for an answer' if change.is_round_trip else 'latency'}"
    what = (
        f"At {when} the {figure} stepped {'up' if slower else 'down'} {levels}"
        if change.kind == "step"
        else f"From {when} on the {figure} drifted {'up' if slower else 'down'} {levels}"
    )
    if moves:
        meanwhile = "meanwhile " + " and ".join(moves)
    else:
        meanwhile = "no telemetry can be read here" if new == Conditions() else "the telemetry held"
    if (new.neighbours or 0) != (old.neighbours or 0):
        advice = "Find the process with nvidia-smi, and give the engine a GPU of its own."
    elif new.throttle != old.throttle and new.throttle:
        advice = "Check the cooling and the power limit; `tacticopt doctor` shows the limit."
    elif old.clock_mhz and new.clock_mhz != old.clock_mhz:
        advice = "The driver changed the clock. Check its power management mode and cooling."
    elif is_gpu:
        advice = (
            "Look for load that NVML does not list, such as a display or an encoder, "
            "and compare `tacticopt doctor --save` from a good run and a bad one."
        )
    else:
        advice = "Look for a process that began then, and for thermal or frequency limits."
    return Finding(change.kind, f"{what}; {meanwhile}.", advice, change.start_s)


def _typical(stretch: Series) -> Conditions:
    readings = [reading for _, reading in stretch.readings]

    def middle(name: str) -> int | None:
        known = [value for r in readings if (value := getattr(r, name)) is not None]
        return median_low(known) if known else None

    throttles = [reading.throttle for reading in readings if reading.throttle is not None]
    return Conditions(
        clock_mhz=middle("clock_mhz"),
        memory_clock_mhz=middle("memory_clock_mhz"),
        throttle=max(throttles, key=throttles.count, default=None),
        neighbours=middle("neighbours"),
        temperature_c=middle("temperature_c"),
    )


def _telemetry_moves(old: Conditions, new: Conditions) -> Iterator[str]:
    for name, unit, before, after, least in (
        ("the number of other processes on the GPU", "", old.neighbours, new.neighbours, 1),
        ("the clock", " MHz", old.clock_mhz, new.clock_mhz, 20),
        ("the memory clock", " MHz", old.memory_clock_mhz, new.memory_clock_mhz, 20),
        ("the temperature", " °C", old.temperature_c, new.temperature_c, 5),
    ):
        if before is not None and after is not None and abs(after - before) >= least:
            yield f"{name} went from {before} to {after}{unit}"
    if began := sorted(set(new.throttle or ()) - set(old.throttle or ())):
        yield f"throttling began ({', '.join(began)})"


def _telemetry_range(stretch: Series) -> str:
    clocks = [reading.clock_mhz for _, reading in stretch.readings if reading.clock_mhz]
    if not clocks:
        return "no clock can be read here"
    if min(clocks) == max(clocks):
        return f"the clock held at {clocks[0]} MHz"
    return f"the clock moved between {min(clocks)} and {max(clocks)} MHz"


def _matters(stalls: Stalls) -> bool:
    return stalls.share >= _STALLED_SHARE and stalls.count >= _FEWEST_STALLS


def _lost(stalls: Stalls) -> str:
    return (
        f"{stalls.count} launches, by up to {format_ms(stalls.longest_ms)} ms, "
        f"which cost {stalls.share:.0%} of the time"
    )


def _shared_gpu(readings: Sequence[Conditions], stalls: Stalls) -> Iterator[Finding]:
    neighbours = max((reading.neighbours or 0 for reading in readings), default=0)
    held_up = f" The GPU held up {_lost(stalls)}." if _matters(stalls) else ""
    if neighbours:
        others = "another process" if neighbours == 1 else f"{neighbours} other processes"
        yield Finding(
            "shared-gpu",
            f"The engine shares the GPU with {others}.{held_up}",
            "nvidia-smi lists them. Processes take turns in slices of milliseconds; "
            "give the engine its own GPU, or use MPS or MIG.",
        )
    elif held_up:
        yield Finding(
            "shared-gpu",
            f"The engine seems to share the GPU, though NVML lists no other process.{held_up}",
            "Look for a display, a video encoder, or a process in another container.",
        )


def _throttled(readings: Sequence[Conditions]) -> Iterator[Finding]:
    reasons = sorted({reason for reading in readings for reason in slowdowns(reading)})
    clocks = [reading.clock_mhz for reading in readings if reading.clock_mhz]
    # Most cards touch their power cap under load; it is a finding once it costs real speed.
    is_capped = any(POWER_CAP in (reading.throttle or ()) for reading in readings)
    if is_capped and clocks and median_low(clocks) < 0.85 * max(clocks):
        reasons.append(POWER_CAP)
    if reasons:
        lowest = f", down to {min(clocks)} MHz" if clocks else ""
        yield Finding(
            "throttled",
            f"The GPU was throttled ({', '.join(reasons)}){lowest}.",
            "Check its cooling, its power supply and the power limit in `tacticopt doctor`.",
        )


def _busy_host(seen: Observation, stalls: Stalls) -> Iterator[Finding]:
    cores = usable_cores()
    is_busy = (seen.busy_cores or 0.0) >= max(0.5, _BUSY_SHARE * cores)
    load = f"other processes kept {seen.busy_cores or 0:.1f} of {cores} cores busy"
    advice = "Keep a core free for the inference thread (taskset, or a higher priority)"
    if seen.is_gpu and _matters(stalls):
        yield Finding(
            "busy-host",
            f"Kernels start late and the GPU idles: the host delayed {_lost(stalls)}"
            + (f", while {load}." if is_busy else "."),
            f"{advice}. In Python, busy threads of the same process do this too"
            + ("." if seen.is_graph else "; a CUDA graph leaves one call to be late."),
        )
    elif not seen.is_gpu and is_busy:
        delays = f", and held up {_lost(stalls)}" if _matters(stalls) else ""
        yield Finding("busy-host", f"While it was timed, {load}{delays}.", f"{advice}.")


def _idle_cost_ms(seen: Observation) -> float:
    paced_ms = seen.paced_ms or 0.0
    return paced_ms - seen.steady_ms if paced_ms >= _IDLE_PENALTY * seen.steady_ms else 0.0


def _idle_gaps(seen: Observation) -> Iterator[Finding]:
    if seen.paced_ms and _idle_cost_ms(seen):
        yield Finding(
            "idle-gaps",
            f"At one launch every {seen.interval_ms:g} ms the median is {format_ms(seen.paced_ms)} "
            f"ms, against {format_ms(seen.steady_ms)} ms back to back: "
            f"the {'GPU and its host are' if seen.is_gpu else 'processor is'} slower after idling.",
            "Plan with the slower figure, batch frames together, or turn off power saving.",
        )


def _launch_costs(seen: Observation) -> Iterator[Finding]:
    costs, latency = seen.overheads, format_ms(seen.steady_ms)
    enqueue_ms = costs.enqueue_ms or 0.0
    graph_helps = seen.graph_ms is None or seen.steady_ms >= _GRAPH_GAIN * seen.graph_ms
    if not seen.is_graph and enqueue_ms >= _LAUNCH_BOUND * seen.steady_ms and graph_helps:
        yield Finding(
            "launch-bound",
            f"The engine is launch-bound: the host takes {format_ms(enqueue_ms)} ms to enqueue "
            f"an inference of {latency} ms, so the GPU waits for kernels.",
            f"As a CUDA graph it takes {format_ms(seen.graph_ms)} ms; try --cuda-graph."
            if seen.graph_ms
            else "It cannot be captured as a CUDA graph (control flow or data-dependent shapes "
            "make the host wait); use larger batches, or move that part out of the model.",
        )
    transfer_ms = (costs.upload_ms or 0.0) + (costs.download_ms or 0.0)
    # Below a tenth of a millisecond a transfer is all fixed cost, and nothing can be done.
    if transfer_ms > max(seen.steady_ms, 0.1):
        yield Finding(
            "transfer-bound",
            f"Copying to and from the GPU takes {format_ms(transfer_ms)} ms even with pinned "
            f"memory, more than the inference's {latency} ms.",
            "Search with --input-type uint8 or fp16, and with --output-type fp16; "
            "`tacticopt doctor` shows the PCIe link.",
        )
