"""A night's results as JSON, JUnit XML and Markdown."""

import json
import re
from collections import Counter
from pathlib import Path
from xml.etree import ElementTree

from tacticopt.core.files import write_atomically
from tacticopt.core.serial import to_json
from tacticopt.core.text import format_duration, format_ms
from tacticopt.core.text_part import printable
from tacticopt.nightly.results import ModelResult, Night

FILES = ("result.json", "junit.xml", "summary.md")
# A model that is held back failed its test; one that could not be tested is an error.
_JUNIT_TAGS = {1: "failure", 2: "error", 3: "error"}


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
