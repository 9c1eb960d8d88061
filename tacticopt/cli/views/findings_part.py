"""Findings and differences, as every diagnostic command prints them."""

from collections.abc import Sequence

from rich.console import Console

from tacticopt.diagnose.findings import Difference
from tacticopt.diagnose.findings_part import Finding
from tacticopt.report.console import print_row, print_table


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
