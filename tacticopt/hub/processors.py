"""`--preprocess hf:ID`, from the store if it has been read there before."""

from contextlib import suppress
from pathlib import Path

from tacticopt.core.errors import CorruptEntryError, InputError
from tacticopt.core.hub_names import HubName, is_hub_name
from tacticopt.core.serial import digest
from tacticopt.core.user_code import is_function_name
from tacticopt.data.processor import Preprocess, Processor, Recipes
from tacticopt.hub.checkpoint import Checkpoint, open_checkpoint
from tacticopt.store.documents import read_document, write_document
from tacticopt.store.store import Store

_FOLDER = ".processors"


def names_processor(given: object) -> bool:
    """`hf:prepare` is a function in hf.py. A model's id has a slash or a hyphen."""
    return is_hub_name(given) and not is_function_name(str(given).strip())


def opened_preprocess(
    given: Preprocess | None, store: Store, is_trusted: bool = False
) -> Preprocess | None:
    """The option, with a `Processor` in the place of `hf:ID`."""
    if not (isinstance(given, str) and names_processor(given)):
        return given
    name = str(HubName.of(given))
    if _file(store, name).is_file():
        return recorded_preprocess(name, store)
    return processor_of(open_checkpoint(given, is_trusted), store)


def recorded_preprocess(name: str | None, store: Store) -> Preprocess | None:
    """An entry's own, but for a function: a record may come from anywhere, so it runs no code."""
    if name is None or not names_processor(name):
        return None if ":" in (name or "") else name
    return Processor(name, lambda: _stored(store, name) or _read_again(name, store))


def processor_of(checkpoint: Checkpoint, store: Store) -> Processor:
    name = str(checkpoint.pinned)
    return Processor(name, lambda: _stored(store, name) or _read(checkpoint, store))


def _file(store: Store, name: str) -> Path:
    return store.root / _FOLDER / f"{digest(name)[:24]}.json"


def _stored(store: Store, name: str) -> Recipes | None:
    with suppress(CorruptEntryError):
        return read_document(_file(store, name), Recipes)
    return None


def _read_again(name: str, store: Store) -> Recipes:
    try:
        return _read(open_checkpoint(name), store)
    except InputError as error:
        raise InputError(
            f"The entry's inputs were prepared by {name}, which cannot be read. {error.cause}",
            f"{error.cure} If the model has moved, give its place as --preprocess hf:FOLDER.",
        ) from error


def _read(checkpoint: Checkpoint, store: Store) -> Recipes:
    # This imports PyTorch, which a cached search is spared.
    from tacticopt.hub.recipes import read_recipes

    recipes, file = read_recipes(checkpoint), _file(store, str(checkpoint.pinned))
    # A store that cannot be written can still answer, and a refusal may have been cured next time.
    with suppress(OSError):
        if not recipes.refusal:
            file.parent.mkdir(parents=True, exist_ok=True)
            write_document(file, recipes)
    return recipes
