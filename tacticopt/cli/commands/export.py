"""`tacticopt export`."""

import os
import tempfile
from pathlib import Path

import click

from tacticopt.cli.commands.completion import complete_entry
from tacticopt.cli.options import json_option, machine_options, model_option, store_option
from tacticopt.cli.output import notify, print_json

_ENGINE_FORMATS = ("plain", "ultralytics", "onnxruntime")


@click.command()
@click.argument(
    "references", metavar="ENTRY...", nargs=-1, required=True, shell_complete=complete_entry
)
@click.option(
    "--output",
    "-o",
    metavar="PATH",
    type=click.Path(path_type=Path),
    required=True,
    help="A folder or an engine's path; a Triton repository; or an archive's or graph's path.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice([*_ENGINE_FORMATS, "triton", "archive", "onnx"], case_sensitive=False),
    help="What to write.  [default: archive for a .zip, otherwise plain]",
)
@click.option("--name", help="The model's name in Triton.  [default: the entry's]")
@click.option("--force", is_flag=True, help="Replace an existing engine, cache, archive or graph.")
@click.option(
    "--with-inputs",
    is_flag=True,
    help="Ship real inputs, in an archive or as Triton's warm-up.  [default: made-up ones]",
)
@model_option
@store_option
@machine_options
@json_option
def export(
    references: tuple[str, ...],
    output: Path,
    form: str | None,
    name: str | None,
    force: bool,
    with_inputs: bool,
    model: str | None,
    store: str | None,
    backend: str,
    device: int,
    cuda: str | None,
    as_json: bool,
) -> None:
    """Write entries out: as plain files, for another runtime, as an archive, or as a graph.

    \b
    Examples:
      tacticopt export detector --output detector.engine
      tacticopt export detector --format ultralytics --output yolo.engine
      tacticopt export detector --format onnxruntime --output context.onnx
      tacticopt export detector --format triton --output model_repository
      tacticopt export detector classifier --output engines.zip
      tacticopt export detector --format onnx --output winner.onnx
    """
    from tacticopt.backends.choice import BackendChoice
    from tacticopt.cli.bundles import bundles_to_export
    from tacticopt.cli.entries import entries_of_backend, entry_to_read, names_asked_for
    from tacticopt.core.errors import InputError
    from tacticopt.core.records.formats import echo_notice, echoed, engine_names, graph_notices
    from tacticopt.core.records.record import export_notice
    from tacticopt.core.serial import to_json
    from tacticopt.core.text import printable
    from tacticopt.export.pixels import pixels_notice
    from tacticopt.export.plain import ENGINE_SUFFIXES, export_plain
    from tacticopt.export.sharing import Sharing
    from tacticopt.export.triton import export_triton, servable
    from tacticopt.store.archive import as_stored, write_archive
    from tacticopt.store.archive_file import is_archive
    from tacticopt.store.bundles import Bundles
    from tacticopt.store.entry import label
    from tacticopt.store.exports import exporting_to, note_export
    from tacticopt.store.names import check_name
    from tacticopt.store.originals import check_same_kind, find_model, originals_of, real_output
    from tacticopt.store.store import Store

    opened, output = Store(store), real_output(output)
    form = form or ("archive" if output.suffix.lower() == ".zip" else "plain")
    if output.name.lower().endswith((".tar", ".tar.gz", ".tgz")):
        raise InputError("An archive is a zip file.", "End its name with .zip.")
    is_engine = form in _ENGINE_FORMATS
    is_one_file = form in ("archive", "onnx") or (
        is_engine and output.suffix.lower() in ENGINE_SUFFIXES
    )
    if form == "ultralytics" and output.suffix != ".engine":
        raise InputError("Ultralytics knows an engine by its suffix.", "End --output with .engine.")
    if form == "onnxruntime" and output.suffix.lower() != ".onnx":
        raise InputError("ONNX Runtime is given a model.", "End --output with .onnx.")
    if file := next((p for p in (output, *output.parents)[is_one_file:] if p.is_file()), None):
        raise InputError(f"{file} is a file, where a folder is needed.", "Change --output.")
    if model and form in ("plain", "onnxruntime"):
        raise InputError("Plain files need no model.", "Add --format onnx, or drop --model.")
    if with_inputs and (is_engine or form == "onnx"):
        raise InputError(
            "Only an archive and Triton's warm-up hold inputs.",
            "Give --format archive or --format triton, or drop --with-inputs.",
        )
    choice = BackendChoice(backend, device, cuda)
    # A reference may be the model's path, and the model may have moved there.
    given_models = [Path(each) for each in (*references, model) if each and os.path.isfile(each)]  # noqa: PTH113
    details: dict[str, object] = {}
    if form == "onnx":
        if len(references) > 1:
            raise InputError("An ONNX file holds one entry's graph.", "Export each by itself.")
        # These need onnx, which the other formats do not.
        from tacticopt.cli.views.graphs import explain_export
        from tacticopt.export.remainder import export_graphs

        entries = [entry_to_read(opened, references[0], choice)]
        with exporting_to(opened, output.parent):
            graph = export_graphs(entries[0], model, references[0], output, force)
        explain_export(graph)
        for notice in graph_notices(echoed(entries[0].record.model)) if graph.build else ():
            notify(notice)
        files, details = graph.files, to_json(graph)
    elif is_engine:
        if len(references) > 1:
            raise InputError("Plain files hold one entry.", "Export each, or write a .zip.")
        entries = [entry_to_read(opened, references[0], choice)]
        exported, header, place, beside = entries, b"", output, {}
        if form == "ultralytics":
            from tacticopt.export.ultralytics import header_for, predict_notice

            header = header_for(entries[0].record, find_model(entries[0], model, references[0]))
            if advice := predict_notice(entries[0].record):
                notify(advice)
        if form == "onnxruntime":
            from tacticopt.export.ep_context import context_model, provider_notice

            if (place := output.with_suffix(".engine")).is_dir():
                raise InputError(f"{place} is a folder.", "Change --output.")
            beside = {output: context_model(entries[0], opened, place)}
            notify(provider_notice(entries[0].record))
        with exporting_to(opened, place.parent if is_one_file and not place.is_dir() else place):
            files = export_plain(entries[0], opened, place, force, given_models, header, beside)
        if entries[0].record.target.backend != "cpu":
            for own, pair in engine_names(entries[0].record.model, entries[0].engine).items():
                notify(echo_notice(own, *pair))
        losses = export_notice(entries[0].record.outcome), pixels_notice(entries[0].record, opened)
        for loss in filter(None, losses):
            notify(loss)
        is_misnamed = output in files and output.suffix.lower() != ".onnx"
        if entries[0].record.target.backend == "cpu" and is_misnamed:
            notify(f"Despite its name, {output} is an ONNX model that was tuned for the processor.")
    elif form == "triton":
        entries = entries_of_backend(opened, references, backend)
        exported = servable(entries, lambda notice: None)
        first = min(exported, key=entries.index)
        named = names_asked_for(opened, references).get(first.folder, [])
        name = name or [*named, label(exported[0].record.model.file_name)][0]
        check_name(name)
        if len({entry.record.model.file_name for entry in entries}) > 1 < len(references):
            raise InputError("These are entries of different models.", "Export one at a time.")
        with exporting_to(opened, output / name), tempfile.TemporaryDirectory() as scratch:
            sharing = Sharing(choice, model, Path(scratch), notify)
            answered = [sharing.with_dimensions(e) if e in exported else e for e in entries]
            examples_of = (lambda e: e.checked_sets()[0]) if with_inputs else sharing.warm_up_sets
            files = export_triton(answered, output, name, notify, examples_of)
    else:
        stored = Bundles(opened)
        plain = [each for each in references if not stored.referred_to(each)]
        bundles = bundles_to_export(stored, [r for r in references if r not in plain], backend)
        entries = entries_of_backend(opened, plain, backend) if plain else []
        parts = (entry for each in bundles for entry in stored.entries(each.bundle))
        entries = list({entry.folder: entry for entry in (*entries, *parts)}.values())
        originals_of(entries, given_models).check(output)
        if output.is_dir() or (output.exists() and not force):
            raise InputError(f"{output} exists.", "Add --force to replace a file.")
        if not is_archive(output):
            check_same_kind(output, (".zip",))
        with exporting_to(opened, output.parent), tempfile.TemporaryDirectory() as scratch:
            shared = Sharing(choice, model, Path(scratch), notify).contents
            names = names_asked_for(opened, plain)
            write_archive(entries, names, output, as_stored if with_inputs else shared, bundles)
        files = [output]
    if is_engine or form == "triton":
        names = names_asked_for(opened, references)
        copies = [(each, entry) for entry in exported for each in names.get(entry.folder, [])]
        again = ["--format", form, "--output", str(output.absolute())]
        again += [] if backend == "auto" else ["--backend", backend]
        again += ["--with-inputs"] * with_inputs
        if form == "triton":
            note_export(opened, output / str(name), [*again, "--name", str(name)], copies, True)
        else:
            engine = output if is_one_file else output / entries[0].record.engine_file
            note_export(opened, engine, [*again, "--force"], copies, False)
    if as_json:
        paths = [file.absolute() for file in files]
        folders = [entry.folder for entry in entries]
        print_json({**details, "format": form, "files": paths, "entries": folders})
    else:
        click.echo(printable("\n".join(map(str, files))))
