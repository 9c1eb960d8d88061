"""`--verbose`, kept in the environment so that worker processes inherit it."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from tacticopt.core.text import printable

VARIABLE = "TACTICOPT_VERBOSE"


def is_verbose() -> bool:
    return os.environ.get(VARIABLE, "") not in ("", "0")


@contextmanager
def verbosely() -> Iterator[None]:
    before = os.environ.get(VARIABLE)
    os.environ[VARIABLE] = "1"
    try:
        yield
    finally:
        del os.environ[VARIABLE]
        if before is not None:
            os.environ[VARIABLE] = before


def print_log(message: str) -> None:
    """Print a library's log on stderr. This never raises, as it may run inside native code."""
    with suppress(OSError, ValueError):
        # One write, so that the lines of several threads do not mix.
        sys.stderr.write(printable(message.rstrip().expandtabs()) + "\n")
        sys.stderr.flush()
