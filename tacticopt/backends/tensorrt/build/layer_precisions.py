"""Per-layer precisions for a weakly typed network, with no kernel that fuses FP16 and FP32 layers.

The search's own constraints are preferred, not obeyed: with OBEY_PRECISION_CONSTRAINTS the build
fails where a layer has no kernel of that type. A user's are obeyed, except in a network with Q/DQ
layers, which TensorRT 8.5 cannot build under that flag.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from tacticopt.core.records.request import LayerPrecision

_TYPES = {"fp32": "FLOAT", "fp16": "HALF"}

# A fused kernel is a head, and the epilogues behind it.
_HEADS = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")
_EPILOGUES = ("ACTIVATION", "ELEMENTWISE", "SCALE")


def constrain_types(
    trt: Any,
    network: Any,
    config: Any,
    path: Path,
    fp32_nodes: Collection[str],
    rules: Sequence[LayerPrecision] = (),
) -> None:
    """Constrain the named nodes, and apply the file's marks: FP32 nodes, and FP16 outputs."""
    from tacticopt.model.node_names import descendants_of, read_with_node_names, required_types
    from tacticopt.rewrites.io_types import marked_outputs

    model = read_with_node_names(path)
    types = dict.fromkeys(descendants_of(fp32_nodes, model.graph), "fp32")
    types |= required_types(model.graph, rules)
    if _constrain(trt, network, model.graph, types, has_rules=bool(rules)):
        is_quantized = any(node.op_type == "DequantizeLinear" for node in model.graph.node)
        flags, is_obeyed = trt.BuilderFlag, rules and not is_quantized
        config.set_flag(
            flags.OBEY_PRECISION_CONSTRAINTS if is_obeyed else flags.PREFER_PRECISION_CONSTRAINTS
        )
    # Last, since only FP32 tensors are constrained. TensorRT converts where the two differ.
    if halves := marked_outputs(model):
        for tensor in map(network.get_output, range(network.num_outputs)):
            if tensor.name in halves:
                tensor.dtype = trt.DataType.HALF


def _constrain(trt: Any, network: Any, graph: Any, types: dict[str, str], has_rules: bool) -> bool:
    """Returns whether there was anything to constrain."""
    from tacticopt.model.graph import all_nodes
    from tacticopt.rewrites.precision.guards import is_marked

    named = {name for node in all_nodes(graph) for name in node.output}
    guarded = [name for node in all_nodes(graph) if is_marked(node) for name in node.output]
    if not (types or guarded):
        return False
    layers = [network.get_layer(index) for index in range(network.num_layers)]
    working = _on_data(network, layers)
    # A guard may be there for the sake of a constant, so it covers the layers that make those.
    idle = [layer for layer in layers if id(layer) not in working]
    covered = _layers_behind(layers, guarded, named - set(written_by(idle)))
    wanted = dict.fromkeys(map(id, covered), "fp32")
    for precision in _TYPES:
        nodes = (node for node in graph.node if types.get(node.name) == precision)
        results = [name for node in nodes for name in node.output]
        own = _layers_behind(working.values(), results, named)
        wanted |= dict.fromkeys(map(id, own), precision)
    if has_rules:
        wanted = widen_fusions(layers, wanted)
    # Before any constraint, which may change the type that a tensor reports.
    floats = {id(layer): _float_outputs(trt, layer) for layer in layers}
    for layer in (each for each in layers if id(each) in wanted and floats[id(each)]):
        layer.precision = dtype = getattr(trt.DataType, _TYPES[wanted[id(layer)]])
        # The builder chooses the type of a lowered layer's output, which may be the network's own.
        for index in floats[id(layer)] if wanted[id(layer)] == "fp32" else ():
            layer.set_output_type(index, dtype)
    if has_rules:
        single = [layer for layer in layers if floats[id(layer)] == [0]]
        cast_before_epilogues(trt, network, single, wanted)
    return True


def _float_outputs(trt: Any, layer: Any) -> list[int]:
    indexes = range(layer.num_outputs)
    return [index for index in indexes if layer.get_output(index).dtype == trt.DataType.FLOAT]


def _on_data(network: Any, layers: list[Any]) -> dict[int, Any]:
    """Layers by identity, less those that only lay out weights and fold into their consumers."""
    data = {network.get_input(index).name for index in range(network.num_inputs)}
    found = {}
    for layer in layers:
        if data.intersection(read_by(layer)):
            found[id(layer)] = layer
            data.update(written_by([layer]))
    return found


def _layers_behind(
    layers: Iterable[Any], results: list[str], named: Collection[str]
) -> Iterator[Any]:
    """Yield the layers of the nodes that write `results`, back to the tensors that are `named`.

    The parser makes several layers from one node, and gives only the last the node's output name.
    """
    makers = {name: layer for layer in layers for name in written_by([layer])}
    while results:
        if (found := makers.pop(results.pop(), None)) is not None:
            yield found
            results += [name for name in read_by(found) if name not in named]


def written_by(layers: Iterable[Any]) -> list[str]:
    return [layer.get_output(at).name for layer in layers for at in range(layer.num_outputs)]


def read_by(layer: Any) -> list[str]:
    tensors = (layer.get_input(place) for place in range(layer.num_inputs))
    return [tensor.name for tensor in tensors if tensor is not None]


# Keeping FP16 and FP32 layers out of one fused kernel. TensorRT 8.5 fuses layers whatever their
# constraints, and then finds no kernel that obeys both. The layers are in the parser's order, and
# `precisions` has them by identity.


def widen_fusions(layers: Sequence[Any], precisions: Mapping[int, str]) -> dict[int, str]:
    """Make FP32 what would fuse with an FP32 layer, except FP16 and INT8 layers before it."""
    unfused = {name for layer in layers if not _is_epilogue(layer) for name in read_by(layer)}
    return _widen_forward(layers, _widen_backward(layers, precisions, unfused), unfused)


def _widen_backward(
    layers: Sequence[Any], precisions: Mapping[int, str], unfused: set[str]
) -> dict[int, str]:
    """An addition that becomes a product's bias loses its constraint, with no error."""
    quantized = set(written_by(layer for layer in layers if layer.type.name == "DEQUANTIZE"))
    widened, fusing = dict(precisions), set[str]()
    for layer in reversed(layers):
        is_head = layer.type.name in _HEADS and quantized.isdisjoint(read_by(layer))
        if (is_head or _is_epilogue(layer)) and fusing.intersection(written_by([layer])):
            widened.setdefault(id(layer), "fp32")
        if _is_epilogue(layer) and widened.get(id(layer)) == "fp32":
            fusing |= set(read_by(layer)) - unfused
    return widened


def _widen_forward(
    layers: Sequence[Any], precisions: Mapping[int, str], unfused: set[str]
) -> dict[int, str]:
    """Inside an FP32 kernel, FP16 would save nothing, and a free activation fails the build."""
    widened, fusing = dict(precisions), set[str]()
    for layer in layers:
        if fusing.intersection(read_by(layer)):
            widened[id(layer)] = "fp32"
        if widened.get(id(layer)) == "fp32":
            fusing |= set(written_by([layer])) - unfused
    return widened


def cast_before_epilogues(
    trt: Any, network: Any, layers: Sequence[Any], precisions: Mapping[int, str]
) -> None:
    """Put a cast behind each FP16 layer that an FP32 one would otherwise fuse into."""
    # An output of the network is never fused away.
    inner = (layer for layer in layers if not layer.get_output(0).is_network_output)
    makers = {layer.get_output(0).name: layer for layer in inner}
    readers = [layer for layer in layers if precisions.get(id(layer)) == "fp32"]
    while readers:
        if not _is_epilogue(reader := readers.pop()):
            continue
        for place, tensor in enumerate(map(reader.get_input, range(reader.num_inputs))):
            if tensor is None or (maker := makers.get(tensor.name)) is None:
                continue
            if id(maker) not in precisions:
                readers.append(makers.pop(tensor.name))
            elif precisions[id(maker)] == "fp16":
                maker.set_output_type(0, trt.DataType.HALF)
                cast = network.add_identity(tensor)
                cast.set_output_type(0, trt.DataType.FLOAT)
                reader.set_input(place, cast.get_output(0))


def _is_epilogue(layer: Any) -> bool:
    return layer.type.name in _EPILOGUES
