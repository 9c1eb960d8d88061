"""Computes a model's intermediate tensors, and extracts subgraphs as standalone models."""

import tempfile
from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.model.graph import Flow, all_nodes, carries_values, subgraphs
from tacticopt.model.reading import parse_model
from tacticopt.model.weights import save_standalone
from tacticopt.reference.outputs import compute_reference


class SubgraphExtractor:
    """Indexes a model's top-level nodes. An If or a Loop counts as one node."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._model = parse_model(path.read_bytes(), path)
        graph = self._model.graph
        self.nodes = list(graph.node)
        self._producers = {name: i for i, n in enumerate(self.nodes) for name in n.output if name}
        inputs = {value.name for value in graph.input} - {t.name for t in graph.initializer}
        flow = Flow(graph)
        self._data = flow.reach(inputs, carries_values)
        self._variable = flow.reach(inputs, lambda node, position: True)

    def label(self, index: int) -> str:
        node = self.nodes[index]
        return str(node.name or node.output[0])

    def producer(self, tensor: str) -> int | None:
        return self._producers.get(tensor)

    def readers(self, tensor: str) -> list[int]:
        return [index for index, node in enumerate(self.nodes) if tensor in _reads(node)]

    def computes_on_data(self, index: int) -> bool:
        return not self._data.isdisjoint(self.nodes[index].output)

    def upstream(self, tensors: Iterable[str]) -> list[str]:
        """The tensors and their data-dependent ancestors, in topological order."""
        found = self._ancestry(tensors, self._data)
        return [name for index in sorted(found) for name in self.nodes[index].output if name]

    def values(self, tensors: Sequence[str], sets: Sequence[Arrays]) -> list[Arrays]:
        """Intermediate tensors as ONNX Runtime computes them, for each input set."""
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "exposed.onnx")
            self.save_with_outputs([ValueInfoProto(name=name) for name in tensors], path)
            found = compute_reference(path, sets, made_up=False)
        if found is None:
            raise InputError(
                f"ONNX Runtime cannot run {self.path.name}, so its inner tensors are unknown.",
                "Try it on a part of the model that has only standard operators.",
            )
        return [
            {k: v for k, v in outputs.items() if isinstance(v, np.ndarray)} for outputs in found
        ]

    def save_with_outputs(self, outputs: Sequence[ValueInfoProto], destination: Path) -> None:
        model = ModelProto()
        model.CopyFrom(self._model)
        model.graph.ClearField("output")
        model.graph.output.extend(outputs)
        save_standalone(model, self.path.parent, destination)

    def extract(
        self, chosen: Collection[int], inputs: Arrays, destination: Path
    ) -> tuple[Arrays, Arrays]:
        """Write the nodes as a model of their own. Returns its inputs and reference outputs."""
        stretch = self._closed(chosen)
        made = {name for index in stretch for name in self.nodes[index].output if name}
        read = list(dict.fromkeys(name for i in stretch for name in _reads(self.nodes[i])))
        read_elsewhere = {value.name for value in self._model.graph.output} | {
            name for i, node in enumerate(self.nodes) if i not in stretch for name in _reads(node)
        }
        results = sorted(made & read_elsewhere or made - set(read))
        given = [name for name in read if name not in made]
        computed = [name for name in given if name in self._producers]
        values = inputs | self.values([*computed, *results], [inputs])[0]

        # Tensors that do not depend on the data (weights, shapes) become constants.
        feeds = {name: values[name] for name in given if name in self._data}
        graph = helper.make_graph(
            [self.nodes[index] for index in sorted(stretch)],
            f"{self.path.stem} excerpt",
            [declare(name, array) for name, array in feeds.items()],
            [declare(name, values[name]) for name in results],
            [tensor for tensor in self._model.graph.initializer if tensor.name in given]
            + [numpy_helper.from_array(values[n], n) for n in computed if n not in self._data],
        )
        excerpt = helper.make_model(
            graph,
            opset_imports=self._model.opset_import,
            # From version 4 on, weights need not be listed among the inputs.
            ir_version=max(4, self._model.ir_version),
            functions=self._model.functions,
        )
        save_standalone(excerpt, self.path.parent, destination)
        return feeds, {name: values[name] for name in results}

    def _closed(self, chosen: Collection[int]) -> set[int]:
        """The chosen nodes, every node on a path between them, and nodes that prepare weights."""
        outputs = [name for index in chosen for name in self.nodes[index].output]
        below = Flow(self._model.graph).reach(outputs, carries_values)
        stretch = {*chosen, *self._ancestry(outputs, below)}
        constant = self._producers.keys() - self._variable
        reads = [name for index in stretch for name in _reads(self.nodes[index])]
        return stretch | self._ancestry(reads, constant)

    def _ancestry(self, tensors: Iterable[str], within: Collection[str]) -> set[int]:
        """The nodes that the tensors come from, following only tensors that are `within`."""
        found: set[int] = set()
        frontier = list(tensors)
        while frontier:
            name = frontier.pop()
            index = self._producers.get(name)
            if index is not None and index not in found and name in within:
                found.add(index)
                frontier += _reads(self.nodes[index])
        return found


def declare(name: str, array: Array, with_shape: bool = True) -> ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(array.dtype)
    return helper.make_tensor_value_info(name, element, array.shape if with_shape else None)


def _reads(node: NodeProto) -> list[str]:
    """A node's inputs, and the outer tensors that its subgraphs use."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        inner = list(all_nodes(graph))
        own = {name for each in inner for name in each.output}
        own |= {item.name for item in (*graph.input, *graph.initializer)}
        names += [name for each in inner for name in each.input if name and name not in own]
    return names
