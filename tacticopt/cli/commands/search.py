"""`tacticopt search`."""

from typing import Any

import click

from tacticopt.cli.options import (
    SectionedCommand,
    flags_for,
    given,
    json_option,
    store_option,
    verbose_option,
)
from tacticopt.cli.output import print_json
from tacticopt.core.records.options import OPTIONS, keywords_in

_SECTIONS = {
    "Common options": [
        *("budget", "dims", "shapes", "inputs", "preprocess"),
        *("precision", "gates", "tolerance", "name", "store"),
    ],
    "Effort": keywords_in("limits"),
    "Shapes and labels": [*keywords_in("shapes"), "serve", "labels", "columns"],
    "A part of the model": ["outputs", "from_"],
    "What to search": [
        *("knobs", "build_routes", "tactic_sources", "cuda_graph", "objective"),
        *("max_memory", "max_engine_size"),
    ],
    "What every engine must have": [
        *("input_types", "output_types", "ignore_padding", "plugins", "python_plugins"),
        *keywords_in("features"),
    ],
    "Machines": [*keywords_in("machines"), "require_tensorrt"],
}


@click.command(cls=SectionedCommand, sections=_SECTIONS)
@click.argument("model", type=click.Path())
@flags_for(*(option.keyword for option in OPTIONS))
@click.option("--name", help="A name to load the entry by, on hosts without the model.")
@store_option
@verbose_option
@json_option
def search(model: str, as_json: bool, **options: Any) -> None:
    """Tune MODEL for this machine and store the fastest accurate engine.

    MODEL is an ONNX file, hf:ID for a model on the Hugging Face Hub, or a saved model's folder.

    Run it again to resume an unfinished search, or with a larger budget to go on. Otherwise it
    answers from the store at once.

    \b
    Examples:
      tacticopt search resnet50.onnx --budget 10m
      tacticopt search bert.onnx --dim batch=1:8:32 --dim sequence=128
      tacticopt search yolo.onnx --inputs frames/ --preprocess yolo --name yolo
      tacticopt search vit.onnx --inputs val/ --preprocess imagenet --gate top1
      tacticopt search bert.onnx --inputs real.npz --precision fp16,int8
      tacticopt search hf:dslim/bert-base-NER --inputs sentences.txt
    """
    from tacticopt.cli.entries import entry_json, how_to_load, notify_of_stale_exports
    from tacticopt.cli.progress import progress_on_stderr
    from tacticopt.report.console import make_console
    from tacticopt.report.summary import print_summary
    from tacticopt.store.entry import Entry
    from tacticopt.store.names import Names
    from tacticopt.store.store import Store
    from tacticopt.tuning import api

    with progress_on_stderr() as progress:
        result = api.search(model, progress=progress, **given(options))
        for notice in result.record.notices if as_json else ():
            progress.notice(notice)
    store, entry = Store(options["store"]), Entry(result.entry, result.record)
    if as_json:
        print_json({"status": result.status, **entry_json(store, entry)})
    else:
        call = how_to_load(store, entry, model)
        print_summary(make_console(), entry, result.status, call, progress.notices)
    notify_of_stale_exports(store, Names(store).by_generation().get(entry.folder, []))
