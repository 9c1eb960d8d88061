"""Options that several commands share, and `--help` with options under headings."""

from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import click

from tacticopt.core.records.options import OPTIONS, Option, keywords_in
from tacticopt.core.verbose import verbosely

Decorator = Callable[[Callable[..., Any]], Callable[..., Any]]

_BY_KEYWORD = {option.keyword: option for option in OPTIONS}
_TYPES = {"integer": int, "path": click.Path(), "paths": click.Path()}

store_option = click.option(
    "--store",
    metavar="DIR",
    type=click.Path(),
    help="The store's folder.  [default: $TACTICOPT_STORE, or ./engines]",
)
json_option = click.option(
    "--json", "as_json", is_flag=True, help="Print one JSON object on stdout."
)
model_option = click.option(
    "--model", metavar="FILE", type=click.Path(), help="The ONNX model, if it has moved."
)


def flags_for(*keywords: str) -> Decorator:
    """Click options for these `OPTIONS` keywords. An omitted option is None, not its default."""
    return _together(*(_flag(_BY_KEYWORD[keyword]) for keyword in keywords))


def _flag(option: Option, default: object = None) -> Decorator:
    names, text = (*option.flags, option.keyword), option.help
    if option.kind == "switch":
        return click.option(*names, flag_value=not option.default, default=None, help=text)
    if option.default not in (None, ()):
        text += f"  [default: {option.default}]"
    return click.option(
        *names,
        type=click.Choice(option.choices, False) if option.choices else _TYPES.get(option.kind),
        multiple=option.is_repeatable,
        metavar=option.metavar,
        default=default,
        help=text,
    )


def _together(*options: Decorator) -> Decorator:
    return lambda command: reduce(lambda inner, option: option(inner), reversed(options), command)


def _log_while_running(context: click.Context, _: click.Parameter, is_on: bool) -> None:
    if is_on:
        context.with_resource(verbosely())


verbose_option = click.option(
    "--verbose",
    "-v",
    is_flag=True,
    expose_value=False,
    callback=_log_while_running,
    help="Print TensorRT's whole log on stderr; on the CPU, ONNX Runtime's.",
)
shapes_option = _together(
    click.option(
        "--shapes",
        metavar="SPEC",
        help="Input shapes, like input:8x3x224x224; * in a name matches any text.  "
        "[default: the optimum]",
    ),
    click.option(
        "--dim",
        "dims",
        metavar="NAME=N",
        multiple=True,
        help="Size a named dimension in every input, like batch=8.",
    ),
)
inputs_option = _together(
    click.option(
        "--inputs",
        metavar="PATH",
        type=click.Path(),
        help="A folder of pictures or arrays, a file of texts or arrays, NAME:FILE pairs, or a "
        "loader.",
    ),
    flags_for("preprocess", "columns"),
)
plugin_option = _flag(_BY_KEYWORD["plugins"])
host_code_option = click.option(
    "--allow-host-code",
    is_flag=True,
    help="Load a version-compatible file, or one with plugins inside. Its own code will run.",
)
objective_option = _flag(_BY_KEYWORD["objective"], default="median")
# For a command that builds, on any number of devices.
fleet_options = _together(flags_for(*keywords_in("machines"), "require_tensorrt"), verbose_option)
# For a command that uses one device.
machine_options = _together(
    click.option(
        "--backend",
        type=click.Choice(_BY_KEYWORD["backend"].choices, case_sensitive=False),
        default="auto",
        help="auto takes TensorRT, then TensorRT-RTX; the CPU only where there is no GPU.",
    ),
    click.option("--device", metavar="N", type=int, default=0, help="The GPU's number."),
    flags_for("cuda"),
    verbose_option,
)


def given(options: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


class SectionedCommand(click.Command):
    def __init__(self, *args: Any, sections: Mapping[str, Sequence[str]], **kwargs: Any) -> None:
        """`sections` names each heading's options. An option is listed once, or else last."""
        super().__init__(*args, **kwargs)
        self._sections = sections

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        options = (each for each in self.get_params(ctx) if isinstance(each, click.Option))
        rows = {p.name: row for p in options if (row := p.get_help_record(ctx))}
        listed = {
            title: [rows.pop(name) for name in names if name in rows]
            for title, names in self._sections.items()
        }
        for title, own in (*listed.items(), ("Other options", [*rows.values()])):
            with formatter.section(title):
                formatter.write_dl(own)
