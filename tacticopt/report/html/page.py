"""Renders a report as one self-contained HTML page, with no script and no external file."""

import math
import re
from datetime import datetime
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup

from tacticopt.core import text
from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.commands import shapes_value
from tacticopt.core.records.knobs import format_value
from tacticopt.core.records.record import now
from tacticopt.core.records.serving import format_rate
from tacticopt.core.text import printable
from tacticopt.core.version import __version__
from tacticopt.measure.sampling import TAIL_SAMPLES
from tacticopt.measure.statistics import verdict
from tacticopt.report import summary
from tacticopt.report.html.charts import results, samples, search
from tacticopt.report.html.charts.canvas import Inliner
from tacticopt.report.html.destination import SIGNATURE
from tacticopt.report.html.effects import (
    FEWEST_PAIRS,
    builds_of,
    changes_of,
    knobs_of,
    rewrite_gains,
    twins_of,
)
from tacticopt.report.html.runners import caveats_of, layers_of, runners_of, steps_of
from tacticopt.report.html.subjects import NightSubject, ReportSubject, moves_of
from tacticopt.report.summary import (
    accepted_shapes,
    batch_size,
    bucket_rows,
    call_rows,
    describe_devices,
    describe_traffic,
    interface_rows,
    name_of_figure,
    timed_shapes,
)
from tacticopt.store.entry import read_plan


def render(subject: ReportSubject | NightSubject) -> str:
    if isinstance(subject, NightSubject):
        return _environment().get_template("night.html").render(night=subject)
    return _environment().get_template("entry.html").render(subject=subject)


def _findings(subject: ReportSubject) -> dict[str, Any]:
    """The template data for one entry's sections."""
    record, folder = subject.entry.record, subject.entry.folder
    runners, builds = runners_of(record.outcome), builds_of(record)
    knobs = knobs_of(builds)
    try:
        plan, plan_fault = read_plan(folder), ""
    except TacticoptError as error:
        plan, plan_fault = None, str(error)
    return {
        "plan": plan,
        "plan_fault": plan_fault,
        "record": record,
        "outcome": record.outcome,
        "runners": runners,
        "rivals": [runner for runner in runners if runner.roles],
        "caveats": list(caveats_of(record, runners[0])),
        "steps": steps_of(record.outcome),
        "builds": builds,
        "twins": [group for group in twins_of(builds) if len(group.builds) > 1],
        "changes": changes_of(record),
        "knobs": knobs,
        "rewrites": rewrite_gains(record, knobs.effects, subject.rewrites),
        "interface": interface_rows(record),
        "timed_shapes": timed_shapes(record),
        "figure": name_of_figure(record),
        "traffic": record.outcome.traffic and describe_traffic(record.outcome.traffic),
        "buckets": bucket_rows(record.outcome),
        "calls": call_rows(record.outcome),
        "accepted_shapes": accepted_shapes(record),
        "batch_size": batch_size(record),
        "layers": layers_of(record.outcome, runners),
        "histories": {
            name: moves_of(versions, folder) for name, versions in subject.versions.items()
        },
        "instructions": subject.instructions,
    }


def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_as_text,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(
        ms=text.format_ms,
        bytes=text.format_bytes,
        duration=text.format_duration,
        counted=text.counted,
        ratio=summary.format_ratio,
        latency=summary.format_latency,
        evidence=summary.describe_evidence,
        inputs=summary.describe_inputs,
        overheads=summary.describe_overheads,
        size=summary.describe_size,
        value=format_value,
        rate=format_rate,
        devices=describe_devices,
        shapes=shapes_value,
        prose=_with_code,
        verdict=verdict,
        error=lambda error: f"{error:.2g}" if math.isfinite(error) else "∞",
        percent=lambda share, sign="": f"{share:{sign}.1%}",
        time=lambda time: f"{time[:16].replace('T', ' ')} UTC",
    )
    environment.globals.update(
        findings=_findings,
        inline=Inliner(),
        charts={"results": results, "samples": samples, "search": search},
        signature=Markup(SIGNATURE),
        version=__version__,
        now=datetime.fromisoformat(now()),
        FEWEST_PAIRS=FEWEST_PAIRS,
        TAIL_SAMPLES=TAIL_SAMPLES,
        WIDENING=summary.WIDENING,
        FIGURE_NAMES=summary.FIGURE_NAMES,
        RELATIONS=summary.RELATIONS,
    )
    return environment


def _with_code(message: object) -> Markup:
    """A message for the terminal, with what it has in backticks as code. The rest stays text."""
    parts = re.split(r"`([^`\n]+)`", printable(str(message)))
    return Markup().join(
        Markup("<code>{}</code>").format(part) if index % 2 else part
        for index, part in enumerate(parts)
    )


def _as_text(value: object) -> object:
    """Neutralize control characters, such as bidi overrides, which HTML escaping leaves in."""
    return value if isinstance(value, Markup) else printable(str(value))
