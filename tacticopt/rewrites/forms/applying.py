"""Listing a layer's forms, and applying the chosen ones. A form is spelled as in `windows:4`."""

from collections.abc import Mapping
from pathlib import Path

import onnx_ir as ir

from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Shape, ShapeRange
from tacticopt.model.ir_model import opset_in, save_ir, to_ir
from tacticopt.model.node_names import read_with_node_names
from tacticopt.rewrites.canonical.sweep import canonicalize
from tacticopt.rewrites.forms.registry import FORMS, load_form
from tacticopt.rewrites.match.editing import infer_shapes, tidy
from tacticopt.rewrites.match.patterns import fixed_sizes

# The first in which Pad and Slice take their bounds as inputs.
_OLDEST_OPSET = 11


def shaped_model(path: Path, request: Request) -> ir.Model:
    """The graph with its shapes inferred, from the sizes that the request fixes."""
    model = to_ir(read_with_node_names(path), path.parent)
    for value in model.graph.inputs:
        value.shape = ir.Shape(fixed_sizes(value, request))
    # An exporter's notes may hold the sizes that it traced with.
    declared = [value.shape for value in model.graph.outputs]
    for node in model.graph:
        for value in node.outputs:
            value.shape = None
    infer_shapes(model)
    for value, shape in zip(model.graph.outputs, declared, strict=True):
        value.shape = shape if value.shape is None else value.shape
    return model


def timed_graph(path: Path, shapes: Mapping[str, Shape]) -> ir.Graph:
    """The graph for inputs of just these shapes, with every size that can then be known."""
    request = Request({name: ShapeRange(each, each, each) for name, each in shapes.items()})
    model = shaped_model(path, request)
    results = (value for node in model.graph for value in node.outputs if value.uses())
    if not all(value.shape is not None and value.shape.is_static() for value in results):
        canonicalize(model, request)
    return model.graph


def forms_of(node: ir.Node) -> list[str]:
    """The forms worth trying on a node of a shaped model. Most nodes have none."""
    assert node.graph is not None
    if opset_in(node.graph) < _OLDEST_OPSET:
        return []
    return [f"{name}:{value}" for name in FORMS for value in load_form(name).values(node)]


def nodes_taken(node: ir.Node, form: str) -> list[ir.Node]:
    """The node, and the neighbours that this form replaces with it."""
    neighbours = getattr(load_form(form.partition(":")[0]), "neighbours", None)
    return [node, *(neighbours(node) if neighbours else ())]


def apply_form(node: ir.Node, form: str) -> None:
    name, _, value = form.partition(":")
    load_form(name).apply(node, int(value))


def apply_forms(path: Path, destination: Path, forms: Mapping[str, str], request: Request) -> None:
    """A form that no longer suits its node, as after a change to the model, is left out."""
    model = shaped_model(path, request)
    for node in [node for node in model.graph if node.name in forms]:
        if (form := forms.get(node.name or "")) in forms_of(node):
            apply_form(node, form)
    tidy(model)
    save_ir(model, path.parent, destination)
