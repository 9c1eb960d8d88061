"""A `torch.nn.Module` as a model: its export in the store, and the entries tuned from that."""

import copy
import sys
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch

from tacticopt.core.errors import InputError
from tacticopt.core.records.progress import Progress
from tacticopt.core.user_code import code_sha256, running
from tacticopt.core.user_code import name_of as function_name
from tacticopt.frontends.calls import Call, Input
from tacticopt.frontends.eager import Eager, sources_of
from tacticopt.frontends.examples import (
    EXAMPLE_CURE,
    Example,
    Parameters,
    example_of,
    read_examples,
    stated_shapes,
    traced_shapes,
)
from tacticopt.frontends.model_file import Export, ModelFile, Original
from tacticopt.frontends.state import named_weights, sha256_tensors
from tacticopt.frontends.tracing import ModuleTrace, name_of
from tacticopt.store.entry import Entry
from tacticopt.store.models import Models
from tacticopt.store.store import Store


class WithCall(torch.nn.Module):  # type: ignore[misc]
    """A module that says how it is traced. Its `inputs` are dicts under that call's names."""

    call: Call


def keep(module: Any, keywords: Mapping[str, Any], store: Store, progress: Progress) -> ModelFile:
    """The inputs get the names that the exported file has."""
    module = _unwrapped(module)
    sources = sources_of(module)
    name = name_of(module)
    weights = sha256_tensors(named_weights(module))
    call, inputs = _call_and_inputs(module, keywords)
    progress.stage(f"Tracing {name}")
    trace = ModuleTrace(module := _safe_to_export(module), call)
    if lost := [each for each, holds_tensors in trace.left_out.items() if holds_tensors]:
        raise InputError(
            f"{name} returns {lost[0]!r} as an object, so its engine would lack those tensors.",
            "Return them as tensors, in tuples or dicts, and take a cache in the same way. To do "
            "without a transformers model's cache, set its config.use_cache to False.",
        )
    if trace.left_out:
        progress.notice(f"Results that are not tensors are left out: {', '.join(trace.left_out)}.")

    def write(path: Path) -> None:
        progress.stage(f"Exporting {name} to ONNX")
        trace.write(path)

    path = Models(store).keep(name, trace.fingerprint, write, weights, call.to_text())
    originals = [Eager(_safe_to_export(each), call, trace.outputs) for each in sources]
    original = Original(Eager(module, call, trace.outputs), originals, trace.assumptions)
    export = Export(_behaviour(module, sources, call), lambda: original)
    return ModelFile(path, {"inputs": inputs}, export)


def entries_of(module: Any, store: Store) -> list[Entry]:
    module, models = _unwrapped(module), Models(store)
    weights = sha256_tensors(named_weights(module))
    module = _safe_to_export(module)
    entries: dict[Path, Entry] = {}
    notes = models.notes().values()
    for call in sorted({note.call for note in notes if note.weights_sha256 == weights}):
        # Another module with the same weights may not take this call.
        with suppress(InputError):
            if path := models.find(ModuleTrace(module, Call.from_text(call)).fingerprint):
                entries |= {entry.folder: entry for entry in store.entries_of_model(path)}
    return list(entries.values())


def _call_and_inputs(module: Any, keywords: Mapping[str, Any]) -> tuple[Call, Any]:
    if isinstance(module, WithCall):
        return module.call, keywords["inputs"]
    parameters = Parameters.of(module.forward)
    examples, inputs = read_examples(keywords["inputs"], parameters)
    examples = examples or [_example_from_shapes(keywords, parameters)]
    shapes = [{n: tuple(tensor.shape) for n, tensor in each.tensors.items()} for each in examples]
    traced = traced_shapes(shapes, keywords)
    specs = (Input(n, _dtype(n, t, module), *traced[n]) for n, t in examples[0].tensors.items())
    return Call(tuple(specs), examples[0].layout), inputs


def _behaviour(module: Any, sources: list[Any], call: Call) -> str | None:
    """None where the module holds something that cannot be read."""
    # A library's code is hashed by its version.
    packages = sorted({type(each).__module__.partition(".")[0] for each in module.modules()})
    versions = [getattr(sys.modules.get(each), "__version__", None) for each in packages]
    holder = partial(tuple, [module, sources, call.layout, versions])
    with suppress(InputError):
        return code_sha256(holder, function_name(holder))
    return None


def _unwrapped(module: Any) -> Any:
    """The module inside `torch.compile` and the data-parallel wrappers."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return _unwrapped(module.module)
    return _unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def _safe_to_export(module: Any) -> Any:
    """A copy, if `eval` does more than set flags. A LoRA layer merges its weights there."""
    if isinstance(module, torch.jit.ScriptModule):
        # Its trace is a real call, which may change attributes that cannot be put back.
        return copy.deepcopy(module)
    layers = (each for each in module.modules() if getattr(each, "training", False))
    if all(type(each).train is torch.nn.Module.train for each in layers):
        return module
    cure = "Call its eval() first."
    with running(f"{name_of(module)} has a train() of its own, and cannot be copied", cure):
        return copy.deepcopy(module).eval()


def _example_from_shapes(keywords: Mapping[str, Any], parameters: Parameters) -> Example:
    shapes = next(filter(None, stated_shapes(keywords)), {})
    if not shapes or min(min(shape, default=0) for shape in shapes.values()) < 0:
        first = parameters.name_at(0)
        raise InputError(
            "A module needs an example to be exported, as it declares no shapes or types.",
            f"{EXAMPLE_CURE} For float inputs that are files or made up, shapes are enough: "
            f"shapes={{{first!r}: (1, 3, 224, 224)}}.",
        )
    # The widest float, which `_dtype` narrows to the module's own.
    blanks = {n: torch.empty(s, dtype=torch.float64, device="meta") for n, s in shapes.items()}
    return example_of(blanks, parameters)


def _dtype(name: str, example: Any, module: Any) -> str:
    """The example's type, but the module's own for float64, which NumPy makes unasked."""
    dtype = str(example.dtype)
    if dtype.endswith("float64"):
        floats = (t.dtype for _, t in named_weights(module) if t.is_floating_point())
        dtype = str(next(floats, torch.float32))
    dtype = dtype.removeprefix("torch.")
    if dtype == "bfloat16" or not isinstance(getattr(torch, dtype, None), torch.dtype):
        raise InputError(
            f"The example for {name!r} is {dtype}, which an engine's inputs cannot be.",
            "Give the module and its examples in float32. The search tries lower precisions.",
        )
    return dtype
