"""`--help` with the options under headings."""

from collections.abc import Mapping, Sequence
from typing import Any

import click


class SectionedCommand(click.Command):
    def __init__(self, *args: Any, sections: Mapping[str, Sequence[str]], **kwargs: Any) -> None:
        """`sections` names each heading's options. An option is listed once, or else last."""
        super().__init__(*args, **kwargs)
        self._sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {p.name: row for p in options if (row := p.get_help_record(ctx))}
        listed = {
            title: [rows.pop(name) for name in names if name in rows]
            for title, names in self._sections.items()
        }
        for title, own in (*listed.items(), ("Other options", [*rows.values()])):
            with formatter.section(title):
                formatter.write_dl(own)
