"""Telling what kind of model was given. Neither onnx nor torch is imported to find out."""

import os
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tacticopt.core.errors import InputError, NoMatchingEntryError
from tacticopt.core.files import existing_file
from tacticopt.core.records.progress import Progress
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store

if TYPE_CHECKING:
    from tacticopt.frontends.modules import Export

# A path, an `onnx.ModelProto` or a `torch.nn.Module`. Naming the last would need PyTorch.
Model = Any


def is_path(model: Model) -> bool:
    return isinstance(model, str | os.PathLike) and isinstance(os.fspath(model), str)


def check_kind(model: Model) -> None:
    if is_path(model) or _is_proto(model) or _is_module(model):
        return
    cure = "Give the path of an ONNX file, an onnx.ModelProto or a torch.nn.Module."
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
) -> tuple[Path, Any, "Export | None"]:
    """The model's ONNX file, `search`'s `inputs` as that file takes them, and a module's export."""
    check_kind(model)
    if is_path(model):
        return existing_file(model, "model"), keywords["inputs"], None
    if _is_proto(model):
        from tacticopt.frontends import protos

        return protos.keep(model, store), keywords["inputs"], None
    from tacticopt.frontends import modules

    return modules.keep(model, keywords, store, progress)


def entries_of(model: Model, store: Store) -> list[Entry]:
    """The entries that were tuned from a Python object, on any target. Raises if there is none."""
    if _is_proto(model):
        from tacticopt.frontends import protos

        entries = protos.entries_of(model, store)
    else:
        from tacticopt.frontends import modules

        entries = modules.entries_of(model, store)
    if not entries:
        raise NoMatchingEntryError(
            f"The store {store.root} has no entry for this {type(model).__name__}, "
            "with its present graph and weights.",
            "Call tacticopt.search with it first, or give load that call's keywords as `build`.",
        )
    return entries


def _is_proto(model: Model) -> bool:
    return _is_instance(model, "onnx", "ModelProto")


def _is_module(model: Model) -> bool:
    return _is_instance(model, "torch.nn", "Module")


def _is_instance(value: object, module: str, name: str) -> bool:
    # Whoever holds such an object has imported its library.
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
