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
plugin_option = click.option(
    "--plugin", "plugins", metavar="LIB", type=click.Path(), multiple=True, help="Load a plugin."
)
objective_option = click.option(
    "--objective",
    type=click.Choice(["median", "p99", "throughput"], case_sensitive=False),
    default="median",
    show_default=True,
    help="What the race ranks by.",
)
model_option = click.option(
    "--model", metavar="FILE", type=click.Path(), help="The ONNX model, if it has moved."
)
shapes_option = click.option(
    "--shapes", metavar="SPEC", help="Input shapes, like input:8x3x224x224.  [default: the optimum]"
)
inputs_option = click.option(
    "--inputs", metavar="PATH", type=click.Path(), help="An .npz or .npy file, or a folder of them."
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
