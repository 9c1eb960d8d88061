"""Running a command line. Commands import the library only as they run, to keep --help quick."""

import io
import sys
from collections.abc import Sequence
from typing import NoReturn

import click

from tacticopt.cli.commands_part import LazyCommands
from tacticopt.cli.foreign_flags import advice_for
from tacticopt.cli.interrupts import Interrupts
from tacticopt.cli.output import fail
from tacticopt.core.errors import TacticoptError, disk_errors
from tacticopt.core.memory import memory_errors
from tacticopt.core.signals import INTERRUPTED
from tacticopt.core.version import __version__

_USAGE = 2
_RESUMING = {
    "search": "Finished trials are kept: run the command again, without --force, to resume.",
    "rebuild": "Finished trials are kept: run it again to resume, with --improve for --force.",
}


@click.group(
    commands=LazyCommands(),
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="tacticopt")
def cli() -> None:
    """Find the fastest accurate TensorRT engine for a model, prove it, and keep it.

    \b
    Start with:
      tacticopt search model.onnx
    """


def run(words: list[str], owns_process: bool) -> NoReturn:
    """Run the command line, and turn each failure into a message and an exit status."""
    as_json = "--json" in words
    for stream in (sys.stdout, sys.stderr):
        # A name from a model may not fit the terminal's encoding.
        if isinstance(stream, io.TextIOWrapper) and stream.errors == "strict":
            stream.reconfigure(errors="backslashreplace")

    def interrupted() -> NoReturn:
        fail("Interrupted.", _RESUMING.get("".join(words[:1]), ""), INTERRUPTED, as_json)

    def command() -> int | None:
        with disk_errors(), memory_errors():
            status: int | None = cli.main(words, prog_name="tacticopt", standalone_mode=False)
        return status

    try:
        status = Interrupts(interrupted, owns_process).run(command)
    except click.ClickException as error:
        if words[:1] == ["search"]:
            _answer_trtexec_line(words[1:], as_json)
        if isinstance(error, click.NoSuchOption) and (cure := advice_for(error.option_name)):
            fail(f"{error.option_name} is another tool's flag.", cure, _USAGE, as_json)
        error.show()
        fail(error.format_message(), "", _USAGE, as_json, is_shown=True)
    except click.Abort:
        interrupted()
    except TacticoptError as error:
        # A whole line in quotes is at first taken for the model's path.
        if words[:1] == ["search"] and error.exit_status == _USAGE and "--onnx=" in words[1]:
            _answer_trtexec_line(words[1:], as_json)
        fail(error.cause, error.cure, error.exit_status, as_json)
    sys.exit(status or 0)


def _answer_trtexec_line(words: Sequence[str], as_json: bool) -> None:
    """Exit with `from-trtexec`'s answer, if the words that `search` refused are such a line."""
    from tacticopt.cli.commands.from_trtexec import answer_for, is_trtexec_line

    if not is_trtexec_line(words):
        return
    try:
        text, fields = answer_for(words)
    except TacticoptError as error:
        fail(error.cause, error.cure, error.exit_status, as_json)
    fail("These are trtexec's flags. Run this instead:", text, _USAGE, as_json, False, **fields)
