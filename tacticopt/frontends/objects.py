"""The front ends, one for each kind of model. Neither onnx nor torch is imported to tell which."""

import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from tacticopt.core.errors import InputError, NoMatchingEntryError
from tacticopt.core.hub_names import is_hub_name, saved_folder
from tacticopt.core.records.progress import Progress
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store

if TYPE_CHECKING:
    from tacticopt.frontends.model_file import ModelFile

# A path, `hf:ID`, an `onnx.ModelProto` or a `torch.nn.Module`. Naming the last would need PyTorch.
Model = Any


class Frontend(NamedTuple):
    takes: Callable[[Model], bool]
    # It has `keep(model, keywords, store, progress)`, and for objects `entries_of(model, store)`.
    module: str


def is_path(model: Model) -> bool:
    return isinstance(model, str | os.PathLike) and isinstance(os.fspath(model), str)


def is_pretrained(model: Model) -> bool:
    return is_path(model) and (is_hub_name(model) or saved_folder(model) is not None)


def _is_instance(value: object, module: str, name: str) -> bool:
    # Whoever holds such an object has imported its library.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


# The first that takes a model gets it.
FRONTENDS = (
    Frontend(is_pretrained, "pretrained"),
    Frontend(is_path, "files"),
    Frontend(lambda model: _is_instance(model, "onnx", "ModelProto"), "protos"),
    Frontend(lambda model: _is_instance(model, "torch.nn", "Module"), "modules"),
)


def check_kind(model: Model) -> None:
    if any(frontend.takes(model) for frontend in FRONTENDS):
        return
    cure = "Give the path of an ONNX file, an onnx.ModelProto or a torch.nn.Module, or hf:ID."
    if isinstance(model, bytes | bytearray):
        cure += " For a model's bytes, call onnx.load_model_from_string first."
    elif isinstance(model, Mapping):
        cure += " A state dict holds only weights: load it into its module first."
    elif isinstance(model, type):
        cure += " This is a class: make an instance of it."
    elif _is_instance(model, "torch.export", "ExportedProgram"):
        cure += " For this one: torch.onnx.export(program).model_proto"
    raise InputError(f"An object of type {type(model).__name__} is not a model.", cure)


def model_file(
    model: Model, keywords: Mapping[str, Any], store: Store, progress: Progress
) -> "ModelFile":
    """The model as an ONNX file, and with `--preprocess hf:ID` opened. `keywords` are search's."""
    check_kind(model)
    changes = {}
    if is_hub_name(keywords["preprocess"]):
        from tacticopt.hub.processors import opened_preprocess

        asked = keywords["preprocess"], store, keywords["trust_remote_code"]
        changes["preprocess"] = opened_preprocess(*asked)
    found: ModelFile = _frontend(model).keep(model, keywords, store, progress)
    return replace(found, changes={**found.changes, **changes})


def entries_of(model: Model, store: Store) -> list[Entry]:
    """The entries that were tuned from a Python object, on any target. Raises if there is none."""
    entries: list[Entry] = _frontend(model).entries_of(model, store)
    if not entries:
        raise NoMatchingEntryError(
            f"The store {store.root} has no entry for this {type(model).__name__}, "
            "with its present graph and weights.",
            "Call tacticopt.search with it first, or give load that call's keywords as `build`.",
        )
    return entries


def _frontend(model: Model) -> Any:
    module = next(frontend.module for frontend in FRONTENDS if frontend.takes(model))
    return import_module(f"tacticopt.frontends.{module}")
