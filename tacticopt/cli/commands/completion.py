"""`tacticopt completion`, and shell completion of entry names."""

from contextlib import suppress

import click
from click.shell_completion import CompletionItem, get_completion_class

from tacticopt.core.errors import TacticoptError


@click.command()
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"], case_sensitive=False))
@click.pass_context
def completion(context: click.Context, shell: str) -> None:
    """Print the script with which SHELL completes commands, options and entries' names.

    \b
    Examples:
      eval "$(tacticopt completion bash)"
      tacticopt completion fish > ~/.config/fish/completions/tacticopt.fish
    """
    kind = get_completion_class(shell)
    assert kind
    click.echo(kind(context.find_root().command, {}, "tacticopt", "_TACTICOPT_COMPLETE").source())


def complete_name(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    from tacticopt.store.bundles import Bundles
    from tacticopt.store.names import Names
    from tacticopt.store.store import Store

    names: list[str] = []
    with suppress(OSError, TacticoptError):
        store = Store(context.params.get("store"))
        names = sorted([*Names(store).all(), *Bundles(store).names()])
    return [CompletionItem(name) for name in names if name.startswith(typed)]


def complete_entry(
    context: click.Context, own: click.Parameter, typed: str
) -> list[CompletionItem]:
    """Complete a name, or else a file path: a shell accepts only one kind of completion."""
    return complete_name(context, own, typed) or [CompletionItem(typed, type="file")]
