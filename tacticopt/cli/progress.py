"""A search's progress on stderr: a live status line on a terminal, plain lines otherwise."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tacticopt.core.knobs import Settings
from tacticopt.core.progress import Progress
from tacticopt.core.record import Trial
from tacticopt.core.units import format_duration
from tacticopt.report.console import make_console, print_line, text
from tacticopt.report.trials import trial_line


class PlainProgress(Progress):
    def __init__(self, console: Console, label: str = "") -> None:
        self._console = console
        self._label = text(label and f"[{label}] ", "dim")
        self._first: Settings | None = None

    def notice(self, message: str) -> None:
        print_line(self._console, self._label, text("Note: ", "yellow"), message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        print_line(self._console, self._label, f"{message}...")

    def trial(self, trial: Trial) -> None:
        print_line(self._console, self._label, trial_line(trial, self._first))
        self._first = self._first or trial.settings


class LiveProgress(PlainProgress):
    """Prints notices and trials above a live status line."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._spinner = Spinner("dots")
        self._stage = "Reading the model"
        self._began = time.monotonic()
        self._budget_s: float | None = None

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        self._stage = message
        if spent_s:
            self._began, self._budget_s = time.monotonic() - spent_s, budget_s

    def __rich__(self) -> Text:
        clock = format_duration(time.monotonic() - self._began)
        clock += f" of {format_duration(self._budget_s)}" if self._budget_s else ""
        frame = self._spinner.render(time.monotonic())
        assert isinstance(frame, Text)
        line = Text.assemble(frame, text(f" {clock}  ", "dim"), text(self._stage))
        line.truncate(self._console.width - 1, overflow="ellipsis")
        return line


@contextmanager
def progress_on_stderr() -> Iterator[Progress]:
    console = make_console(stderr=True)
    if not console.is_interactive:
        yield PlainProgress(console)
        return
    progress = LiveProgress(console)
    # A low refresh rate, because on the CPU back end drawing competes with the timed engine.
    with Live(
        progress, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    ):
        yield progress
    console.print()
