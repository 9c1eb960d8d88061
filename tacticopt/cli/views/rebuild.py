"""Terminal output of `tacticopt rebuild`."""

from dataclasses import replace
from pathlib import Path

from rich.console import Console

from tacticopt.core.text import format_duration
from tacticopt.nightly.results import Night, explanation, headline, latencies
from tacticopt.report.console import print_line, print_row, short_path, text

_STYLES = {"promoted": "bold green", "stale": "yellow", "held": "bold red", "failed": "bold red"}


def print_night(console: Console, night: Night, reports: Path | None) -> None:
    for result in night.models:
        console.print()
        place = f" on {result.target}" if result.target else ""
        print_line(console, text(result.name, "bold"), place)
        said = explanation(replace(result, scores=None, notices=(), stale_exports=()))
        print_row(console, result.status.capitalize(), said, _STYLES.get(result.status, ""))
        if result.scores:
            print_row(console, "Scores", str(result.scores))
        if result.entry:
            print_row(
                console, "Serves", f"{short_path(result.entry)}, {latencies(result)}", wrap=False
            )
        for notice in result.notices:
            print_row(console, "Note", notice, "yellow")
        for export in result.stale_exports:
            print_row(console, "Export", str(export), "yellow", wrap=False)
    console.print()
    where = f" Reports are in {short_path(reports)}." if reports else ""
    print_line(
        console, text(headline(night), "bold"), f", in {format_duration(night.seconds)}.{where}"
    )
