"""Prints trials, one to a line."""

from collections.abc import Sequence

from rich.console import Console
from rich.text import Text

from tacticopt.core.records.knobs import Settings, format_settings
from tacticopt.core.records.record import DEFAULT, Trial
from tacticopt.core.text import format_duration, format_ms
from tacticopt.report.console import print_line, text

_STYLES = {"passed": "green", "rejected": "yellow", "failed": "red"}


def trial_line(trial: Trial, defaults: Settings) -> Text:
    """Only the settings that differ from their defaults are shown."""
    changes = {k: v for k, v in trial.settings.items() if defaults.get(k) != v}
    latency = f"{format_ms(min(trial.screening_ms.values()))} ms" if trial.screening_ms else ""
    remark = ""
    if trial.same_as is not None:
        remark = f"  (the same engine as trial {trial.same_as})"
    elif trial.status != "passed":
        remark = f"  ({trial.fault})"
    elif trial.unheeded:
        remark = f"  ({len(trial.unheeded)} not heeded)"
    return Text.assemble(
        text(f"trial {trial.number:<3} {trial.origin:<12}"),
        text(f"{trial.status:<9}", _STYLES[trial.status]),
        text(f"{latency:>11}", "bold"),
        text(f"{format_duration(trial.seconds):>7}  ", "dim"),
        text(", ".join([format_settings(changes) or "the defaults", *trial.recipe.in_short()])),
        text(remark, "dim"),
    )


def print_trials(console: Console, trials: Sequence[Trial]) -> None:
    defaults = next((trial.settings for trial in trials if trial.origin == DEFAULT), {})
    for trial in trials:
        print_line(console, trial_line(trial, defaults))
