"""Describing a model, with the graph rewrites whose patterns it has."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tacticopt.core.tensors import ModelInfo
from tacticopt.model.ir_model import to_ir
from tacticopt.model.reading import read_with_graph
from tacticopt.rewrites import registry


def describe_model(path: Path) -> ModelInfo:
    info, stripped = read_with_graph(path)
    found = {spec.knob: False for spec in registry.REWRITES}
    # A malformed node is for the back end to refuse, by name. Such a model gets no rewrites, and
    # nor does one with sparse initializers, which onnx-ir would drop.
    with suppress(Exception):
        if not stripped.graph.sparse_initializer:
            model = to_ir(stripped, path.parent)
            found = {spec.knob: spec.load().matches(model) for spec in registry.REWRITES}
    stored: dict[str, Any] = {s.stored_as: found[s.knob] for s in registry.REWRITES if s.stored_as}
    return replace(info, rewrites=found, **stored)
