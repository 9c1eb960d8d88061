"""Refitting: putting a graph's weights into an engine that was built from a graph like it."""

from pathlib import Path
from typing import Any

from numpy.lib.stride_tricks import as_strided

from tacticopt.backends.tensorrt.library import Library
from tacticopt.core.records.tensors import Array

# For each type of layer with weights: its class, and the attribute that holds each role's weights.
_LAYERS = {
    "CONSTANT": ("IConstantLayer", {"CONSTANT": "weights"}),
    "CONVOLUTION": ("IConvolutionLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "DECONVOLUTION": ("IDeconvolutionLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "FULLY_CONNECTED": ("IFullyConnectedLayer", {"KERNEL": "kernel", "BIAS": "bias"}),
    "SCALE": ("IScaleLayer", {"SCALE": "scale", "SHIFT": "shift"}),
}


def refits_from_files(library: Library) -> bool:
    return hasattr(library.trt, "OnnxParserRefitter")


def refit_from_file(library: Library, engine: Any, graph: Path) -> None:
    trt = library.trt
    refitter = trt.Refitter(engine, library.logger)
    reader = trt.OnnxParserRefitter(refitter, library.logger)
    if not reader.refit_from_file(str(graph)):
        reason = f" ({reader.get_error(0).desc()})" if reader.num_errors else ""
        raise library.failure(f"cannot take the engine's weights from {graph.name}{reason}")
    _finish(library, refitter)


def refit_from_network(library: Library, engine: Any, network: Any) -> None:
    """For TensorRT 8, whose parser renames and rearranges weights, and cannot refit by itself."""
    trt = library.trt
    refitter = trt.Refitter(engine, library.logger)
    layers = {layer.name: layer for layer in map(network.get_layer, range(network.num_layers))}
    for name, role in zip(*refitter.get_all(), strict=True):
        layer = layers.get(name)
        kind, attributes = _LAYERS.get(layer.type.name if layer else "", ("", {}))
        if layer is None or role.name not in attributes:
            raise library.failure(f"finds no new weights for the layer {name!r}")
        # The bindings give every layer the base class, and this is their way to cast it.
        layer.__class__ = getattr(trt, kind)
        if not refitter.set_weights(name, role, _whole(getattr(layer, attributes[role.name]))):
            raise library.failure(f"refuses the new weights of the layer {name!r}")
    _finish(library, refitter)


def _whole(weights: Array) -> Array:
    """Under NumPy 2, TensorRT 8's bindings give a stride of 0, which repeats the first weight."""
    return as_strided(weights, strides=(weights.itemsize,))


def _finish(library: Library, refitter: Any) -> None:
    if not refitter.refit_cuda_engine():
        raise library.failure("could not refit the engine")
