"""A store's entries as a table."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console

from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.text import format_ms
from tacticopt.report.console import print_line, print_table
from tacticopt.report.long_table import LONG_TABLE_ROWS, print_long_table
from tacticopt.store.inventory import Item


def print_inventory(console: Console, root: Path, items: Sequence[Item]) -> None:
    if not items:
        print_line(console, f"{root} has no entries. Make one with: tacticopt search MODEL.onnx")
        return
    headings = ("Entry", "Name", "Target", "Shapes", "Precision", ">Latency", "Tuned")
    printer = print_long_table if len(items) > LONG_TABLE_ROWS else print_table
    rows = list(map(_row, items))
    # Empty columns would only make a narrow terminal fold the others.
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    printer(console, [headings[i] for i in kept], ([row[i] for i in kept] for row in rows))


def _row(item: Item) -> tuple[object, ...]:
    return (
        item.key,
        ", ".join(item.names),
        item.target or item.problem or "unfinished: repeat its search to resume",
        ", ".join(dict.fromkeys(map(str, item.shapes.values()))),
        item.settings.get(PRECISION, ""),
        f"{format_ms(item.latency_ms)} ms" if item.latency_ms else "",
        (item.created or "")[:10],
    )
