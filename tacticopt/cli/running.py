"""Running a command line, and turning each failure or other tool's flag into advice.

To keep --help quick, a command is imported on first use, and imports the library only as it runs.
"""

import io
import sys
from collections import UserDict
from collections.abc import Sequence
from importlib import import_module
from typing import Any, NoReturn

import click

from tacticopt.cli.interrupts import Interrupts
from tacticopt.cli.output import fail
from tacticopt.core.errors import TacticoptError, disk_errors
from tacticopt.core.memory import memory_errors
from tacticopt.core.signals import INTERRUPTED
from tacticopt.core.version import __version__

# Each command's module in `commands`, its function there, and a summary that fits 80 columns.
_COMMANDS = {
    "bench": ("bench:bench", "Time engines, and diagnose what slows them."),
    "completion": ("completion:completion", "Print a shell's completion script."),
    "convert": ("convert:convert", "Write a model's graph at one precision, with no GPU."),
    "doctor": ("doctor:doctor", "Check the installed stack and the GPU."),
    "export": ("export:export", "Write entries as files, for Triton, or as an archive."),
    "from-trtexec": ("from_trtexec:from_trtexec", "Turn a trtexec line into a search command."),
    "import": ("importing:import_entries", "Merge an archive into the store."),
    "list": ("listing:list_entries", "List the store's entries."),
    "path": ("path:path", "Print the path of this machine's engine."),
    "plan": ("plan:plan", "Plan batching to serve within a latency limit."),
    "profile": ("profile:profile", "Show each layer's time, precision and tactic."),
    "prune": ("prune:prune", "Remove entries by age or size."),
    "rebuild": ("rebuild:rebuild", "Bring a manifest's models up to date."),
    "report": ("report:report", "Explain an entry or a night in one HTML file."),
    "rollback": ("rollback:rollback", "Point a name at its previous engine."),
    "search": ("search:search", "Tune a model, and store its fastest accurate engine."),
    "show": ("show:show", "Show an entry's result and its trials."),
    "verify": ("verify:verify", "Check an entry's accuracy and latency."),
}

_USAGE = 2
_RESUMING = {
    "search": "Finished trials are kept: run the command again, without --force, to resume.",
    "rebuild": "Finished trials are kept: run it again to resume, with --improve for --force.",
}

_ADVICE = {
    ("onnx", "loadengine"): "Give the file by itself, with no flag.",
    ("saveengine",): "A search stores its winner. Copy it out with: tacticopt export MODEL -o FILE",
    ("fp16", "bf16", "tf32", "best"): "Precisions are searched. To limit them: --precision fp16",
    ("notf32",): "Write: --precision fp32",
    ("int8", "fp8", "calib"): "Write: --precision fp16,int8 --inputs YOUR_INPUTS",
    ("loadinputs",): "Write --inputs, which reads the same files.",
    ("avgtiming", "mintiming", "builderoptimizationlevel", "mempoolsize", "workspace"): (
        "Builder settings are searched. To fix one, use --set, like --set workspace=1GiB."
    ),
    ("usecudagraph",): "A search tries a CUDA graph by itself, and bench takes --cuda-graph.",
    ("plugins", "staticplugins"): "Write: --plugin LIB",
    ("inputshapes", "trtminshapes", "trtoptshapes", "trtmaxshapes"): (
        "Write --shapes, or --min-shapes, --opt-shapes and --max-shapes."
    ),
}


class LazyCommands(UserDict[str, Any]):
    def __init__(self) -> None:
        super().__init__(_COMMANDS)

    def __getitem__(self, name: str) -> click.Command:
        if isinstance(self.data[name], tuple):
            place, summary = self.data[name]
            module, _, function = place.partition(":")
            self.data[name] = getattr(import_module(f"{__package__}.commands.{module}"), function)
            self.data[name].short_help = summary
            for parameter in self.data[name].params:
                if isinstance(parameter.type, click.Path) and not parameter.callback:
                    parameter.callback = _expanded
        command: click.Command = self.data[name]
        return command


def _expanded(context: click.Context, parameter: click.Parameter, value: Any) -> Any:
    """Expand `~` in every path, as no shell does in `--store=~/x`, and refuse impossible ones."""
    if isinstance(value, tuple):
        return tuple(_expanded(context, parameter, each) for each in value)
    is_plain_text = isinstance(value, str) and not value.startswith("~")
    if value is None or is_plain_text or context.resilient_parsing:
        return value
    from tacticopt.core.files import user_path

    return type(value)(user_path(value))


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


def advice_for(flag: str) -> str:
    bare = flag.replace("-", "").lower()
    return next((advice for flags, advice in _ADVICE.items() if bare in flags), "")
