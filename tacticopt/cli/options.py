"""Options that several commands share."""

from collections.abc import Callable
from functools import reduce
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
    "--inputs",
    metavar="PATH",
    type=click.Path(),
    help="An .npz, .npy or Polygraphy .json file, a folder of them, or raw NAME:FILE pairs.",
)


_BACKENDS = click.Choice(["auto", "tensorrt", "tensorrt-rtx", "cpu"], case_sensitive=False)
_cuda_option = click.option(
    "--cuda",
    type=click.Choice(["bindings", "pycuda"], case_sensitive=False),
    help="The library that drives CUDA.  [default: bindings]",
)


def _together(*options: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def machine_options(command: F) -> F:
    """For a command that uses one device."""
    backend = click.option(
        "--backend",
        type=_BACKENDS,
        default="auto",
        help="auto takes TensorRT, then TensorRT-RTX; the CPU only where there is no GPU.",
    )
    device = click.option("--device", metavar="N", type=int, default=0, help="The GPU's number.")
    return _together(backend, device, _cuda_option)(command)


def fleet_options(command: F) -> F:
    """For a command that builds, on any number of devices. What is not given is None."""
    return _together(
        click.option(
            "--backend", type=_BACKENDS, help="By default TensorRT, or else TensorRT-RTX."
        ),
        click.option("--device", metavar="LIST", help="The GPUs to use, like 0,1.  [default: 0]"),
        _cuda_option,
        click.option("--cluster", metavar="ADDRESS", help="Build on the GPUs of a Ray cluster."),
        click.option("--gpu-type", metavar="NAME", help="Use only GPUs of this name, like L4."),
        click.option(
            "--require-tensorrt",
            metavar="VERSION",
            help="Stop before building unless TensorRT is this version, like 10.16.",
        ),
    )(command)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}
