"""Finding the graph rewrites whose patterns a model has, and applying them, all on one load."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import onnx
import onnx_ir as ir

from tacticopt.core.errors import BackendError, TacticoptError
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.model.ir_model import save_ir, to_ir
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.reading import read_with_graph
from tacticopt.rewrites import registry
from tacticopt.rewrites.canonical.sweep import canonicalize
from tacticopt.rewrites.match.editing import infer_shapes, tidy
from tacticopt.rewrites.packing.token_mask import find_mask
from tacticopt.rewrites.registry import RewriteSpec

# The key in a rewritten model's metadata.
_APPLIED = "tacticopt.rewrites"


def apply_rewrites(
    path: Path, destination: Path, specs: Sequence[RewriteSpec], request: Request
) -> None:
    model = to_ir(read_with_node_names(path), path.parent)
    tidy(model)
    applied = []
    for spec in specs:
        try:
            if spec.needs_canonical:
                canonicalize(model)
            before = _wiring(model)
            spec.load().apply(model, request)
            tidy(model)
        except (OSError, MemoryError, TacticoptError):
            raise
        except Exception as error:
            raise BackendError(
                f"The graph rewrite {spec.knob} failed on this model: {error!r}",
                f"Leave it out with --set {spec.knob}=off.",
            ) from error
        if _wiring(model) != before:
            applied.append(spec.knob)
            infer_shapes(model)
    model.metadata_props[_APPLIED] = ",".join(applied)
    save_ir(model, path.parent, destination)


def applied_rewrites(path: Path) -> list[str]:
    """The knobs of the rewrites that changed the graph in a file of `apply_rewrites`."""
    notes = onnx.load_model_from_string(path.read_bytes()).metadata_props
    return [
        knob for each in notes if each.key == _APPLIED for knob in each.value.split(",") if knob
    ]


def _wiring(model: ir.Model) -> set[object]:
    return {(node, *node.inputs) for node in model.graph.all_nodes()}


def describe_model(path: Path) -> ModelInfo:
    info, model = read_with_graph(path)
    found, unchecked = {spec.knob: False for spec in registry.REWRITES}, {}
    for spec in registry.REWRITES:
        try:
            if spec.needs_canonical:
                canonicalize(model, has_weights=False)
            found[spec.knob] = spec.load().matches(model)
        # The search goes on: a malformed node is for the back end to refuse, by name.
        except Exception as error:
            detail = f"{type(error).__name__}: {error}".splitlines()[0]
            unchecked[spec.knob] = f"looking for the pattern failed ({detail})"
    mask = None
    with suppress(Exception):
        mask = find_mask(info, model)
    return replace(info, rewrites=found, unchecked_rewrites=unchecked, mask=mask)
