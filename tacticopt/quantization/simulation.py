"""Simulated quantization: the Q/DQ graph in ONNX Runtime, with a switch on each quantized node.

Every node is written twice, in floats and quantized, as the branches of an If. So one graph and
one session can run any choice of nodes.
"""

import tempfile
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx_ir as ir

from tacticopt.core.arrays.saved_sets import SavedSets, Sets, save_sets
from tacticopt.core.errors import BackendError
from tacticopt.core.records.recipe import Calibration, QdqForm
from tacticopt.core.records.tensors import Arrays
from tacticopt.model.ir_model import add_before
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
        self._switches = quantizer.fresh("switches", "on")
        graph.inputs.append(switches := ir.val(self._switches, ir.DataType.BOOL, ir.Shape([None])))
        numbers: dict[str | None, int] = {name: at for at, name in enumerate(self._nodes)}
        for node in [node for node in graph if node.name in numbers]:
            number = quantizer.constant(node.name, "number", np.array(numbers[node.name]))
            is_on = add_before(node, "Gather", [switches, number], quantizer.fresh(node.name, "on"))
            on, off = _branch(node, quantizer), _branch(node, quantizer)
            quantizer.quantize(on[0])
            (old,), name = node.outputs, quantizer.fresh(node.name, "switch")
            new = add_before(node, "If", [is_on], name, then_branch=on, else_branch=off)
            new.name, new.type, new.shape = old.name, old.type, old.shape
            old.replace_all_uses_with(new, replace_graph_outputs=True)
            graph.remove(node, safe=True)
        quantizer.save(destination)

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


def _branch(node: ir.Node, quantizer: Quantizer) -> ir.Graph:
    """A graph of one copy of the node."""
    result = ir.val(quantizer.fresh(node.outputs[0].name, "branch"), ir.DataType.FLOAT)
    copy = ir.Node(
        node.domain,
        node.op_type,
        node.inputs,
        node.attributes.values(),
        outputs=[result],
        name=node.name,
        metadata_props=dict(node.metadata_props),
    )
    return ir.Graph([], [result], nodes=[copy], name=result.name)
