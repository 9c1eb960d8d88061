"""A search's progress on stderr: a live status line on a terminal, plain lines otherwise."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Trial
from tacticopt.core.text import format_duration
from tacticopt.report.console import make_console, print_line, text
from tacticopt.report.summary import trial_line

# A log gets a line when a step has taken this long, and then as that time doubles, up to the gap.
_FIRST_LINE_S, _LONGEST_GAP_S = 15.0, 120.0
_BAR_WIDTH = 20


def _count(done: int, total: int | None) -> str:
    return f"batch {done:,} of {total:,}" if total else f"batch {done:,}"


class PlainProgress(Progress):
    def __init__(
        self, console: Console, label: str = "", clock: Callable[[], float] = time.monotonic
    ) -> None:
        self._console, self._clock = console, clock
        self._label = text(label and f"[{label}] ", "dim")
        self._defaults: Settings = {}
        self._step, self._done, self._step_began = "", 0, 0.0
        self._due_s = _FIRST_LINE_S
        self.notices: set[str] = set()

    def notice(self, message: str) -> None:
        if message not in self.notices:
            self.notices.add(message)
            self._print(text("Note: ", "yellow"), message)

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        self._due_s = _FIRST_LINE_S
        self._print(f"{message}...")

    def advance(self, step: str, done: int, total: int | None) -> None:
        if step != self._step or done <= self._done:
            self._step_began, self._due_s = self._clock(), _FIRST_LINE_S
        self._step, self._done = step, done
        self._now_and_then(self._clock() - self._step_began, f"{step}: {_count(done, total)}")

    def searching(self, defaults: Settings) -> None:
        self._defaults = defaults

    def building(self, phase: str, seconds: float) -> None:
        self._now_and_then(seconds, phase or "Still building")

    def forecast(self, message: str) -> None:
        self._print(message)

    def trial(self, trial: Trial) -> None:
        self._print(trial_line(trial, self._defaults))

    def _now_and_then(self, seconds: float, message: str) -> None:
        if seconds >= self._due_s:
            self._due_s = seconds + min(seconds, _LONGEST_GAP_S)
            self._print(f"  {message}, {format_duration(seconds)} so far")

    def _print(self, *parts: Text | str) -> None:
        print_line(self._console, self._label, *parts)


class LiveProgress(PlainProgress):
    """Prints notices and trials above a live status line."""

    def __init__(self, console: Console) -> None:
        super().__init__(console)
        self._spinner = Spinner("dots")
        self._stage, self._detail = "Reading the model", ""
        self._began = time.monotonic()
        self._budget_s: float | None = None

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        self._stage, self._detail = message, ""
        if spent_s:
            self._began, self._budget_s = time.monotonic() - spent_s, budget_s

    def advance(self, step: str, done: int, total: int | None) -> None:
        filled = "#" * (_BAR_WIDTH * min(done, total) // total) if total else ""
        bar = f" [{filled:.<{_BAR_WIDTH}}]" if total else ":"
        self._detail = "" if done == total else f"{step}{bar} {_count(done, total)}"

    def building(self, phase: str, seconds: float) -> None:
        self._detail = f"({format_duration(seconds)}) {phase or self._stage}"

    def trial(self, trial: Trial) -> None:
        self._detail = ""
        super().trial(trial)

    def __rich__(self) -> Text:
        clock = format_duration(time.monotonic() - self._began)
        clock += f" of {format_duration(self._budget_s)}" if self._budget_s else ""
        frame = self._spinner.render(time.monotonic())
        assert isinstance(frame, Text)
        line = Text.assemble(frame, text(f" {clock}  ", "dim"), text(self._detail or self._stage))
        line.truncate(self._console.width - 1, overflow="ellipsis")
        return line


def lines_on_stderr() -> Progress:
    """For a command that times an engine, beside which a live line must not be drawn."""
    return PlainProgress(make_console(stderr=True))


@contextmanager
def progress_on_stderr(may_be_live: bool = True) -> Iterator[PlainProgress]:
    console = make_console(stderr=True)
    # A notebook asks for colours as a terminal does, and cannot move a cursor.
    if not (may_be_live and console.is_interactive and console.file.isatty()):
        yield PlainProgress(console)
        return
    progress = LiveProgress(console)
    # A low refresh rate, because on the CPU back end drawing competes with the timed engine.
    with Live(
        progress, console=console, transient=True, refresh_per_second=4, redirect_stdout=False
    ):
        yield progress
    console.print()
