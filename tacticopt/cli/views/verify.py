"""Terminal and JSON output of `tacticopt verify`."""

from functools import partial
from typing import Any

from rich.console import Console

from tacticopt.cli.views.findings import print_differences, print_findings
from tacticopt.core.records.record import wanders
from tacticopt.core.serial import to_json
from tacticopt.diagnose.verify import Verification
from tacticopt.report.console import print_line, print_row, short_path, text
from tacticopt.report.summary import describe_repeats, format_latency, format_ratio


def verification_json(result: Verification) -> dict[str, Any]:
    fields = to_json(result)
    fields["accuracy"] |= {"passed": result.accuracy.passed, "error": result.accuracy.worst.error}
    verdict = {"ok": not result.regressions, "regressions": result.regressions}
    return {**verdict, "task": fields["accuracy"].pop("task"), **fields}


def print_verification(console: Console, result: Verification, located: bool) -> None:
    row, failed = partial(print_row, console), result.regressions
    headline = f"Regression in {' and '.join(failed)}" if failed else "No regression"
    print_line(console, text(headline, "bold red" if failed else "bold green"))
    print_line(console, text(short_path(result.entry), "dim"))
    console.print()
    row("Accuracy", str(result.accuracy), "red" if "accuracy" in failed else "")
    if result.accuracy.task:
        row("", str(result.accuracy.task))
    if result.accuracy.passed:
        row("", describe_repeats(result.repeated_calls))
    for notice in result.notices:
        row("Note", notice, "yellow")
    row("Latency", format_latency(result.latency_ms), "red" if "latency" in failed else "")
    row("Recorded", format_latency(result.recorded_ms))
    limit = f"more than {result.max_slowdown:.0%} slower is a regression"
    row("Speed", f"{format_ratio(result.speedup)} of the record's; {limit}")
    if located and not (result.departure or wanders(result.accuracy)):
        row("Locate", "no tensor departs from the reference")
    if result.differences:
        console.print()
        print_differences(console, "When tuned", "Now", result.differences)
    else:
        row("Machine", "nothing that was recorded has changed")
    print_findings(console, result.findings)
