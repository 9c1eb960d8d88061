"""Choosing the library that drives CUDA: cuda-bindings or PyCUDA."""

import os
from importlib.util import find_spec

from tacticopt.core.errors import InputError, MachineError, suggest
from tacticopt.core.forks import FORK_CURE
from tacticopt.gpu.driver import Driver
from tacticopt.gpu.presence import bindings_requirement, has_bindings

DRIVERS = ("bindings", "pycuda")
# The processes that have started CUDA: this one, or one from which it was forked.
_starters: set[int] = set()


def open_driver(name: str | None, ordinal: int | None) -> Driver:
    """The named driver; with no name, cuda-bindings unless only PyCUDA is installed.

    With no ordinal, the device is that of the current context, or else the first.
    """
    if name is None:
        name = "pycuda" if not has_bindings() and find_spec("pycuda") else "bindings"
    if name not in DRIVERS:
        raise InputError(f"There is no CUDA driver {name!r}.", suggest(name, DRIVERS))
    if _starters - {os.getpid()}:
        raise MachineError(
            "This process was forked from one that had started CUDA, which does not survive that.",
            FORK_CURE,
        )
    driver = _open(name, ordinal)
    _starters.add(os.getpid())
    return driver


def _open(name: str, ordinal: int | None) -> Driver:
    try:
        if name == "pycuda":
            from tacticopt.gpu.pycuda_driver import PyCudaDriver

            return PyCudaDriver(ordinal)
        from tacticopt.gpu.bindings_driver import BindingsDriver

        return BindingsDriver(ordinal)
    except ImportError as error:
        package = "pycuda" if name == "pycuda" else bindings_requirement()
        raise MachineError(
            f"The CUDA library for --cuda {name} cannot be imported: {error}.",
            f"Install it with: pip install '{package}'",
        ) from error


def check_can_time(driver: Driver) -> None:
    """Raise before a build that could not be timed. It takes no CUDA context to find out."""
    if driver.name == "bindings":
        from tacticopt.gpu.bindings_driver import check_timing

        check_timing()
