"""What `convert` and `export --format onnx` say about the graph that they wrote."""

from tacticopt.cli.output import notify
from tacticopt.core.records.commands import shape_options
from tacticopt.core.records.knobs import format_settings
from tacticopt.core.records.request import BACKEND_TITLES
from tacticopt.export.convert import Conversion
from tacticopt.export.graph import WinnerGraph
from tacticopt.report.console import make_console, print_row


def print_conversion(result: Conversion) -> None:
    console = make_console()
    print_row(console, "wrote", ", ".join(map(str, result.files)), wrap=False)
    print_row(console, "for", BACKEND_TITLES[result.backend])
    by_flag = "" if result.strongly_typed else ", with the builder's flag"
    print_row(console, "precision", result.precision + by_flag)
    print_row(console, "rewrites", ", ".join(result.rewrites) or "none")
    if result.shapes:
        print_row(console, "shapes", shape_options(result.shapes), wrap=False)
    if exempt := result.recipe.in_short():
        print_row(console, "except", ", ".join(exempt))
    print_row(console, "accuracy", _simulated(result))
    print_row(console, "", "Only a search measures an engine's accuracy and speed.", "dim")


def _simulated(result: Conversion) -> str:
    if result.accuracy is None:
        return "not simulated, as ONNX Runtime cannot run this graph"
    inputs = (
        "made-up inputs; give real ones with --inputs" if result.made_up_inputs else "your inputs"
    )
    return f"simulated {result.accuracy}, on {inputs}"


def explain_export(graph: WinnerGraph) -> None:
    """On stderr, since an export's stdout lists its files."""
    for side, path in graph.remainder.items():
        notify(f"Run {path.name} {side} the engine. Tensors pass between them by name.")
    for notice in graph.notices:
        notify(notice)
    if graph.build is None:
        what = "part" if graph.remainder else "model"
        notify(
            f"An entry for the processor has no graph rewrites, so this is the {what} as it was "
            "given, with the entry's input and output types. "
            "For ONNX Runtime's optimized model, leave out --format."
        )
        return
    notify(f"The winner's settings: {format_settings(graph.settings)}")
    notify(f"Build it with: {graph.build.command}")
    for note in graph.build.notes:
        notify(note)
