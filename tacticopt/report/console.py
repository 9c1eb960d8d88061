"""Terminal output. Names from a model stay text: no markup, no control characters."""

import textwrap
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from rich.console import Console
from rich.table import Table
from rich.text import Text

from tacticopt.core.text import printable

_PIPE_WIDTH = 200
_WIDEST = 100
_LABEL_WIDTH = 12


def make_console(stderr: bool = False) -> Console:
    console = Console(
        stderr=stderr, markup=False, highlight=False, emoji=False, force_jupyter=False
    )
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    return console


def text(content: object, style: str = "") -> Text:
    return Text(printable(str(content)), style=style)


def print_line(console: Console, *parts: Text | str) -> None:
    """Print a line without wrapping, so that a path or a command can be copied whole."""
    pieces = (part if isinstance(part, Text) else text(part) for part in parts)
    console.print(Text.assemble(*pieces), soft_wrap=True)


def print_row(console: Console, label: str, value: str, style: str = "", wrap: bool = True) -> None:
    """Print a label and a value, which wraps with a hanging indent."""
    width = max(min(console.width, _WIDEST) - _LABEL_WIDTH - 2, 30)
    paragraphs = value.splitlines() or [""]
    wrapper = textwrap.TextWrapper(width, break_on_hyphens=False, break_long_words=False)
    lines = [line for part in paragraphs for line in wrapper.wrap(part)] if wrap else paragraphs
    for index, line in enumerate(lines):
        heading = f"  {'' if index else label:{_LABEL_WIDTH - 1}} "
        print_line(console, text(heading, "cyan"), text(line, style))


def print_table(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """A heading that starts with `>` aligns its column to the right."""
    table = Table(box=None, header_style="bold", pad_edge=False)
    for heading in headings:
        side = "right" if heading.startswith(">") else "left"
        table.add_column(heading.removeprefix(">"), justify=side, overflow="fold")  # type: ignore[arg-type]
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else text(cell) for cell in row))
    with console.capture() as capture:
        console.print(table)
    console.file.write("".join(f"{line.rstrip()}\n" for line in capture.get().splitlines()))


def short_path(path: Path) -> str:
    """The path relative to the current folder if it lies under it, and otherwise unchanged."""
    with suppress(ValueError, OSError):
        return str(path.relative_to(Path.cwd()))
    return str(path)
