"""Which nodes lie before, within and after a cut, and any set of them as a model."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path

import numpy as np
import onnx_ir as ir
from onnx import ModelProto, ValueInfoProto, helper

from tacticopt.accuracy.wandering import RANDOM_OPERATORS
from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import cut_options, spell_names
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.model.graph import all_nodes, all_tensors, attributes
from tacticopt.model.ir_model import (
    as_written,
    downstream,
    fresh_name,
    name_of,
    reads,
    subgraphs_of,
)
from tacticopt.model.node_names import read_with_node_names
from tacticopt.model.roles import SHAPE_INPUTS
from tacticopt.model.weights import embed_weights, gather_weights, is_external

Names = Sequence[str]

# The axis of each one's first result that counts what it has selected, unless it names another.
_SELECTING = {"Compress": 0, "NonMaxSuppression": 0, "NonZero": 1, "Unique": 0}


@dataclass(frozen=True)
class Piece:
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Wiring:
    """Tensors go by their names, and nodes by their places, in an order in which they can run."""

    def __init__(self, path: Path) -> None:
        self.path, self.proto = path, read_with_node_names(path)
        embed_weights(self.proto, path.parent, only_small=True)
        self._model = as_written(self.proto, path.parent)
        self.graph = graph = self._model.graph
        self.nodes = list(graph)
        self.inputs, self.outputs = (tuple(map(name_of, s)) for s in (graph.inputs, graph.outputs))
        # With what a node's branches and loop bodies take from outside.
        self.reads = [tuple(dict.fromkeys(map(name_of, reads(node)))) for node in self.nodes]
        self.makes = [tuple(filter(None, map(name_of, node.outputs))) for node in self.nodes]
        self.makers = {name: place for place, names in enumerate(self.makes) for name in names}
        # The others are constant, and every piece that needs one gets its own copy.
        self.varying = set(self.inputs)
        for place, names in enumerate(self.reads):
            if not self.varying.isdisjoint(names) or self.is_random(place):
                self.varying.update(self.makes[place])

    def within(self, place: int) -> list[ir.Node]:
        """The node, and those of its subgraphs."""
        node = self.nodes[place]
        return [node, *(inner for graph in subgraphs_of(node) for inner in graph.all_nodes())]

    def is_random(self, place: int) -> bool:
        return any(node.op_type.startswith(RANDOM_OPERATORS) for node in self.within(place))

    def by_values(self, shape_inputs: Collection[str] = ()) -> set[str]:
        """The tensors that depend on the inputs' values, and not on their shapes alone."""
        data = (value for value in self.graph.inputs if value.name not in shape_inputs)
        return set(map(name_of, downstream(data)))

    def sized_by_values(self, inputs: Iterable[TensorSpec]) -> set[int]:
        """The nodes that take their result's size from a value, which an engine must know ahead."""
        found = self.by_values([spec.name for spec in inputs if spec.holds_shape])
        return {
            place
            for place, node in enumerate(self.nodes)
            for at, value in enumerate(node.inputs)
            if at in SHAPE_INPUTS.get(node.op_type, ()) and name_of(value) in found
        }

    def of_unforeseen_size(self, inputs: Iterable[TensorSpec]) -> set[str]:
        """The tensors whose size may depend on the inputs' values."""
        selecting = {place for place, node in enumerate(self.nodes) if node.op_type in _SELECTING}
        return self.made_from(selecting | self.sized_by_values(inputs))

    def counts(self) -> list[tuple[str, int]]:
        """The tensors and axes whose size is a number of selected values."""
        return [
            (name_of(node.outputs[0]), attributes(node).get("axis", _SELECTING[node.op_type]))
            for node in self.nodes
            if node.op_type in _SELECTING
        ]

    def made_from(self, places: Collection[int]) -> set[str]:
        """What these nodes make, and all that comes of it."""
        found: set[str] = set()
        for place, names in enumerate(self.reads):
            if place in places or not found.isdisjoint(names):
                found.update(self.makes[place])
        return found

    def needed_for(self, ends: Iterable[str], given: Collection[str] = ()) -> list[int]:
        found: set[int] = set()
        frontier = list(ends)
        while frontier:
            name = frontier.pop()
            if name not in given and name in self.makers and self.makers[name] not in found:
                found.add(self.makers[name])
                frontier += self.reads[self.makers[name]]
        return sorted(found)

    def made_for(self, ends: Iterable[str], given: Collection[str] = ()) -> set[str]:
        """The tensors that are computed on the way to `ends`, less the constant ones."""
        places = self.needed_for(ends, given)
        return {name for place in places for name in self.makes[place]} & self.varying

    def piece(self, ends: Names, given: Collection[str] = ()) -> Piece:
        """From `given` and the model's inputs, as far as it reads them, to `ends`."""
        read = {*ends, *(n for place in self.needed_for(ends, given) for n in self.reads[place])}
        inner = sorted(read.intersection(given) - {*self.inputs}, key=self._order)
        return Piece((*(name for name in self.inputs if name in read), *inner), tuple(ends))

    def part(self, starts: Names, ends: Names) -> Piece:
        """What the engine computes. Raises unless these tensors make a cut."""
        for flag, names in (("--from", starts), ("--outputs", ends)):
            for name in names:
                self._check_name(flag, name, names)
        piece = self.piece(ends or self.outputs, earlier := self.made_for(starts))
        for name in piece.outputs:
            if name in earlier or (name in self.inputs and name not in self.outputs):
                others = [each for each in piece.outputs if each not in (*earlier, *self.inputs)]
                raise InputError(
                    f"The output {name!r} does not come after the tensors where the part begins.",
                    f"Give: {cut_options((), others)}"
                    if others
                    else "Begin earlier, or end later.",
                )
        inner = [name for name in piece.inputs if name not in self.inputs]
        cure = f"Give: {cut_options(inner, ())}" if inner else "Leave out --from."
        if lacking := [name for name in inner if name not in starts]:
            raise InputError(
                f"The part also reads {_listed(lacking)}, which the model computes before it.", cure
            )
        if unread := [name for name in starts if name not in piece.inputs]:
            raise InputError(f"The part's outputs do not need {_listed(unread)}.", cure)
        if not piece.inputs:
            raise InputError("The part reads no input.", "Give --outputs that come of the inputs.")
        return piece

    def extract(self, piece: Piece, declared: Mapping[str, ValueInfoProto]) -> ModelProto:
        """Its large weights stay in the files beside `path`. An undeclared output has no type."""
        whole, model = self.proto.graph, ModelProto(ir_version=self._model.ir_version)
        model.opset_import.extend(self.proto.opset_import)
        model.functions.extend(self.proto.functions)
        model.graph.name = whole.name or "part"
        places = self.needed_for(piece.outputs, piece.inputs)
        model.graph.node.extend(whole.node[place] for place in places)
        for node in model.graph.node:
            # A node that runs for another of its outputs must not make an input once more.
            node.output[:] = [
                fresh_name(self.graph, name, "unused") if name in piece.inputs else name
                for name in node.output
            ]
        read = {*piece.outputs, *(name for place in places for name in self.reads[place])}
        model.graph.initializer.extend(each for each in whole.initializer if each.name in read)
        known = {value.name: value for value in (*whole.output, *whole.input)} | dict(declared)
        model.graph.input.extend(known[name] for name in piece.inputs)
        model.graph.output.extend(known.get(n, ValueInfoProto(name=n)) for n in piece.outputs)
        # Nothing else tells the types that a custom operator returns.
        made = (self.makes[place] for place in places if self.nodes[place].domain)
        custom = {name for names in made for name in names} - {*piece.outputs}
        model.graph.value_info.extend(each for each in whole.value_info if each.name in custom)
        return model

    def save(self, model: ModelProto, destination: Path) -> None:
        """With any external weights in one file beside it. `model` is changed."""
        if any(map(is_external, all_tensors(model.graph))):
            weights = destination.with_name(f"{destination.name}.data")
            gather_weights(model, self.path.parent, weights, weights.name)
        destination.write_bytes(model.SerializeToString())

    def _order(self, name: str) -> tuple[int, str]:
        return self.makers[name], name

    def _check_name(self, flag: str, name: str, others: Names) -> None:
        if name in self.varying or (flag == "--outputs" and name in self.outputs):
            return
        if name in self.makers or name in self.graph.initializers:
            raise InputError(f"{name!r} is a constant.", f"Leave it out of {flag}.")
        inner = (node for graph in self.graph.subgraphs() for node in graph)
        if any(value.name == name for node in inner for value in node.outputs):
            raise InputError(
                f"{name!r} lies inside a branch or a loop, where a model cannot be cut.",
                "Give a tensor that the If, Loop or Scan node itself reads or returns.",
            )
        cause = f"{self.path.name} has no tensor {name!r}."
        for node, made in zip(self.nodes, self.makes, strict=True):
            if node.name == name:
                raise InputError(cause, f"That is a node, which makes {_listed(made)}.")
        known = sorted(self.varying)
        for whole in known:
            if "," in whole and {each.strip() for each in whole.split(",")} <= {*others}:
                raise InputError(cause, f"Put double quotes in its value: {spell_names([whole])}")
        near = get_close_matches(name, known)
        guess = f"The nearest names are {_listed(near)}. " if near else ""
        raise InputError(cause, f"{guess}The model's outputs are {_listed(self.outputs)}.")


def seeded(model: ModelProto) -> ModelProto:
    """So that the same inputs give a search the same tensors, and the same key."""
    for place, node in enumerate(all_nodes(model.graph)):
        is_random = node.op_type.startswith(RANDOM_OPERATORS) and not node.domain
        if is_random and all(each.name != "seed" for each in node.attribute):
            node.attribute.append(helper.make_attribute("seed", float(place + 1)))
    return model


def declaration(spec: TensorSpec) -> ValueInfoProto:
    element = ir.DataType.from_numpy(np.dtype(spec.dtype))
    return helper.make_tensor_value_info(spec.name, element, spec.dims)


def _listed(names: Names) -> str:
    return ", ".join(map(repr, names))
