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

# Steps over fewer input sets than this get no lines of their own.
_LONG = 32
_BAR_WIDTH = 20


def _bar(step: str, done: int, total: int | None) -> str:
    if not total:
        return f"{step}: {done} sets"
    filled = "#" * (_BAR_WIDTH * min(done, total) // total)
    return f"{step} [{filled:.<{_BAR_WIDTH}}] {done / total:4.0%}, {done} of {total} sets"


class PlainProgress(Progress):
    def __init__(self, console: Console, label: str = "") -> None:
        self._console = console
        self._label = text(label and f"[{label}] ", "dim")
        self._first: Settings | None = None
        self._step, self._done = "", 0

    def notice(self, message: str) -> None:
        print_line(self._console, self._label, text("Note: ", "yellow"), message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        print_line(self._console, self._label, f"{message}...")

    def advance(self, step: str, done: int, total: int | None) -> None:
        """A line at each quarter of a long step, or with no total, as the count grows fourfold."""
        earlier = self._done if step == self._step and done > self._done else 0
        self._step, self._done = step, done
        if total is None:
            is_due = done >= _LONG and done.bit_length() // 2 > earlier.bit_length() // 2
        else:
            is_due = total >= _LONG and 4 * done // total > 4 * earlier // total
        if is_due:
            print_line(self._console, self._label, _bar(step, done, total))

    def trial(self, trial: Trial) -> None:
        print_line(self._console, self._label, trial_line(trial, self._first))
        self._first = self._first or trial.settings


class LiveProgress(PlainProgress):
    """Prints notices and trials above a live status line."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._spinner = Spinner("dots")
        self._stage, self._bar = "Reading the model", ""
        self._began = time.monotonic()
        self._budget_s: float | None = None

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        self._stage, self._bar = message, ""
        if spent_s:
            self._began, self._budget_s = time.monotonic() - spent_s, budget_s

    def advance(self, step: str, done: int, total: int | None) -> None:
        self._bar = "" if done == total else _bar(step, done, total)

    def __rich__(self) -> Text:
        clock = format_duration(time.monotonic() - self._began)
        clock += f" of {format_duration(self._budget_s)}" if self._budget_s else ""
        frame = self._spinner.render(time.monotonic())
        assert isinstance(frame, Text)
        line = Text.assemble(frame, text(f" {clock}  ", "dim"), text(self._bar or self._stage))
        line.truncate(self._console.width - 1, overflow="ellipsis")
        return line


def bars_on_stderr() -> Progress:
    """For a command that times an engine, beside which a live line must not be drawn."""
    return PlainProgress(make_console(stderr=True))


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
