"""Describing a model, with the graph rewrites whose patterns it has."""

from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tacticopt.core.records.tensors import ModelInfo
from tacticopt.model.ir_model import to_ir
from tacticopt.model.reading import read_with_graph
from tacticopt.rewrites import registry


def describe_model(path: Path) -> ModelInfo:
    info, stripped = read_with_graph(path)
    model = cache(partial(to_ir, stripped, path.parent))
    found, unchecked = {spec.knob: False for spec in registry.REWRITES}, {}
    for spec in registry.REWRITES:
        if stripped.graph.sparse_initializer:
            unchecked[spec.knob] = "the model has sparse initializers, which a rewrite would drop"
            continue
        try:
            found[spec.knob] = spec.load().matches(model())
        # The search goes on: a malformed node is for the back end to refuse, by name.
        except Exception as error:
            detail = f"{type(error).__name__}: {error}".splitlines()[0]
            unchecked[spec.knob] = f"looking for the pattern failed ({detail})"
    return replace(info, rewrites=found, unchecked_rewrites=unchecked)
