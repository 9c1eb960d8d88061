"""A store's entries as a table. It only pads cells, as Rich takes a millisecond for each row."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from rich.cells import cell_len
from rich.console import Console

from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.text import format_ms, printable
from tacticopt.report.console import print_line, print_table, text
from tacticopt.store.lookup import BundleItem, Item

LONG_TABLE_ROWS = 100


def print_inventory(
    console: Console, root: Path, items: Sequence[Item], bundles: Sequence[BundleItem] = ()
) -> None:
    if bundles:
        listed = ((b.id, ", ".join(b.names), b.target, b.engines, b.created[:10]) for b in bundles)
        print_table(console, ("Bundle", "Name", "Target", ">Engines", "Tuned"), listed)
        console.print()
    if not items:
        print_line(console, f"{root} has no entries. Make one with: tacticopt search MODEL.onnx")
        return
    headings = ("Entry", "Name", "Part", "Target", "Shapes", "Precision", ">Latency", "Tuned")
    printer = print_long_table if len(items) > LONG_TABLE_ROWS else print_table
    rows = list(map(_row, items))
    # Empty columns would only make a narrow terminal fold the others.
    kept = [index for index in range(len(headings)) if any(row[index] for row in rows)]
    printer(console, [headings[i] for i in kept], ([row[i] for i in kept] for row in rows))


def _row(item: Item) -> tuple[object, ...]:
    return (
        item.key,
        ", ".join(item.names),
        item.cut or "",
        item.target or item.problem or "unfinished: repeat its search to resume",
        ", ".join(dict.fromkeys(map(str, item.shapes.values()))),
        item.settings.get(PRECISION, ""),
        f"{format_ms(item.latency_ms)} ms" if item.latency_ms else "",
        (item.created or "")[:10],
    )


def print_long_table(
    console: Console, headings: Sequence[str], rows: Iterable[Sequence[object]]
) -> None:
    """As `print_table`, but a row is never folded."""
    table = [[heading.removeprefix(">") for heading in headings]]
    table += ([printable(str(cell)).replace("\n", " ") for cell in row] for row in rows)
    widths = [max(map(cell_len, column)) for column in zip(*table, strict=True)]

    def padded(cell: str, width: int, heading: str) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if heading.startswith(">") else cell + padding

    first, *others = ("  ".join(map(padded, row, widths, headings)).rstrip() for row in table)
    print_line(console, text(first, "bold"))
    console.file.write("".join(f"{line}\n" for line in others))
