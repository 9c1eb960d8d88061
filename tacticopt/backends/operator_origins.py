"""Where an operator outside ONNX's standard comes from, and the cure if a back end refuses it."""

import re
from collections import defaultdict
from typing import Literal

from tacticopt.core.records.tensors import ModelInfo

_Origin = Literal[
    "quantizer", "optimizer", "extensions", "classical", "pytorch", "tensorrt", "plugin", "custom"
]

# The operators that ONNX Runtime's quantizer writes, in ONNX's domain or its own.
_QUANTIZED = re.compile(
    r"ConvInteger|DynamicQuantize|MatMulInteger|QLinear|QGemm|QAttention|QEmbedLayer|QOrdered"
    r"|MatMulNBits|MatMulBnb4|MatMulFpQ4|GatherBlockQuantized"
)
_EXTENSION_DOMAINS = ("ai.onnx.contrib", "com.microsoft.extensions")
_ONNX_RUNTIME_DOMAINS = ("com.microsoft", "com.ms.")
# ONNX Runtime's optimizer puts these in ONNX's own domain.
_ONNX_RUNTIME_OPERATORS = ("SimplifiedLayerNormalization", "MemcpyFromHost", "MemcpyToHost")
# The plugins that ship with TensorRT. Most end in _TRT.
_TENSORRT_PLUGINS = re.compile(
    r".*_TRT|Custom(Emb|Skip|QKV|FC|Gelu)\w*Plugin\w*|CropAndResize(Dynamic)?|Proposal(Dynamic)?"
    r"|(GroupNormalization|PillarScatter|VoxelGenerator|DecodeBbox3D)Plugin|CoordConvAC"
    r"|ModulatedDeformConv2d|ScatterReduction"
)
_PLUGIN_DOMAIN = re.compile(r"(?i)trt|tensorrt|nvidia")

QUANTIZER_CURE = (
    "This model was quantized for another runtime ({names}). Give the float model, "
    "and for 8 bits add --precision fp16,int8 with --inputs."
)
_CURES: dict[_Origin, str] = {
    "quantizer": QUANTIZER_CURE,
    "optimizer": (
        "ONNX Runtime's optimizer, or an exporter made for ONNX Runtime, wrote {names}. "
        "Give the original model, as it was before that optimizer"
    ),
    "extensions": (
        "The onnxruntime-extensions package defines {names}, for pre- and post-processing. "
        "Export the model without those steps, "
        "or use --backend cpu and give that package's library with --plugin."
    ),
    "classical": (
        "ONNX's domain for classical machine learning defines {names}, and TensorRT reads none "
        "of that domain. Use --backend cpu, or export the model with tensor operators only."
    ),
    "pytorch": (
        "PyTorch's exporter left {names} untranslated. Export the model again with a newer "
        "opset or with dynamo=True, and without the ATen fallback."
    ),
    "tensorrt": (
        "TensorRT's own plugins define {names}, and neither TensorRT-RTX nor ONNX Runtime has "
        "them. Use --backend tensorrt, in a version that ships the plugin, "
        "or export the model without that step."
    ),
    "plugin": (
        "A TensorRT plugin defines {names}. Use --backend tensorrt and give the plugin's library "
        "with --plugin, or export the model with standard operators."
    ),
    "custom": (
        "A custom library defines {names}. Give that library, built for this back end, "
        "with --plugin, or export the model with standard operators."
    ),
}


def quantized_operators(model: ModelInfo) -> list[str]:
    """The operators that compute on integers in the place of Q/DQ pairs. TensorRT has none."""
    own = {
        name
        for each in model.custom_operators
        for domain, _, name in [each.rpartition("::")]
        if _origin(domain, name) != "quantizer"
    }
    return [name for name in model.operators if _QUANTIZED.match(name) and name not in own]


def cure_by_origin(model: ModelInfo, refusal: str, on_cpu: bool) -> str | None:
    """The cure for the operators that `refusal` names, or else for all that are not standard.

    Returns None if the fault lies with a standard operator, or with none.
    """
    found = [each.rpartition("::")[::2] for each in model.custom_operators]
    custom = {name for _, name in found}
    if not on_cpu:
        found += [("", n) for n in model.operators if _QUANTIZED.match(n) and n not in custom]
    if named := {n for n in model.operators if re.search(rf"\b{re.escape(n)}\b", refusal)}:
        # A quantized model fails first at any node that reads its integers.
        quantized = [each for each in found if _QUANTIZED.match(each[1]) and not on_cpu]
        found = [each for each in found if each[1] in named] or quantized
    by_origin: dict[_Origin, list[str]] = defaultdict(list)
    for domain, name in found:
        by_origin[_origin(domain, name)].append(f"{name} of {domain}" if domain else name)
    if on_cpu:
        by_origin.pop("classical", None)
    cures = {o: _CURES[o].format(names=", ".join(names[:4])) for o, names in by_origin.items()}
    if "optimizer" in cures:
        cures["optimizer"] += "." if on_cpu else ", or use --backend cpu."
    return " ".join(cures.values()) or None


def _origin(domain: str, name: str) -> _Origin:
    if domain in _EXTENSION_DOMAINS:
        return "extensions"
    is_onnx_runtimes = domain.startswith(_ONNX_RUNTIME_DOMAINS)
    if _QUANTIZED.match(name) and (is_onnx_runtimes or not domain):
        return "quantizer"
    if is_onnx_runtimes or (not domain and name in _ONNX_RUNTIME_OPERATORS):
        return "optimizer"
    if domain == "ai.onnx.ml":
        return "classical"
    if name == "ATen" or domain.startswith(("org.pytorch", "aten", "prim", "pkg.torch")):
        return "pytorch"
    if _TENSORRT_PLUGINS.fullmatch(name):
        return "tensorrt"
    return "plugin" if _PLUGIN_DOMAIN.search(domain) else "custom"
