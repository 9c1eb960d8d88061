"""Computes a model's intermediate tensors, and extracts subgraphs as standalone models."""

import tempfile
from collections.abc import Collection, Iterable, Sequence
from copy import copy
from pathlib import Path
from typing import cast

import numpy as np
import onnx_ir as ir

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array, Arrays
from tacticopt.model.ir_model import Tensor, as_written, downstream, reads
from tacticopt.model.normalize import parse_model
from tacticopt.model.weights import save_standalone
from tacticopt.reference.outputs import compute_reference


class SubgraphExtractor:
    """Indexes a model's top-level nodes. An If or a Loop counts as one node."""

    def __init__(self, path: Path) -> None:
        self.path = path
        proto = parse_model(path.read_bytes(), path)
        # As the file has them, which is with their tensors' names.
        self.nodes = list(proto.graph.node)
        self._model = as_written(proto, path.parent)
        self._graph = graph = self._model.graph
        self._reads = [[str(tensor.name) for tensor in reads(node)] for node in graph]
        self._producers = {name: i for i, n in enumerate(self.nodes) for name in n.output if name}
        self._data = _names(downstream(graph.inputs))
        self._variable = _names(downstream(graph.inputs, lambda *_: True))

    def label(self, index: int) -> str:
        node = self.nodes[index]
        return str(node.name or node.output[0])

    def producer(self, tensor: str) -> int | None:
        return self._producers.get(tensor)

    def readers(self, tensor: str) -> list[int]:
        return [index for index, names in enumerate(self._reads) if tensor in names]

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
            self.save_with_outputs([ir.Value(name=name) for name in tensors], path)
            found = compute_reference(path, sets, made_up=False)
        if found is None:
            raise InputError(
                f"ONNX Runtime cannot run {self.path.name}, so its inner tensors are unknown.",
                "Try it on a part of the model that has only standard operators.",
            )
        return [
            {k: v for k, v in outputs.items() if isinstance(v, np.ndarray)} for outputs in found
        ]

    def save_with_outputs(self, outputs: Sequence[ir.Value], destination: Path) -> None:
        """`outputs` stand for the model's tensors of their names, as those of `declare` do."""
        graph = self._graph
        self._save(
            graph.name, graph.inputs, outputs, graph, graph.initializers.values(), destination
        )

    def extract(
        self, chosen: Collection[int], inputs: Arrays, destination: Path
    ) -> tuple[Arrays, Arrays]:
        """Write the nodes as a model of their own. Returns its inputs and reference outputs."""
        stretch = self._closed(chosen)
        made = {name for index in stretch for name in self.nodes[index].output if name}
        read = list(dict.fromkeys(name for i in stretch for name in self._reads[i]))
        others = (names for index, names in enumerate(self._reads) if index not in stretch)
        read_elsewhere = _names(self._graph.outputs).union(*others)
        results = sorted(made & read_elsewhere or made - set(read))
        given = [name for name in read if name not in made]
        computed = [name for name in given if name in self._producers]
        values = inputs | self.values([*computed, *results], [inputs])[0]

        # Tensors that do not depend on the data (weights, shapes) become constants.
        feeds = {name: values[name] for name in given if name in self._data}
        stored = [value for name, value in self._graph.initializers.items() if name in given]
        stored += [
            ir.Value(name=n, const_value=ir.tensor(values[n]))
            for n in computed
            if n not in self._data
        ]
        self._save(
            f"{self.path.stem} excerpt",
            [declare(name, array) for name, array in feeds.items()],
            [declare(name, values[name]) for name in results],
            [node for index, node in enumerate(self._graph) if index in stretch],
            stored,
            destination,
        )
        return feeds, {name: values[name] for name in results}

    def _save(
        self,
        name: str | None,
        inputs: Sequence[ir.Value],
        outputs: Sequence[ir.Value],
        nodes: Iterable[ir.Node],
        stored: Iterable[ir.Value],
        destination: Path,
    ) -> None:
        """A view owns no node, so the model stays as it is."""
        view = ir.GraphView(
            inputs,
            outputs,
            nodes=nodes,
            initializers=list(stored),
            opset_imports=self._graph.opset_imports,
            name=name,
        )
        model = copy(self._model)
        model.graph = cast(ir.Graph, view)
        save_standalone(ir.to_proto(model), self.path.parent, destination)

    def _closed(self, chosen: Collection[int]) -> set[int]:
        """The chosen nodes, every node on a path between them, and nodes that prepare weights."""
        outputs = [value for index in chosen for value in self._graph[index].outputs]
        stretch = {*chosen, *self._ancestry(_names(outputs), _names(downstream(outputs)))}
        constant = self._producers.keys() - self._variable
        reads = [name for index in stretch for name in self._reads[index]]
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
                frontier += self._reads[index]
        return found


def declare(name: str, array: Array, with_shape: bool = True) -> ir.Value:
    return ir.val(name, ir.DataType.from_numpy(array.dtype), array.shape if with_shape else None)


def _names(tensors: Iterable[Tensor]) -> set[str]:
    return {each.name for each in tensors if each and each.name}
