"""Per-layer precision constraints: keep chosen ONNX nodes in FP32 in a weakly typed network.

The constraints are preferred, not obeyed: with OBEY_PRECISION_CONSTRAINTS the build fails where a
layer has no kernel of that type.
"""

from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any


def keep_in_fp32(trt: Any, network: Any, config: Any, path: Path, nodes: Collection[str]) -> None:
    """Constrain the named nodes, and apply the file's marks: FP32 nodes, and FP16 outputs."""
    from tacticopt.model.node_names import read_with_node_names
    from tacticopt.rewrites.io_types import marked_outputs

    model = read_with_node_names(path)
    _constrain(trt, network, config, model.graph, nodes)
    # Last, since only FP32 tensors are constrained. TensorRT converts where the two differ.
    if halves := marked_outputs(model):
        for tensor in map(network.get_output, range(network.num_outputs)):
            if tensor.name in halves:
                tensor.dtype = trt.DataType.HALF


def _constrain(trt: Any, network: Any, config: Any, graph: Any, nodes: Collection[str]) -> None:
    from tacticopt.model.graph import all_nodes
    from tacticopt.model.node_names import descendants_of
    from tacticopt.rewrites.precision.guards import is_marked

    named = {name for node in all_nodes(graph) for name in node.output}
    kept = descendants_of(nodes, graph)
    results = [name for node in graph.node if node.name in kept for name in node.output]
    guarded = [name for node in all_nodes(graph) if is_marked(node) for name in node.output]
    if not (results or guarded):
        return
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    working = _on_data(network, layers)
    # A guard may be there for the sake of a constant, so it covers the layers that make those.
    idle = [layer for layer in layers if id(layer) not in working]
    covered = _layers_behind(layers, guarded, named - set(_written_by(idle)))
    for layer in (*_layers_behind(working.values(), results, named), *covered):
        floats = [
            index
            for index in range(layer.num_outputs)
            if layer.get_output(index).dtype == trt.DataType.FLOAT
        ]
        if floats:
            layer.precision = trt.DataType.FLOAT
        for index in floats:
            layer.set_output_type(index, trt.DataType.FLOAT)
    config.set_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS)


def _on_data(network: Any, layers: list[Any]) -> dict[int, Any]:
    """Layers by identity, less those that only lay out weights and fold into their consumers."""
    data = {network.get_input(index).name for index in range(network.num_inputs)}
    found = {}
    for layer in layers:
        if data.intersection(_read_by(layer)):
            found[id(layer)] = layer
            data.update(_written_by([layer]))
    return found


def _layers_behind(
    layers: Iterable[Any], results: list[str], named: Collection[str]
) -> Iterator[Any]:
    """Yield the layers of the nodes that write `results`, back to the tensors that are `named`.

    The parser makes several layers from one node, and gives only the last the node's output name.
    """
    makers = {name: layer for layer in layers for name in _written_by([layer])}
    while results:
        if (found := makers.pop(results.pop(), None)) is not None:
            yield found
            results += [name for name in _read_by(found) if name not in named]


def _written_by(layers: list[Any]) -> list[str]:
    return [layer.get_output(at).name for layer in layers for at in range(layer.num_outputs)]


def _read_by(layer: Any) -> list[str]:
    tensors = (layer.get_input(place) for place in range(layer.num_inputs))
    return [tensor.name for tensor in tensors if tensor is not None]
