"""Choosing the library that drives CUDA: cuda-bindings or PyCUDA."""

from importlib.util import find_spec

from tacticopt.core.errors import InputError, MachineError, suggest
from tacticopt.gpu.driver import Driver
from tacticopt.gpu.presence import bindings_requirement, has_bindings

DRIVERS = ("bindings", "pycuda")


def open_driver(name: str | None, ordinal: int | None) -> Driver:
    """The named driver; with no name, cuda-bindings unless only PyCUDA is installed.

    With no ordinal, the device is that of the current context, or else the first.
    """
    if name is None:
        name = "pycuda" if not has_bindings() and find_spec("pycuda") else "bindings"
    if name not in DRIVERS:
        raise InputError(f"There is no CUDA driver {name!r}.", suggest(name, DRIVERS))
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
