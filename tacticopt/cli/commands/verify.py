"""`tacticopt verify`."""

from typing import Any

import click

from tacticopt.cli import options as shared
from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.output import print_json


@click.command()
@click.argument("reference", metavar="ENTRY", shell_complete=complete_entry)
@click.option("--locate", is_flag=True, help="Find the first inaccurate tensor; this rebuilds.")
@click.option("--precision", help="Locate in this precision, such as a rejected one, instead.")
@click.option(
    "--tolerance",
    metavar="X",
    help="The largest error that passes, like 0.01 or 1%.  [default: as tuned]",
)
@click.option(
    "--max-slowdown",
    metavar="PERCENT",
    help="How much slower than the record is a regression.  [default: 10%; 50% on the CPU]",
)
@shared.inputs_option
@shared.flags_for("labels", "gates")
@shared.model_option
@shared.plugin_option
@shared.store_option
@shared.machine_options
@shared.json_option
def verify(
    reference: str,
    locate: bool,
    precision: str | None,
    tolerance: str | None,
    gates: tuple[str, ...],
    max_slowdown: str | None,
    model: str | None,
    as_json: bool,
    **given: Any,
) -> int:
    """Check an entry's accuracy and latency against its record. Exits with 1 on a regression.

    \b
    Examples:
      tacticopt verify detector
      tacticopt verify detector --inputs night-frames/ --locate
      tacticopt verify classifier --inputs val/ --gate top1 --tolerance 1%
    """
    from tacticopt.cli.progress import lines_on_stderr
    from tacticopt.cli.subjects import diagnose_options
    from tacticopt.cli.views.verify import print_verification, verification_json
    from tacticopt.core.text import parse_percentage, parse_tolerance
    from tacticopt.diagnose import verify as verifying
    from tacticopt.diagnose.subjects import opened
    from tacticopt.report.console import make_console

    margin = None if max_slowdown is None else parse_percentage(max_slowdown)
    limit = None if tolerance is None else parse_tolerance(tolerance)
    questions = verifying.Questions(model, limit, margin, locate, precision, gates)
    options = diagnose_options({**given, "model": model})
    with opened([reference], options) as (subject,):
        result = verifying.verify(subject, options, questions, lines_on_stderr())
    if as_json:
        print_json(verification_json(result))
    else:
        print_verification(make_console(), result, locate or bool(precision))
    return 1 if result.regressions else 0
