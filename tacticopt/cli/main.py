"""The command's entry point. It imports nothing until Ctrl-C can no longer print a traceback."""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from typing import NoReturn


def main(arguments: "Sequence[str] | None" = None) -> "NoReturn":
    """Run the process's own command line, or the given one inside another program."""
    try:
        from tacticopt.core.signals import hold_signals

        hold_signals(True)
        from tacticopt.cli.running import run
    except KeyboardInterrupt:
        # `signals.INTERRUPTED`, whose import may be the one that was cut short.
        sys.exit(130)
    run(list(sys.argv[1:] if arguments is None else arguments), owns_process=arguments is None)


def __getattr__(name: str) -> object:
    """`cli` is the group of commands, which is imported on first use."""
    if name != "cli":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from tacticopt.cli.running import cli

    return cli
