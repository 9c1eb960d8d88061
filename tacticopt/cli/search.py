"""`tacticopt search`."""

from typing import Any

import click

from tacticopt.cli.options import (
    fleet_options,
    given,
    json_option,
    objective_option,
    plugin_option,
    store_option,
)
from tacticopt.cli.output import print_json


@click.command()
@click.argument("model", type=click.Path())
@click.option(
    "--budget",
    metavar="TIME",
    help="Total time, final race included, like 90s or 10m.  [default: about 12 builds]",
)
@click.option("--trials", metavar="N", type=int, help="The most candidates to try.")
@click.option(
    "--trial-timeout",
    metavar="TIME",
    help="When a build counts as hung.  [default: 6 times the slowest so far]",
)
@click.option("--shapes", metavar="SPEC", help="Input shapes, like input:1x3x224x224,mask:1x128.")
@click.option("--min-shapes", "--minShapes", metavar="SPEC", help="The smallest shapes to accept.")
@click.option("--opt-shapes", "--optShapes", metavar="SPEC", help="The shapes to tune for.")
@click.option("--max-shapes", "--maxShapes", metavar="SPEC", help="The largest shapes to accept.")
@click.option(
    "--dim",
    "dims",
    metavar="NAME=MIN:OPT:MAX",
    multiple=True,
    help="Size a named dimension in every input; NAME=N fixes it.",
)
@click.option(
    "--serve",
    metavar="SPEC@WEIGHT",
    multiple=True,
    help="A shape that you run and its share of the calls, like batch=1@70. Repeat it.",
)
@click.option(
    "--inputs",
    metavar="PATH",
    type=click.Path(),
    help="Real inputs to judge accuracy on: .npz, .npy or .json, a folder, or NAME:FILE pairs.",
)
@click.option(
    "--precision",
    metavar="LIST",
    help="The precisions allowed, of fp32,tf32,fp16,bf16,int8,fp8.  [default: all but 8 bits]",
)
@click.option(
    "--tolerance",
    metavar="X",
    type=float,
    default=1e-2,
    show_default=True,
    help="The largest error that passes the gate.",
)
@click.option(
    "--gate",
    "gates",
    metavar="OUTPUT=KIND",
    multiple=True,
    help="Judge an output by l2, abs, cosine, topk, detections or module:function.",
)
@click.option(
    "--set",
    "knobs",
    metavar="KNOB=V1,V2",
    multiple=True,
    help="Try only these values of a knob, like avg_timing_iterations=8,16.",
)
@click.option(
    "--build-route",
    "--tuneBuildRoutes",
    "build_routes",
    metavar="EXPRESSION",
    multiple=True,
    help="Search only these routes of TensorRT 11.1 and later, like '-knob=[a|b] -other=c'.",
)
@click.option("--max-memory", metavar="SIZE", help="The most GPU memory that the engine may need.")
@click.option("--max-engine-size", metavar="SIZE", help="The largest engine file that will do.")
@click.option(
    "--tactic-sources",
    "--tacticSources",
    metavar="LIST",
    help="Change the tactic sources of every build, like -CUBLAS,+CUDNN.",
)
@plugin_option
@click.option(
    "--timing-cache",
    "--timingCacheFile",
    metavar="FILE",
    type=click.Path(),
    help="Build one candidate on this timing cache, and merge the winner's into it.",
)
@click.option("--no-cuda-graph", is_flag=True, help="The winner must not use a CUDA graph.")
@objective_option
@click.option("--name", help="A name to load the entry by, on hosts without the model.")
@click.option("--seed", metavar="N", type=int, default=0, help="Seeds proposals and race order.")
@click.option("--force", is_flag=True, help="Start afresh, whatever is stored.")
@store_option
@fleet_options
@json_option
def search(model: str, as_json: bool, no_cuda_graph: bool, **options: Any) -> None:
    """Tune MODEL for this machine and store the fastest accurate engine.

    Run it again to resume an unfinished search, or with a larger budget to go on. Otherwise it
    answers from the store at once.

    \b
    Examples:
      tacticopt search resnet50.onnx --budget 10m
      tacticopt search bert.onnx --dim batch=1:8:32 --dim sequence=128 --name bert
      tacticopt search yolo.onnx --inputs frames/ --precision fp16,int8
      tacticopt search resnet50.onnx --serve batch=1@70 --serve batch=32@30 --max-memory 1GiB
    """
    from tacticopt.cli.entries import entry_json, how_to_load
    from tacticopt.cli.progress import progress_on_stderr
    from tacticopt.report.console import make_console
    from tacticopt.report.summary import print_summary
    from tacticopt.store.entry import Entry
    from tacticopt.store.store import Store
    from tacticopt.tuning import api

    with progress_on_stderr() as progress:
        arguments = {**given(options), "cuda_graph": not no_cuda_graph, "progress": progress}
        result = api.search(model, **arguments)
        for notice in result.record.notices if as_json else ():
            progress.notice(notice)
    store, entry = Store(options["store"]), Entry(result.entry, result.record)
    if as_json:
        print_json({"status": result.status, **entry_json(store, entry)})
    else:
        print_summary(make_console(), entry, result.status, how_to_load(store, entry, model))
