"""Simulated quantization: the Q/DQ graph in ONNX Runtime, with a switch on each quantized node.

Every node is written twice, in floats and quantized, as the branches of an If. So one graph and
one session can run any choice of nodes.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, helper

from tacticopt.core.errors import BackendError
from tacticopt.core.recipe import Calibration, QdqForm
from tacticopt.core.saved_sets import SavedSets, Sets, save_sets
from tacticopt.core.tensors import Arrays
from tacticopt.quantization.qdq import Quantizer
from tacticopt.reference.outputs import write_reference


class Simulation:
    def __init__(
        self, source: Path, destination: Path, kind: str, calibration: Calibration, form: QdqForm
    ) -> None:
        """Write the switched graph of the FP32 model `source` to `destination`."""
        # A branch cannot read another branch's pair, and sharing changes no number.
        quantizer = Quantizer(source, kind, calibration, replace(form, shares_pairs=False))
        graph = quantizer.model.graph
        self._path = destination
        self._nodes = list(dict.fromkeys(site.node for site in calibration.sites))
        self._switches = switches = quantizer.fresh("switches", "on")
        graph.input.append(helper.make_tensor_value_info(switches, TensorProto.BOOL, [None]))
        numbers = {name: number for number, name in enumerate(self._nodes)}
        nodes = []
        for node in graph.node:
            if node.name not in numbers:
                nodes.append(node)
                continue
            number = quantizer.constant(node.name, "number", np.array(numbers[node.name]))
            is_on = quantizer.fresh(node.name, "on")
            branches = {
                "then_branch": _branch(quantizer.quantized(node), quantizer),
                "else_branch": _branch([node], quantizer),
            }
            nodes.append(helper.make_node("Gather", [switches, number], [is_on]))
            nodes.append(helper.make_node("If", [is_on], node.output, **branches))
        quantizer.save(nodes, destination)

    def outputs(
        self,
        choices: Sequence[Collection[str]],
        sets: Sets,
        on_run: Callable[[], object] = lambda: None,
    ) -> Iterator[SavedSets]:
        """For each choice of nodes to quantize, the outputs on every set.

        The outputs are in a temporary file, which goes when the iteration ends.
        """
        switches = [np.array([node in chosen for node in self._nodes]) for chosen in choices]

        def feeds() -> Iterator[Arrays]:
            for arrays in sets:
                yield {**arrays, self._switches: switches[0]}
                yield from ({self._switches: each} for each in switches[1:])

        with tempfile.TemporaryDirectory(dir=self._path.parent) as folder:
            inputs, outputs = Path(folder, "inputs.npz"), Path(folder, "outputs.npz")
            save_sets(inputs, feeds())
            if not write_reference(self._path, inputs, outputs, made_up=False, on_set=on_run):
                raise BackendError("ONNX Runtime cannot run the quantized graph.", "")
            every = SavedSets(outputs)
            yield from (every[first :: len(choices)] for first in range(len(choices)))


def _branch(nodes: Sequence[NodeProto], quantizer: Quantizer) -> GraphProto:
    name = quantizer.fresh(nodes[-1].output[0], "branch")
    result = helper.make_tensor_value_info(name, TensorProto.FLOAT, None)
    branch = helper.make_graph(nodes, name, [], [result])
    branch.node[-1].output[0] = name
    return branch
