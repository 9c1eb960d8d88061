"""`tacticopt report`."""

from importlib import import_module
from pathlib import Path

import click

from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.options import json_option, machine_options, store_option
from tacticopt.cli.output import print_json
from tacticopt.core.errors import MachineError

_LIBRARIES = ("jinja2", "matplotlib")


@click.command()
@click.argument("reference", metavar="[ENTRY]", required=False, shell_complete=complete_entry)
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    type=click.Path(path_type=Path),
    help="The file to write.  [default: NAME-report.html, or nightly-report.html]",
)
@click.option("--force", is_flag=True, help="Replace an HTML file that is not a report.")
@store_option
@machine_options
@json_option
def report(
    reference: str | None,
    output: Path | None,
    force: bool,
    store: str | None,
    backend: str,
    device: int,
    cuda: str | None,
    as_json: bool,
) -> None:
    """Explain an entry or a nightly run in one HTML file that opens offline.

    ENTRY is a name, a model's path or a folder; or a rebuild's result.json, or the folder that
    holds it. Without one, the report is of the store's last rebuild. It needs no GPU.

    \b
    Examples:
      tacticopt report resnet50.onnx
      tacticopt report detector -o detector.html
      tacticopt report --store engines
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.cli.reporting import find_subject
    from tacticopt.core.text import slug
    from tacticopt.report.console import make_console, print_line, short_path
    from tacticopt.report.html.destination import check_destination, write_page
    from tacticopt.report.html.subjects import ReportSubject
    from tacticopt.store.store import Store

    subject = find_subject(Store(store), reference, BackendChoice(backend, device, cuda))
    if isinstance(subject, ReportSubject):
        kind, stem, subjects = "entry", slug(subject.title.removesuffix(".onnx")), [subject]
    else:
        kind, stem, subjects = "night", "nightly", [r.subject for r in subject.rows if r.subject]
    path = (output or Path(f"{stem}-report.html")).absolute()
    check_destination(path, force, [subject.entry for subject in subjects])
    _require_libraries()
    from tacticopt.report.html.page import render

    write_page(path, render(subject))
    if as_json:
        print_json({"report": path, "of": kind, "entries": [s.entry.folder for s in subjects]})
    else:
        print_line(make_console(), f"Wrote {short_path(path)}. Open it in a browser.")


def _require_libraries() -> None:
    """Check for Jinja and Matplotlib, which a host that installed with --no-deps lacks."""
    for library in _LIBRARIES:
        try:
            import_module(library)
        except ImportError as error:
            raise MachineError(
                f"A report needs {library}, which cannot be imported: {error}.",
                f"Run: pip install {' '.join(_LIBRARIES)}",
            ) from error
