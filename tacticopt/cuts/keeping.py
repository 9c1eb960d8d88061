"""A part's file, which the store keeps like an export, and the way back to the whole model."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

from tacticopt.core.errors import InputError
from tacticopt.core.files import existing_file
from tacticopt.core.records.tensors import Arrays, TensorSpec, Whole
from tacticopt.core.serial import digest
from tacticopt.store.entry import Entry
from tacticopt.store.models import Models, model_places
from tacticopt.store.originals import find_model, first_place_of
from tacticopt.store.store import Store


def keep_part(
    store: Store,
    whole: Whole,
    starts: Sequence[str],
    ends: Sequence[str],
    examples: Callable[[], Sequence[Arrays]] | None,
    plugins: Sequence[str],
) -> Path:
    """`examples` gives a few of the model's input sets, which show its inner tensors' shapes."""
    fingerprint = digest([whole.model.sha256, starts, ends, examples is not None])

    def write(path: Path) -> None:
        write_part(path, whole, starts, ends, (), examples() if examples else (), plugins)

    return _keep(store, whole, fingerprint, write)


def write_part(
    destination: Path,
    whole: Whole,
    starts: Sequence[str],
    ends: Sequence[str],
    known: Sequence[TensorSpec] = (),
    examples: Sequence[Arrays] = (),
    plugins: Sequence[str] = (),
) -> None:
    # These need onnx, which a cached search does not.
    from tacticopt.cuts.probing import inner_specs
    from tacticopt.cuts.wiring import Wiring, declaration

    wiring = Wiring(Path(whole.path))
    piece = wiring.part(starts, ends)
    own = (*wiring.inputs, *wiring.outputs)
    inner = [name for name in (*piece.inputs, *piece.outputs) if name not in own]
    # An output that becomes an input may lack its rank, or have names that nothing gives a size.
    inner += [name for name in piece.inputs if name in wiring.outputs and name in wiring.makers]
    specs = known or inner_specs(wiring, inner, whole.model.inputs, examples, plugins)
    model = wiring.extract(piece, {s.name: declaration(s) for s in specs if s.name in inner})
    # So that new weights outside the part make it a new version too.
    model.metadata_props.add(key="tacticopt.cut_from", value=whole.model.sha256)
    wiring.save(model, destination)


def find_whole(entry: Entry, given: str | None, reference: str) -> Whole:
    """The model that the entry was cut from: at `given`, at its reference, or where it was."""
    record, model = entry.record, entry.record.model.given
    places = [Path(reference), *model_places(entry, record.given_path)]
    if path := first_place_of(model, [existing_file(given, "model")] if given else places):
        return Whole(str(path), model)
    if given:
        raise InputError(
            f"{given} is not the model that this entry was cut from.",
            f"Give that {model.file_name}, with its weights, as --model.",
        )
    raise InputError(
        f"This entry was cut from {record.given_path}, which has moved or changed.",
        "Give it with --model.",
    )


def find_graph(entry: Entry, given: str | None, reference: str) -> Path:
    """Like `find_model`. A part that this store lacks, as after an import, is cut again."""
    record = entry.record
    if not record.model.whole:
        return find_model(entry, given, reference)
    if given:
        # It is checked even where the part is at hand.
        find_whole(entry, given, reference)
    with suppress(InputError):
        return find_model(entry, None, reference)
    whole, request = find_whole(entry, given, reference), record.request
    specs = (*record.model.inputs, *record.model.outputs)
    fingerprint = Path(record.model_path).parent.name.rpartition("-")[2]
    return _keep(
        Store(entry.folder.parents[1]),
        whole,
        fingerprint,
        lambda path: write_part(path, whole, request.starts, request.ends, specs),
    )


def _keep(store: Store, whole: Whole, fingerprint: str, write: Callable[[Path], None]) -> Path:
    name = Path(whole.model.file_name).stem
    return Models(store).keep(name, fingerprint, write, cut_from=whole.model.file_sha256)
