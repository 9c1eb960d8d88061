"""Keeping FP16 and FP32 layers out of one fused kernel.

TensorRT 8.5 fuses layers whatever their constraints, and then finds no kernel that obeys both.
The layers are in the parser's order, and `precisions` has them by identity.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from tacticopt.backends.tensorrt.build.layer_tensors import read_by, written_by

# A fused kernel is a head, and the epilogues behind it.
_HEADS = ("CONVOLUTION", "DECONVOLUTION", "MATRIX_MULTIPLY")
_EPILOGUES = ("ACTIVATION", "ELEMENTWISE", "SCALE")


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
