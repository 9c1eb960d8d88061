"""Findings, a machine's state and two states' differences, as diagnostic commands print them."""

from collections.abc import Sequence

from rich.console import Console

from tacticopt.core.records.request import BACKEND_TITLES
from tacticopt.diagnose.doctor import Checkup
from tacticopt.diagnose.findings import Difference, Finding
from tacticopt.report.console import print_line, print_row, print_table, text


def print_checkup(console: Console, checkup: Checkup) -> None:
    sections = (
        ("Installed", checkup.stack, "not installed"),
        ("Host", checkup.host, "unknown"),
        ("GPU", checkup.gpu or {"gpu": None}, "unknown" if checkup.gpu else "none that CUDA sees"),
    )
    for title, facts, missing in sections:
        print_line(console, text(title, "bold"))
        for name, value in facts.items():
            style = "dim" if value is None else ""
            print_line(console, text(f"  {name:<24}", "cyan"), text(show(value, missing), style))
        console.print()
    if checkup.backend:
        place = "the processor" if checkup.backend == "cpu" else "the GPU"
        verdict = f"A search would use {BACKEND_TITLES[checkup.backend]} on {place}."
        print_line(console, text(verdict, "bold green"))
    else:
        print_line(console, text("No search can run here.", "bold red"))
    print_findings(console, checkup.findings)


def print_comparison(
    console: Console, before: str, after: str, differences: Sequence[Difference]
) -> None:
    if differences:
        print_differences(console, before, after, differences)
    else:
        print_line(console, f"Nothing differs between {before} and {after}.")


def print_findings(console: Console, findings: Sequence[Finding], about: str = "") -> None:
    for finding in findings:
        console.print()
        print_row(console, f"Finding {about}", finding.evidence, "yellow")
        print_row(console, "Try", finding.advice)


def print_differences(
    console: Console, before: str, after: str, differences: Sequence[Difference]
) -> None:
    rows = [(d.name, show(d.before), show(d.after), d.effect or "") for d in differences]
    print_table(console, ("", before, after, "Why it matters"), rows)


def show(value: object, missing: str = "-") -> str:
    return missing if value is None else str(value)
