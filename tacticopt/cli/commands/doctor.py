"""`tacticopt doctor`."""

from pathlib import Path

import click

from tacticopt.cli import options as shared
from tacticopt.cli.output import notify, print_json
from tacticopt.core.errors import MachineError


@click.command()
@click.argument("states", metavar="[A [B]]", nargs=-1, type=click.Path(path_type=Path))
@click.option("--compare", is_flag=True, help="Compare saved state A with B, or with this machine.")
@click.option(
    "--save", metavar="FILE", type=click.Path(path_type=Path), help="Save this machine's state."
)
@shared.store_option
@shared.machine_options
@shared.json_option
def doctor(
    states: tuple[Path, ...],
    compare: bool,
    save: Path | None,
    store: str | None,
    backend: str,
    device: int,
    cuda: str | None,
    as_json: bool,
) -> int:
    """Show the installed stack and the GPU's state; exit with 3 if no search could run.

    \b
    Examples:
      tacticopt doctor --save fast-machine.json
      tacticopt doctor --compare fast-machine.json slow-machine.json
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.cli.views.findings import print_checkup, print_comparison
    from tacticopt.core.files import check_output_file
    from tacticopt.diagnose.doctor import checkup_json, examine, read_state, save_state
    from tacticopt.diagnose.findings import differences
    from tacticopt.report.console import make_console
    from tacticopt.store.store import Store

    if len(states) > 2 or (compare and not states):
        raise click.UsageError("--compare takes one saved state or two.")
    if save:
        check_output_file(save, f"--save {save}")
    sides = [(str(path), read_state(path)) for path in states]
    checkup = None
    if len(sides) < 2 or save:
        checkup = examine(BackendChoice(backend, device, cuda), Store(store).root)
        sides.append(("this machine", dict(checkup.state)))
    if checkup and save:
        save_state(checkup, save)
        notify(f"Saved to {save}.")
    if checkup and not states:
        if as_json:
            print_json(checkup_json(checkup))
        else:
            print_checkup(make_console(), checkup)
        return 0 if checkup.backend else MachineError.exit_status
    (first, before), (second, after) = sides[:2]
    found = differences(before, after)
    if as_json:
        print_json({"before": first, "after": second, "differences": found})
    else:
        print_comparison(make_console(), first, second, found)
    return 0
