"""`tacticopt convert`."""

from pathlib import Path
from typing import Any

import click

from tacticopt.cli.options import flags_for, given, json_option, verbose_option
from tacticopt.cli.output import print_json
from tacticopt.core.records.options import keywords_in


@click.command()
@click.argument("model", type=click.Path())
@click.option(
    "--output",
    "-o",
    metavar="FILE",
    type=click.Path(path_type=Path),
    required=True,
    help="The .onnx file to write.",
)
@click.option(
    "--precision",
    metavar="NAME",
    help="fp32, tf32x3, tf32, fp16, bf16, int8, fp8, int8+fp16 or fp8+fp16.  [default: fp16]",
)
@click.option(
    "--backend",
    type=click.Choice(["tensorrt", "tensorrt-rtx"], case_sensitive=False),
    help="Whose graph to write.  [default: the one installed, or else tensorrt]",
)
@flags_for(*keywords_in("shapes"), "serve")
@click.option(
    "--inputs",
    metavar="PATH",
    type=click.Path(),
    help="Real inputs, as for a search. The graph is made accurate on them.",
)
@click.option(
    "--set", "knobs", metavar="KNOB=on|off", multiple=True, help="Turn a graph rewrite on or off."
)
@click.option(
    "--tolerance",
    metavar="X",
    help="The largest simulated error.  [default: 0.01; 0.1 for 8 bits with no --gate]",
)
@flags_for("gates", "labels", "columns", "preprocess", "input_types", "output_types", "plugins")
@flags_for("outputs", "from_", "trust_remote_code")
@click.option("--force", is_flag=True, help="Replace an existing file.")
@verbose_option
@json_option
def convert(
    model: str, output: Path, backend: str | None, force: bool, as_json: bool, **options: Any
) -> None:
    """Write the graph that a search of MODEL builds first at one precision. This needs no GPU.

    The graph has every exact rewrite that suits the model. Its accuracy is simulated.

    \b
    Examples:
      tacticopt convert model.onnx --precision fp16 --backend tensorrt-rtx --output fp16.onnx
      tacticopt convert bert.onnx --precision int8+fp16 --inputs samples/ --output int8.onnx
      tacticopt convert hf:microsoft/resnet-50 --dim batch=8 --output resnet50.onnx
    """
    from tacticopt.cli.progress import progress_on_stderr
    from tacticopt.cli.views.graphs import print_conversion
    from tacticopt.core.serial import to_json
    from tacticopt.export import convert as converting

    with progress_on_stderr() as progress:
        result = converting.convert(model, output, backend, given(options), force, progress)
    if as_json:
        print_json({**to_json(result), "files": [file.absolute() for file in result.files]})
    else:
        print_conversion(result)
