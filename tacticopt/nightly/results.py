"""The results of a nightly run, and their JSON, JUnit XML and Markdown. See docs/nightly.md."""

import json
import re
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from tacticopt.core.files import write_atomically
from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import Estimate
from tacticopt.core.serial import to_json
from tacticopt.core.text import counted, format_duration, format_ms, printable
from tacticopt.nightly.staleness import Reason
from tacticopt.store.exports import StaleExport

# unchanged: the engine is up to date.
# stale: a dry run found the engine out of date.
# promoted: the name points to the new engine.
# kept: the current engine (the champion) stays, and the run succeeds.
# held: promotion is blocked, and the run fails.
# failed: an error stopped this model's job.
Status = Literal["unchanged", "stale", "promoted", "kept", "held", "failed"]

FILES = ("result.json", "junit.xml", "summary.md")
# A model that is held back failed its test; one that could not be tested is an error.
_JUNIT_TAGS = {1: "failure", 2: "error", 3: "error"}


@dataclass(frozen=True)
class VersionScores:
    """The champion's score against labels and a new model's, on the same samples."""

    measure: str
    # Shares from 0 to 1. None for a user's metric that returns only an error.
    champion: float | None
    challenger: float | None
    samples: int
    # The champion's score less the challenger's, or that error.
    loss: float
    # The same from the name's best model: the sum of the nights' losses since.
    below_best: float = 0.0

    def __str__(self) -> str:
        samples = counted(self.samples, "sample")
        if self.champion is None or self.challenger is None:
            return f"On {samples}, {self.measure} finds the new model worse by {self.loss:.2g}."
        has_eroded = self.below_best > max(0.0, self.loss)
        erosion = f", {100 * self.below_best:.2f} points below the name's best" * has_eroded
        return (
            f"On {samples}, {self.measure} is {self.champion:.2%} for the champion and "
            f"{self.challenger:.2%} for the new model{erosion}."
        )


@dataclass(frozen=True)
class ModelResult:
    name: str
    model: Path | str
    target: Target | None
    status: Status
    reason: Reason | None = None
    why: str = ""
    detail: str = ""
    # Whether the name now stands for another engine.
    changed: bool = False
    # The name's entry and its latency, now and before the run.
    entry: Path | None = None
    latency_ms: float | None = None
    previous_entry: Path | None = None
    previous_ms: float | None = None
    # The challenger against the champion, if they raced.
    speedup: Estimate | None = None
    seconds: float = 0.0
    exit_status: int = 0
    # What the serving plan of the name's entry was confirmed at, if it has one.
    rate_per_s: float | None = None
    p99_ms: float | None = None
    stale_exports: tuple[StaleExport, ...] = ()
    # How far a new version of the model answers from the last, as a share.
    output_change: float | None = None
    scores: VersionScores | None = None
    notices: tuple[str, ...] = ()


@dataclass(frozen=True)
class Night:
    manifest: Path
    store: Path
    started: str
    seconds: float
    dry_run: bool
    changed: bool
    exit_status: int
    models: tuple[ModelResult, ...]


def clear_reports(folder: Path) -> None:
    """Delete the old reports, so that an aborted run does not show last night's success."""
    for name in FILES:
        (folder / name).unlink(missing_ok=True)


def write_reports(night: Night, folder: Path) -> None:
    texts = json.dumps(to_json(night), indent=2) + "\n", _junit(night), _markdown(night)
    folder.mkdir(parents=True, exist_ok=True)
    for name, text in zip(FILES, texts, strict=True):
        write_atomically(folder / name, text.encode())


def headline(night: Night) -> str:
    counts = Counter(result.status for result in night.models)
    return ", ".join(f"{count} {status}" for status, count in counts.items())


def latencies(result: ModelResult) -> str:
    if result.latency_ms is None:
        return ""
    has_moved = result.changed and result.previous_ms
    before = f" (was {format_ms(result.previous_ms or 0.0)})" if has_moved else ""
    return f"{format_ms(result.latency_ms)} ms{before}"


def explanation(result: ModelResult) -> str:
    said = [result.why, result.detail, result.scores, *result.notices, *result.stale_exports]
    return " ".join(str(each) for each in said if each)


def _junit(night: Night) -> str:
    tags = Counter(_JUNIT_TAGS.get(result.exit_status) for result in night.models)
    suites = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(
        suites,
        "testsuite",
        name="tacticopt rebuild",
        tests=str(len(night.models)),
        failures=str(tags["failure"]),
        errors=str(tags["error"]),
        time=f"{night.seconds:.3f}",
        timestamp=night.started,
    )
    for result in night.models:
        place = printable(str(result.target or "no device"))
        case = ElementTree.SubElement(
            suite, "testcase", name=result.name, classname=place, time=f"{result.seconds:.3f}"
        )
        text = printable(f"{result.status}: {explanation(result)}")
        if tag := _JUNIT_TAGS.get(result.exit_status):
            ElementTree.SubElement(case, tag, message=text.splitlines()[0]).text = text
        else:
            ElementTree.SubElement(case, "system-out").text = text
    ElementTree.indent(suites)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(suites, "unicode")}\n'


def _markdown(night: Night) -> str:
    rows = [
        (r.name, str(r.target or ""), r.status, latencies(r), explanation(r)) for r in night.models
    ]
    return "\n".join(
        [
            f"## tacticopt rebuild: {headline(night)}",
            "",
            f"Started {night.started}, and took {format_duration(night.seconds)}.",
            "",
            "| Model | Target | Status | Latency | Why |",
            "|---|---|---|---|---|",
            *(f"| {' | '.join(map(_cell, row))} |" for row in rows),
            "",
        ]
    )


def _cell(text: str) -> str:
    """Escape a table cell, so that names from a model are not read as Markdown."""
    return re.sub(r"([\\`*_\[\]<>|~&$])", r"\\\1", " ".join(printable(text).split()))
