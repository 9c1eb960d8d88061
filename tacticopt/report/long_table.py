"""A fast printer for long tables. It only pads cells, as Rich takes a millisecond for each row."""

from collections.abc import Iterable, Sequence

from rich.cells import cell_len
from rich.console import Console

from tacticopt.core.text_part import printable
from tacticopt.report.console import print_line, text

LONG_TABLE_ROWS = 100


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
