"""Advice that names the tacticopt equivalent of one trtexec or Polygraphy flag.

`search` answers a trtexec line as a whole instead, as `from-trtexec` does.
"""

_ADVICE = {
    ("onnx", "loadengine"): "Give the file by itself, with no flag.",
    ("saveengine",): "A search stores its winner. Copy it out with: tacticopt export MODEL -o FILE",
    ("fp16", "bf16", "tf32", "best"): "Precisions are searched. To limit them: --precision fp16",
    ("notf32",): "Write: --precision fp32",
    ("int8", "fp8", "calib"): "Write: --precision fp16,int8 --inputs YOUR_INPUTS",
    ("loadinputs",): "Write --inputs, which reads the same files.",
    ("avgtiming", "mintiming", "builderoptimizationlevel", "mempoolsize", "workspace"): (
        "Builder settings are searched. To fix one, use --set, like --set workspace=1GiB."
    ),
    ("usecudagraph",): "A search tries a CUDA graph by itself, and bench takes --cuda-graph.",
    ("plugins", "staticplugins"): "Write: --plugin LIB",
    ("inputshapes", "trtminshapes", "trtoptshapes", "trtmaxshapes"): (
        "Write --shapes, or --min-shapes, --opt-shapes and --max-shapes."
    ),
}


def advice_for(flag: str) -> str:
    bare = flag.replace("-", "").lower()
    return next((advice for flags, advice in _ADVICE.items() if bare in flags), "")
