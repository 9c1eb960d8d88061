"""`tacticopt profile`."""

from pathlib import Path
from typing import Any

import click

from tacticopt.cli import options as shared
from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.output import notify, print_json


@click.command()
@click.argument("first", metavar="A", shell_complete=complete_entry)
@click.argument("second", metavar="[B]", required=False, shell_complete=complete_entry)
@click.option(
    "--top",
    metavar="N",
    type=click.IntRange(min=1),
    default=15,
    show_default=True,
    help="How many rows to print.",
)
@click.option(
    "--extract",
    "folder",
    metavar="DIR",
    type=click.Path(path_type=Path),
    help="Write a subgraph of A's model to DIR, with its inputs.",
)
@click.option(
    "--stretch",
    metavar="WHICH",
    help="The subgraph to extract: slowest, wrong, a node, or FIRST..LAST.  [default: slowest]",
)
@click.option("--precision", help="With --stretch wrong: look at this precision, not the entry's.")
@shared.model_option
@shared.shapes_option
@shared.inputs_option
@shared.plugin_option
@shared.host_code_option
@shared.store_option
@shared.machine_options
@shared.json_option
def profile(
    first: str,
    second: str | None,
    top: int,
    folder: Path | None,
    stretch: str | None,
    precision: str | None,
    model: str | None,
    as_json: bool,
    **given: Any,
) -> None:
    """Show each layer's time, precision, tactic and ONNX nodes. Given two engines, compare them.

    \b
    Examples:
      tacticopt profile resnet50.onnx
      tacticopt profile old.engine new.engine --model resnet50.onnx
      tacticopt profile detector --extract report/ --stretch wrong --inputs bad.npz
    """
    from tacticopt.cli.subjects import diagnose_options
    from tacticopt.cli.views.profile import print_profiles, profiles_json
    from tacticopt.diagnose import profile as profiling
    from tacticopt.diagnose.extract import SLOWEST, WRONG, check_destination, extract
    from tacticopt.diagnose.subgraphs import SubgraphExtractor
    from tacticopt.diagnose.subjects import opened
    from tacticopt.report.console import make_console

    if stretch and not folder:
        raise click.UsageError("--stretch needs --extract DIR.")
    if precision and stretch != WRONG:
        raise click.UsageError("--precision needs --stretch wrong.")
    if folder:
        check_destination(folder)
    options, excerpt = diagnose_options({**given, "model": model}), None
    with opened([first, second] if second else [first], options) as subjects:
        paths = [subject.model_path(model) for subject in subjects]
        if folder:
            paths[0] = paths[0] or subjects[0].require_model(model)
        extractors = {path: SubgraphExtractor(path) for path in dict.fromkeys(paths) if path}
        if None in paths:
            notify("Give the ONNX file with --model to trace every layer to its nodes.")
        profiles = [
            profiling.profile(subject, extractors[path] if path else None)
            for subject, path in zip(subjects, paths, strict=True)
        ]
        if folder and paths[0]:
            extractor, which = extractors[paths[0]], stretch or SLOWEST
            excerpt = extract(
                subjects[0], profiles[0], extractor, options, which, folder, precision
            )
    if as_json:
        print_json(profiles_json(profiles, excerpt))
    else:
        print_profiles(make_console(), profiles, top, excerpt)
