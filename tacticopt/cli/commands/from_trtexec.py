"""`tacticopt from-trtexec`, and the same answer for a trtexec line that was given to `search`."""

import shlex
from collections.abc import Sequence

import click

from tacticopt.cli.options import json_option
from tacticopt.cli.output import print_json
from tacticopt.core.text import printable


@click.command(context_settings={"ignore_unknown_options": True})
@click.argument("words", metavar="-- [trtexec] FLAGS...", nargs=-1, type=click.UNPROCESSED)
@json_option
def from_trtexec(words: tuple[str, ...], as_json: bool) -> None:
    """Print the search command for a trtexec line, and what becomes of each flag.

    Nothing is built. A line that loads an engine gives a bench command.

    \b
    Examples:
      tacticopt from-trtexec -- --onnx=m.onnx --fp16 --optShapes=x:8x3x224x224
      tacticopt from-trtexec --json -- trtexec --loadEngine=m.engine --useCudaGraph
    """
    text, fields = answer_for(words)
    if as_json or "--json" in words:
        print_json(fields)
    else:
        click.echo(printable(text))


def answer_for(words: Sequence[str]) -> tuple[str, dict[str, object]]:
    """The answer as text, and as JSON's fields."""
    from tacticopt.cli.trtexec.translation import as_json, explanation, translate

    answer = translate([word for word in words if word != "--json"], _search_options())
    return "\n".join([shlex.join(answer.command), *explanation(answer)]), as_json(answer)


def is_trtexec_line(words: Sequence[str]) -> bool:
    """Whether the words that `search` refused hold something that only trtexec takes."""
    from tacticopt.cli.trtexec.flags import find_flag
    from tacticopt.cli.trtexec.line import names_the_program

    own = _search_options()

    def is_foreign(word: str) -> bool:
        name, equals, _ = word.partition("=")
        is_own = name in own and (own[name] or not equals)
        return names_the_program(word) or bool(find_flag(word) and not is_own)

    return any(is_foreign(word) or " --onnx=" in word for word in words)


def _search_options() -> dict[str, bool]:
    """For each spelling of an option of `search`, whether it takes a value."""
    from tacticopt.cli.commands.search import search

    options = (each for each in search.params if isinstance(each, click.Option))
    return {spelling: not each.is_flag for each in options for spelling in each.opts}
