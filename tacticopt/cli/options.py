"""Options that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])

store_option = click.option(
    "--store",
    metavar="DIR",
    type=click.Path(),
    help="The store's folder.  [default: $TACTICOPT_STORE, or ./engines]",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on stdout."
)


def machine_options(command: F) -> F:
    options = (
        click.option(
            "--backend",
            type=click.Choice(["auto", "tensorrt", "tensorrt-rtx", "cpu"], case_sensitive=False),
            default="auto",
            help="auto takes TensorRT, then TensorRT-RTX; the CPU only where there is no GPU.",
        ),
        click.option("--device", metavar="N", type=int, default=0, help="The GPU's number."),
        click.option(
            "--cuda",
            type=click.Choice(["bindings", "pycuda"], case_sensitive=False),
            help="The library that drives CUDA.  [default: bindings]",
        ),
    )
    for option in reversed(options):
        command = option(command)
    return command
