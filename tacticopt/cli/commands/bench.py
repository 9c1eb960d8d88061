"""`tacticopt bench`."""

from pathlib import Path
from typing import Any

import click

from tacticopt.cli import options as shared
from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.output import notify, print_json
from tacticopt.core.errors import InputError
from tacticopt.core.text import format_duration, parse_duration


@click.command()
@click.argument(
    "references", metavar="A [B ...]", nargs=-1, required=True, shell_complete=complete_entry
)
@click.option("--duration", metavar="TIME", help="Watch each engine this long for steps and drift.")
@click.option("--interval", metavar="TIME", help="Launch at a frame rate: once every 33ms, say.")
@click.option("--flush-l2", is_flag=True, help="Empty the L2 cache before every timed launch.")
@click.option(
    "--cuda-graph/--no-cuda-graph",
    default=None,
    help="How to launch.  [default: an entry as tuned, a plain file without a graph]",
)
@shared.objective_option
@shared.shapes_option
@shared.inputs_option
@shared.plugin_option
@shared.host_code_option
@click.option(
    "--samples",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="Save every sample, as .csv or .json.",
)
@shared.store_option
@shared.machine_options
@shared.json_option
def bench(
    references: tuple[str, ...],
    duration: str | None,
    interval: str | None,
    objective: Any,
    samples: Path | None,
    as_json: bool,
    **options: Any,
) -> None:
    """Time entries or engine files and diagnose slowdowns. Given several, race them against A.

    \b
    Examples:
      tacticopt bench old.engine new.engine
      tacticopt bench bert --dim batch=1 --dim sequence=64
      tacticopt bench detector --duration 60s --interval 33ms
    """
    from tacticopt.cli.subjects import diagnose_options
    from tacticopt.cli.views.bench import bench_json, print_bench
    from tacticopt.core.files import check_output_file
    from tacticopt.diagnose import bench as benching
    from tacticopt.diagnose.bench import export_samples
    from tacticopt.diagnose.subjects import opened
    from tacticopt.report.console import make_console

    if interval and interval.replace(".", "").isdecimal():
        raise InputError(f"--interval {interval} has no unit.", f"Write it like {interval}ms.")
    if objective == "throughput" and (interval or options["flush_l2"]):
        raise InputError(
            "Throughput is measured with launches queued, which leaves no gap to idle or flush in.",
            "Drop --interval and --flush-l2, or choose another --objective.",
        )
    if samples:
        check_output_file(samples, f"--samples {samples}")
    plan = benching.BenchPlan(
        objective,
        duration_s=parse_duration(duration) if duration else None,
        interval_ms=1000 * parse_duration(interval) if interval else None,
    )
    with opened(references, diagnose_options(options)) as subjects:
        if plan.duration_s:
            notify(f"Watching for {format_duration(plan.duration_s * len(subjects))}...")
        result = benching.bench(subjects, plan)
    if samples:
        export_samples(result, samples)
    if as_json:
        print_json(bench_json(result))
    else:
        print_bench(make_console(), result)
