"""Per-layer precision constraints: keep chosen ONNX nodes in FP32 in a weakly typed network.

The constraints are preferred, not obeyed: with OBEY_PRECISION_CONSTRAINTS the build fails where a
layer has no kernel of that type.
"""

from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any


def keep_in_fp32(trt: Any, network: Any, config: Any, path: Path, nodes: Collection[str]) -> None:
    from tacticopt.model.node_names import descendants_of, read_with_node_names

    graph = read_with_node_names(path).graph
    named = {name for node in graph.node for name in node.output}
    kept = descendants_of(nodes, graph)
    results = [name for node in graph.node if node.name in kept for name in node.output]
    for layer in _layers_behind(network, results, named):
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


def _layers_behind(network: Any, results: list[str], named: Collection[str]) -> Iterator[Any]:
    """Yield the layers of the nodes that write `results`.

    The parser makes several layers from one node, and gives only the last the node's output name.
    Layers that only lay out weights are skipped, since they are folded into their consumers.
    """
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    data = {network.get_input(index).name for index in range(network.num_inputs)}
    makers: dict[str, int] = {}
    for index, layer in enumerate(layers):
        if data.intersection(_read_by(layer)):
            written = [layer.get_output(place).name for place in range(layer.num_outputs)]
            makers |= dict.fromkeys(written, index)
            data.update(written)
    while results:
        if (found := makers.pop(results.pop(), None)) is not None:
            yield layers[found]
            results += [name for name in _read_by(layers[found]) if name not in named]


def _read_by(layer: Any) -> list[str]:
    tensors = (layer.get_input(place) for place in range(layer.num_inputs))
    return [tensor.name for tensor in tensors if tensor is not None]
