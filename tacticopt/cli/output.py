"""Command output: one JSON object on stdout with --json, and messages on stderr."""

import json
import sys
from typing import NoReturn

import click

from tacticopt.core.serial import to_json
from tacticopt.core.text import printable


def print_json(value: object) -> None:
    click.echo(json.dumps(to_json(value), indent=2, allow_nan=False))


def notify(message: str) -> None:
    click.echo(printable(message), err=True)


def fail(
    cause: str, cure: str, status: int, as_json: bool, is_shown: bool = False, **more: object
) -> NoReturn:
    if not is_shown:
        click.echo(click.style("Error: ", fg="red", bold=True) + printable(cause), err=True)
        if cure:
            click.echo(printable(cure), err=True)
    if as_json:
        print_json({"error": cause, "cure": cure or None, "exit_status": status, **more})
    sys.exit(status)
