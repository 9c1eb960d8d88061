"""The options of a search, as one table.

The CLI's flags, the manifest's keys and the command that repeats a search all derive from it.
"""

import json
import os
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import wraps
from typing import Literal, ParamSpec, TypeVar

from tacticopt.core.errors import TacticoptError

P = ParamSpec("P")
R = TypeVar("R")

# How a value is written. Each front end has one reader for each kind.
Kind = Literal[
    "text",
    "word",
    "path",
    "paths",
    "texts",
    "list",
    "names",
    "switch",
    "integer",
    "tolerance",
    "duration",
    "size",
    "version",
    "devices",
    "shapes",
    "dims",
    "served",
    "assignments",
]
# The option's receiver: `ShapeOptions`, `Options`, `Limits`, `Features`, `Machines` or the search.
Group = Literal["shapes", "request", "limits", "features", "machines", "search"]


@dataclass(frozen=True)
class Option:
    # The keyword argument of `tacticopt.search`.
    keyword: str
    # The first flag is tacticopt's, and any other is trtexec's. `--no-` turns a switch off.
    flags: tuple[str, ...]
    kind: Kind
    group: Group
    help: str
    metavar: str | None = None
    default: object = None
    choices: tuple[str, ...] = ()
    # The `Request` field that the option fills, which makes it part of the store's key.
    request_field: str | None = None
    # False if an engine that was built for another value may still serve, after a check of its own.
    must_match_for_reuse: bool = True
    # The manifest's key and kind, where they are not the keyword's.
    in_manifest: tuple[str, Kind] | None = None

    @property
    def is_repeatable(self) -> bool:
        return self.kind in ("paths", "texts", "dims", "served", "assignments")


def _feature(keyword: str, flag: str, kind: Kind, text: str, metavar: str | None = None) -> Option:
    default = {"switch": False, "assignments": ()}.get(kind)
    return Option(keyword, (flag,), kind, "features", text, metavar, default, (), "features")


# fmt: off
OPTIONS: tuple[Option, ...] = (
    Option("budget", ("--budget",), "duration", "limits",
           "Total time, final race included, like 90s or 10m.  [default: about 12 builds]", "TIME"),
    Option("trials", ("--trials",), "integer", "limits", "The most candidates to try.", "N"),
    Option("trial_timeout", ("--trial-timeout",), "duration", "limits",
           "When a build counts as hung.  [default: 6 times the slowest so far]", "TIME"),
    Option("shapes", ("--shapes",), "shapes", "shapes",
           "Input shapes, like input:1x3x224x224,mask:1x128; * in a name matches any text.",
           "SPEC", request_field="shapes"),
    Option("min_shapes", ("--min-shapes", "--minShapes"), "shapes", "shapes",
           "The smallest shapes to accept.", "SPEC", request_field="shapes"),
    Option("opt_shapes", ("--opt-shapes", "--optShapes"), "shapes", "shapes",
           "The shapes to tune for.", "SPEC", request_field="shapes"),
    Option("max_shapes", ("--max-shapes", "--maxShapes"), "shapes", "shapes",
           "The largest shapes to accept.", "SPEC", request_field="shapes"),
    Option("dims", ("--dim",), "dims", "shapes",
           "Size a named dimension in every input; NAME=N fixes it.", "NAME=MIN:OPT:MAX", (),
           request_field="shapes"),
    Option("serve", ("--serve",), "served", "request",
           "A shape that you run and its share of the calls, like batch=1@70. Repeat it.",
           "SPEC@WEIGHT", (), request_field="served"),
    Option("inputs", ("--inputs",), "path", "request",
           "Real inputs to judge accuracy on: a folder of pictures or arrays, a table or list of "
           "texts or of picture paths, YOLO's data.yaml, an .npz, .npy or .json file, NAME:FILE "
           "pairs, or a loader's module:function.",
           "PATH", request_field="inputs_sha256", must_match_for_reuse=False),
    Option("preprocess", ("--preprocess",), "text", "request",
           "How pictures or texts become inputs: imagenet, yolo, unit, module:function, or hf:ID "
           "for that model's processor or tokenizer.  [default: a pretrained model's own]", "KIND",
           request_field="preprocess", must_match_for_reuse=False),
    Option("labels", ("--labels",), "path", "request",
           "The inputs' labels, as a table, a list, COCO's JSON or YOLO's folder.  "
           "[default: class subfolders]",
           "FILE", request_field="inputs_sha256", must_match_for_reuse=False),
    Option("columns", ("--column",), "assignments", "request",
           "The column of --inputs that has the text, its pair or the label, like text=review.",
           "[ROLE=]NAME", (), request_field="inputs_sha256", must_match_for_reuse=False),
    Option("trust_remote_code", ("--trust-remote-code",), "switch", "request",
           "Run a pretrained model's own Python code, and read its pickled weights.",
           default=False),
    Option("outputs", ("--outputs",), "names", "request",
           "Keep only these outputs or inner tensors, like boxes,scores.", "LIST",
           request_field="ends"),
    Option("from_", ("--from",), "names", "request",
           "Begin at these inner tensors, whose values are computed from the model's inputs.",
           "LIST", request_field="starts"),
    Option("input_types", ("--input-type",), "assignments", "request",
           "The engine takes float inputs as fp16, or pictures as uint8 in HWC and scales them as "
           "--preprocess does.", "[INPUT=]TYPE", (), request_field="input_types"),
    Option("output_types", ("--output-type",), "assignments", "request",
           "The engine returns float outputs as fp16.", "[OUTPUT=]TYPE", (),
           request_field="output_types"),
    Option("ignore_padding", ("--ignore-padding",), "switch", "request",
           "Outputs are zero where the mask hides a token, so that texts can be packed.",
           default=False, request_field="ignore_padding"),
    Option("precision", ("--precision",), "list", "request",
           "The precisions allowed, of fp32,tf32x3,tf32,fp16,bf16,int8,fp8.  "
           "[default: all but 8 bits]",
           "LIST", request_field="knobs", must_match_for_reuse=False),
    Option("tolerance", ("--tolerance",), "tolerance", "request",
           "The largest error that passes the gate, like 0.01 or 1%.", "X", 1e-2,
           request_field="tolerance", must_match_for_reuse=False),
    Option("gates", ("--gate",), "assignments", "request",
           "Judge by top1, top5, boxes, iou, ctc, l2, abs, cosine, topk, detections or "
           "module:function. Without OUTPUT=, every output.",
           "[OUTPUT=]KIND", (), request_field="gates", must_match_for_reuse=False),
    Option("knobs", ("--set",), "assignments", "request",
           "Try only these values of a knob, like avg_timing_iterations=8,16.", "KNOB=V1,V2", (),
           request_field="knobs", must_match_for_reuse=False),
    Option("build_routes", ("--build-route", "--tuneBuildRoutes"), "texts", "request",
           "Search only these routes of TensorRT 11.1 and later, like '-knob=[a|b] -other=c'.",
           "EXPRESSION", (), request_field="knobs", must_match_for_reuse=False),
    Option("max_memory", ("--max-memory",), "size", "request",
           "The most GPU memory that the engine may need.", "SIZE",
           request_field="max_memory", must_match_for_reuse=False),
    Option("max_engine_size", ("--max-engine-size",), "size", "request",
           "The largest engine file allowed.", "SIZE",
           request_field="max_engine_size", must_match_for_reuse=False),
    Option("tactic_sources", ("--tactic-sources", "--tacticSources"), "list", "request",
           "Change the tactic sources of every build, like -CUBLAS,+CUDNN.", "LIST",
           request_field="tactic_sources"),
    Option("plugins", ("--plugin",), "paths", "request", "Load a plugin.", "LIB", (),
           request_field="plugins_sha256"),
    Option("python_plugins", ("--python-plugin",), "texts", "request",
           "Import a module or .py file that registers plugins.", "MODULE", (),
           request_field="plugins_sha256"),
    _feature("embed_plugins", "--embed-plugins", "switch", "Put the libraries into the plan."),
    _feature("sparsity", "--sparsity", "switch",
             "Use sparse kernels for 2:4 weights.  [default: searched]"),
    _feature("version_compatible", "--version-compatible", "switch",
             "The engine also loads on later versions of TensorRT."),
    _feature("exclude_lean_runtime", "--exclude-lean-runtime", "switch",
             "Leave the lean runtime out of a version-compatible plan."),
    _feature("hardware_compatibility", "--hardware-compatibility", "word",
             "The engine also loads on other GPUs: ampere+ or same-compute-capability.", "LEVEL"),
    _feature("refit", "--refit", "switch",
             "The engine can take new weights, so that `rebuild` needs no build."),
    _feature("strip_weights", "--strip-weights", "switch",
             "Keep the weights out of the plan, in an ONNX file beside it."),
    _feature("weight_streaming", "--weight-streaming", "switch",
             "The engine can keep weights on the host."),
    _feature("weight_budget", "--weight-budget", "text",
             "Stream weights, and keep this much on the GPU, like 2GiB or 50%.", "SIZE"),
    _feature("input_formats", "--input-format", "assignments",
             "The memory layout of an input, like hwc or hwc8.", "[INPUT=]FORMAT"),
    _feature("output_formats", "--output-format", "assignments",
             "The memory layout of an output.", "[OUTPUT=]FORMAT"),
    _feature("layer_precisions", "--layer-precision", "assignments",
             "Nodes with this name or glob compute in fp32, fp16 or bf16. The last match counts.",
             "PATTERN=TYPE"),
    _feature("dla_core", "--dla-core", "integer", "Run on this DLA core.", "N"),
    _feature("gpu_fallback", "--gpu-fallback", "switch", "Layers that DLA lacks run on the GPU."),
    _feature("preview", "--preview", "list",
             "Turn preview features on or off, like +profileSharing0806.", "LIST"),
    Option("timing_cache", ("--timing-cache", "--timingCacheFile"), "path", "search",
           "Build one candidate on this timing cache, and merge the winner's into it.", "FILE"),
    Option("cuda_graph", ("--no-cuda-graph",), "switch", "request",
           "The winner must not use a CUDA graph.", default=True,
           request_field="knobs", must_match_for_reuse=False),
    Option("objective", ("--objective",), "word", "request", "The statistic that ranks engines.",
           default="median", choices=("median", "p99", "throughput"), request_field="objective"),
    Option("seed", ("--seed",), "integer", "search", "Seeds proposals and race order.", "N", 0),
    Option("force", ("--force",), "switch", "search", "Start afresh, whatever is stored.",
           default=False),
    Option("backend", ("--backend",), "word", "machines",
           "By default TensorRT, or else TensorRT-RTX.", default="auto",
           choices=("auto", "tensorrt", "tensorrt-rtx", "cpu")),
    Option("device", ("--device",), "devices", "machines", "The GPUs to use, like 0,1.", "LIST", 0,
           in_manifest=("devices", "devices")),
    Option("cuda", ("--cuda",), "word", "machines",
           "The library that drives CUDA.  [default: bindings]", choices=("bindings", "pycuda")),
    Option("cluster", ("--cluster",), "text", "machines",
           "Build on the GPUs of a Ray cluster.", "ADDRESS"),
    Option("gpu_type", ("--gpu-type",), "text", "machines",
           "Use only GPUs of this name, like L4.", "NAME", in_manifest=("gpu_types", "texts")),
    Option("require_tensorrt", ("--require-tensorrt",), "version", "search",
           "Stop before building unless TensorRT is this version, like 10.16.", "VERSION"),
)
# fmt: on


def keywords_in(group: Group) -> list[str]:
    return [option.keyword for option in OPTIONS if option.group == group]


_BY_FLAG = {option.flags[0]: option for option in OPTIONS} | {
    f"--{keyword}": Option(keyword, (), "text", "search", "") for keyword in ("store", "name")
}
# The values that only this list tells from the next word of a sentence.
_PLAIN_VALUES = (
    "boxes|iou|ctc|abs|cosine|topk|detections|imagenet|yolo|unit|same-compute-capability"
)
_QUOTED = r"""(?<!\w)'[^'\n]*'(?!\w)|"[^"\n]*\""""
_COMMANDS = r"`[^`\n]*`|\b(?:tacticopt (?:search|export|rebuild|convert|verify) |trtexec -).*"


def as_keywords(message: str, given: Iterable[object] = ()) -> str:
    """Reword a message for Python: `--set a=1 --force` becomes `knobs="a=1", force=True`.

    Quotations, whole commands, and the texts and paths that the user has `given` stay as they are.
    """
    if "--" not in message:
        return message
    own = sorted(filter(None, _texts(given)), key=len, reverse=True)
    choices = [choice for option in OPTIONS for choice in option.choices]
    words = "|".join([*map(re.escape, (*own, *choices)), _PLAIN_VALUES])
    end = r"(?=[.,;:)]*(?:\s|$))"
    value = rf"(?:{_QUOTED}|(?:{words}|[A-Z_]{{3,}}|(?!--)\S*[\d=:/+]\S*?(?<![.,;:)])){end})"
    switches = "|".join(flag for flag, option in _BY_FLAG.items() if option.kind == "switch")
    flag = rf"(?:({switches})|({'|'.join(_BY_FLAG)})(?:[ =]({value})|=(\S+?){end})?)(?![\w/-])"
    kept = "|".join([*(re.escape(text) for text in own if "--" in text), _QUOTED, _COMMANDS])

    def reworded(match: re.Match[str]) -> str:
        values: dict[Option, list[str]] = {}
        for switch, name, spaced, joined in re.findall(flag, match["flags"] or ""):
            values.setdefault(_BY_FLAG[switch or name], []).extend(filter(None, [spaced or joined]))
        return ", ".join(_argument(*each) for each in values.items()) or match[0]

    return re.sub(rf"{kept}|(?<![^\s(])(?P<flags>{flag}(?: {flag})*)", reworded, message)


def _texts(given: Iterable[object]) -> list[str]:
    lists = (each if isinstance(each, list | tuple) else [each] for each in given)
    return [str(item) for items in lists for item in items if isinstance(item, str | os.PathLike)]


def _argument(option: Option, values: list[str]) -> str:
    if option.kind == "switch":
        return f"{option.keyword}={not option.default}"
    if not values:
        return f"`{option.keyword}=`"
    if option.kind in ("integer", "tolerance") and re.fullmatch(r"[\d.e+-]+", values[0]):
        return f"{option.keyword}={values[0]}"
    texts = [text[1:-1] if re.fullmatch(_QUOTED, text) else text for text in values]
    return f"{option.keyword}={json.dumps(texts if texts[1:] else texts[0], ensure_ascii=False)}"


def naming_keywords(function: Callable[P, R]) -> Callable[P, R]:
    """Make a public function's errors name keywords, where the command's name flags."""

    @wraps(function)
    def reworded(*arguments: P.args, **keywords: P.kwargs) -> R:
        try:
            return function(*arguments, **keywords)
        except TacticoptError as error:
            # A foreign cause may be the user's own code, whose message is quoted.
            origin = error.__cause__
            quoted = "" if origin is None or isinstance(origin, TacticoptError) else str(origin)
            given = (*arguments, *keywords.values(), quoted)
            error.args = error.cause, error.cure = tuple(as_keywords(t, given) for t in error.args)
            raise

    return reworded
