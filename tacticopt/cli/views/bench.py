"""Terminal and JSON output of `tacticopt bench`."""

from functools import partial
from typing import Any

from rich.console import Console

from tacticopt.cli.views.findings import print_findings
from tacticopt.core.serial import to_json
from tacticopt.core.text import format_duration, format_ms
from tacticopt.diagnose.bench import Bench, Timed, lane_name
from tacticopt.measure.race import caveats
from tacticopt.report.console import print_line, print_row, text
from tacticopt.report.summary import (
    FIGURE_NAMES,
    RELATIONS,
    figure_over_traffic,
    format_latency,
    format_ratio,
)


def bench_json(result: Bench) -> dict[str, Any]:
    engines = []
    for engine in to_json(result.engines):
        summary = engine.pop("summary")
        engines.append({**engine, **summary})
    comparison = {}
    if len(result.engines) == 2:
        comparison = {"verdict": engines[1]["verdict"], "speedup": engines[1]["speedup"]}
    return {
        **comparison,
        "target": result.target,
        **to_json(result.plan),
        "flush_l2": result.flush_l2,
        "loads": result.race.loads,
        "engines": engines,
        "unknown": result.unknown,
        "notices": caveats(result.race),
    }


def print_bench(console: Console, result: Bench) -> None:
    plan = result.plan
    how = [
        f"{result.race.loads} loads",
        f"{'flushed' if result.flush_l2 else 'warm'} L2",
        f"a launch every {plan.interval_ms:g} ms" if plan.interval_ms else "launches back to back",
    ]
    print_line(console, text(result.target, "bold"), text(f"  ({', '.join(how)})", "dim"))
    is_race = len(result.engines) > 1
    for index, engine in enumerate(result.engines):
        console.print()
        print_line(console, text(f"{lane_name(index)}: " * is_race + engine.label, "bold"))
        _print_engine(console, engine, result)
    if is_race:
        console.print()
    for index, engine in enumerate(result.engines):
        if engine.speedup and engine.verdict:
            relation = f"{lane_name(index)} is {RELATIONS[engine.verdict]} A"
            speed = f"at {format_ratio(engine.speedup)} its speed"
            print_row(console, "Verdict", f"{engine.verdict}: {relation}, {speed}", "bold")
    shown: set[str] = set()
    for index, engine in enumerate(result.engines):
        # A finding about the machine is printed once, not for each engine.
        fresh = [finding for finding in engine.findings if finding.evidence not in shown]
        shown.update(finding.evidence for finding in fresh)
        print_findings(console, fresh, lane_name(index) * is_race)
    if not shown:
        console.print()
        print_row(console, "Findings", "none", "green")
    if result.race.disturbed_rounds:
        print_row(console, "Note", caveats(result.race)[-1], "yellow")
    if result.unknown:
        print_row(console, "Unknown", f"{', '.join(result.unknown)}: not reported by NVML here")


def _print_engine(console: Console, engine: Timed, result: Bench) -> None:
    row, summary, costs = partial(print_row, console), engine.summary, engine.overheads
    row("Timed at", engine.timed_at, wrap=False)
    figure = FIGURE_NAMES[result.plan.objective]
    if engine.calls:
        figure = figure_over_traffic(result.plan.objective)
        row("", f"but for the race, which replays the search's {engine.calls} calls")
    row("Latency", f"{format_latency(engine.latency_ms)}: {figure}, 95% interval", "bold green")
    if (interval := result.plan.interval_ms) and summary.median_ms > interval:
        row("", f"It cannot keep up with a launch every {interval:g} ms.", "yellow")
    figures = {
        "min": summary.min_ms,
        "median": summary.median_ms,
        "mean": summary.mean_ms,
        "p90": summary.p90_ms,
        "p99": summary.p99_ms,
    }
    row("Samples", "  ".join(f"{name} {format_ms(value)}" for name, value in figures.items()))
    duration_s = result.plan.duration_s
    unit = (
        "replays"
        if engine.calls and not duration_s and result.plan.objective != "p99"
        else "launches"
    )
    span = f" in {format_duration(duration_s)}" if duration_s else ""
    averages = format_ms(summary.min_of_averages_ms)
    row("", f"{summary.samples} {unit}{span}; TensorRT's min-of-averages {averages}")
    row("Throughput", f"{engine.throughput_per_s:,.1f} inferences/s")
    if costs.enqueue_ms is not None:
        launch = "as a CUDA graph" if engine.cuda_graph else "without a CUDA graph"
        gain = (
            f"; with one the latency is {format_ms(engine.graph_ms)} ms" if engine.graph_ms else ""
        )
        row("Enqueue", f"{costs.enqueue_ms:.4f} ms {launch}{gain}")
        row(
            "Transfers",
            f"upload {costs.upload_ms:.4f} ms, download {costs.download_ms:.4f} ms, pinned",
        )
