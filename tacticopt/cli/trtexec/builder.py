"""The rules for the builder's flags: features and types carry over, and knobs are searched."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from tacticopt.cli.trtexec.answer import Answer, bad_value, option
from tacticopt.cli.trtexec.flags import NOT_NEEDED, SEARCHED, UNSUPPORTED
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.tensors import TensorSpec
from tacticopt.core.text import format_size, parse_size
from tacticopt.data.shapes.grammar import split_items, unquote

_SWITCHES = {
    "versionCompatible": ["--version-compatible"],
    "vc": ["--version-compatible"],
    "refit": ["--refit"],
    "stripWeights": ["--strip-weights"],
    "weightless": ["--strip-weights"],
    "stripAllWeights": ["--refit", "--strip-weights"],
    "allowWeightStreaming": ["--weight-streaming"],
}
_COUNTS = {
    "avgTiming": "avg_timing_iterations",
    "minTiming": "min_timing_iterations",
    "builderOptimizationLevel": "optimization_level",
    "maxAuxStreams": "aux_streams",
    "maxTactics": "max_tactics",
}
_TILINGS = ("none", "fast", "moderate", "full")
_LEVELS = {"ampere+": "ampere+", "samecomputecapability": "same-compute-capability"}
_POOLS = ("workspace", "dlaSRAM", "dlaLocalDRAM", "dlaGlobalDRAM", "tacticSharedMem")

_FLOATS = ("fp32", "fp16", "bf16")
_TYPES = (*_FLOATS, "int8", "fp8", "int4", "fp4", "e8m0", "uint8", "int32", "int64", "bool")
_FORMATS = (
    *("chw", "chw2", "chw4", "chw16", "chw32", "cdhw32", "dla_linear", "dla_hwc4"),
    *("hwc", "hwc8", "hwc16", "dhwc", "dhwc8"),
)
# The model's types that each of trtexec's leaves as they are. TensorRT narrows 64 bits by itself.
_UNCHANGED = {
    "fp32": ("float32", "float64"),
    "int32": ("int32", "int64"),
    **{name: (name,) for name in ("int64", "bool", "uint8", "int8")},
}
_NEEDS_INPUTS = "8 bits are tried only with --inputs of real samples, to calibrate on"


def translate_knobs(answer: Answer) -> None:
    """These are searched. Each note has the option that would fix the user's value."""
    line = answer.line

    def searched(flag: str, knob: str, value: object) -> None:
        fixed = f"To fix it, add --set {knob}={value}"
        answer.account(flag, SEARCHED, "That was TensorRT's default" if value == -1 else fixed)

    for flag in filter(line.has, _COUNTS):
        searched(flag, _COUNTS[flag], integer(answer, flag))
    if line.has(flag := "tilingOptimizationLevel"):
        if not 0 <= (level := integer(answer, flag)) < len(_TILINGS):
            raise bad_value(flag, line.value(flag), "0, 1, 2 or 3")
        searched(flag, "tiling", _TILINGS[level])
    if text := line.value(flag := "l2LimitForTiling"):
        searched(flag, "l2_tiling_limit", -1 if text == "-1" else _size(flag, text, "B"))
    if text := line.value(flag := "specializeStrategyDS"):
        searched(flag, "specialization", text)
    if text := line.value("workspace"):
        searched("workspace", "workspace", _size("workspace", text, "M"))
    for item in filter(None, ",".join(line.values(flag := "memPoolSize")).split(",")):
        pool, _, text = item.partition(":")
        if pool not in _POOLS:
            raise bad_value(flag, item, "workspace:1024")
        if pool == "workspace":
            searched(flag, "workspace", _size(flag, text, "M"))
        else:
            answer.account(flag, UNSUPPORTED, f"The pool {pool} keeps its default size")


def translate_features(answer: Answer) -> None:
    line = answer.line
    for flag, switches in _SWITCHES.items():
        answer.carry(flag, *([each] for each in switches))
    has_dla = line.has("useDLACore") and integer(answer, "useDLACore") >= 0
    is_compatible = line.has("vc", "versionCompatible")
    for flag, words, is_effective, needed in (
        ("useDLACore", option("--dla-core", line.value("useDLACore")), has_dla, "a core"),
        ("allowGPUFallback", ["--gpu-fallback"], has_dla, "--useDLACore"),
        ("excludeLeanRuntime", ["--exclude-lean-runtime"], is_compatible, "--versionCompatible"),
    ):
        if is_effective:
            answer.carry(flag, words)
        else:
            answer.account(flag, NOT_NEEDED, f"It has no effect without {needed}")
    if (level := line.value(flag := "hardwareCompatibilityLevel").lower()) in _LEVELS:
        answer.carry(flag, option("--hardware-compatibility", _LEVELS[level]))
    elif level in ("", "none"):
        answer.account(flag, NOT_NEEDED, "That is the default")
    else:
        raise bad_value(flag, line.value(flag), "ampere+, sameComputeCapability or none")
    if line.value("runtimePlatform").lower() not in ("", "sameasbuild"):
        why = "An engine for another system cannot be checked or timed here: search on that one"
        answer.account("runtimePlatform", UNSUPPORTED, why)
    _translate_sparsity(answer)
    _translate_budget(answer)
    for flag, name in (("preview", "--preview"), ("tacticSources", "--tactic-sources")):
        if text := line.value(flag):
            if not re.fullmatch(r"([+-]\w+,?)+", text):
                raise bad_value(flag, text, "+ONE,-OTHER")
            text = text if flag == "preview" else text.upper().replace("CUBLASLT", "CUBLAS_LT")
            answer.carry(flag, [f"{name}={text}"])
    answer.carry("timingCacheFile", option("--timing-cache", line.value("timingCacheFile")))


def _translate_sparsity(answer: Answer) -> None:
    mode = answer.line.value("sparsity") or "enable"
    if mode not in ("disable", "enable", "force"):
        raise bad_value("sparsity", mode, "enable")
    if mode == "disable":
        answer.account("sparsity", SEARCHED, "Sparse kernels are tried if the weights are 2:4")
        return
    answer.carry("sparsity", ["--sparsity"])
    if mode == "force":
        answer.account("sparsity", UNSUPPORTED, "No weight is overwritten: prune the model first")


def _translate_budget(answer: Answer) -> None:
    text = answer.line.value(flag := "weightStreamingBudget")
    if text == "-2":
        answer.account(flag, NOT_NEEDED, "Without a budget, all weights stay on the GPU")
    elif text == "-1":
        answer.account(flag, UNSUPPORTED, "Choose a --weight-budget, since it is part of the key")
    elif text.endswith("%"):
        if not re.fullmatch(r"\d+(\.\d*)?%", text) or float(text[:-1]) > 100:
            raise bad_value(flag, text, "50%")
        note = "It is the share that stays on the GPU; trtexec 10.0 alone meant the rest"
        answer.carry(flag, option("--weight-budget", text), note=note)
    elif text:
        size = _size(flag, text, "B")
        answer.carry(flag, option("--weight-budget", size if parse_size(size) else "0%"))


def translate_routes(answer: Answer) -> None:
    line = answer.line
    for flag in ("tuneBuildRoutes", "setBuildRoute"):
        answer.carry(flag, option("--build-route", line.value(flag)))
    if name := line.value(flag := "tuneBuildRouteFile"):
        try:
            routes = " ".join(Path(name).read_text(encoding="utf-8").split())
            answer.carry(flag, option("--build-route", routes))
        except (OSError, ValueError):
            answer.account(flag, UNSUPPORTED, "It cannot be read here: give it as --build-route")
    if line.has(flag := "tuningTimeOut"):
        if (seconds := integer(answer, flag)) > 0:
            answer.carry(flag, option("--budget", f"{seconds}s"))
        else:
            answer.account(flag, NOT_NEEDED, "The default budget is about 12 builds")


def integer(answer: Answer, flag: str) -> int:
    if not re.fullmatch(r"-?\d{1,18}", text := answer.line.value(flag)):
        raise bad_value(flag, text, "1")
    return int(text)


def _size(flag: str, text: str, unit: str) -> str:
    """`unit` is the one that trtexec assumes for a bare number."""
    try:
        return format_size(parse_size(text + unit if text[-1:].isdigit() else text))
    except InputError:
        raise bad_value(flag, text, "workspace:512M" if flag == "memPoolSize" else "512M") from None


def translate_precision(answer: Answer) -> None:
    line = answer.line
    implied = {"fp16", "bf16", "int8"} if line.has("best") else set()
    asked = [w for w in ("fp16", "bf16", "int8", "fp8") if line.has(w) or w in implied]
    is_quantized = line.has("int8", "fp8", "best")
    _translate_calibration(answer, has_int8="int8" in asked)
    _translate_int4(answer)
    if is_quantized and answer.model and answer.model.quantized:
        for flag in ("int8", "fp8", "best", "noTF32"):
            answer.account(flag, SEARCHED, "The model's own Q/DQ nodes decide what has 8 bits")
    elif is_quantized or line.has("noTF32"):
        if line.has("noTF32"):
            allowed = [*asked, "fp32"]
        else:
            allowed = list(dict.fromkeys(["fp16", *asked, "tf32", "fp32"]))
        precision = option("--precision", ",".join(allowed))
        for flag in ("fp16", "bf16", "noTF32"):
            answer.carry(flag, precision)
        for flag in ("int8", "fp8", "best"):
            answer.carry(flag, precision, note=_NEEDS_INPUTS)
    if not line.has("fp16", "bf16", "best", "noTF32"):
        answer.notes.append(
            "FP16 is tried too, and kept only if it passes the accuracy gate. "
            + ("" if is_quantized else "To rule it out, add --precision tf32,fp32.")
        )


def _translate_calibration(answer: Answer, has_int8: bool) -> None:
    """trtexec reads the cache only for INT8 that the builder chooses, and never has real data."""
    line = answer.line
    if not has_int8:
        answer.account("calib", NOT_NEEDED, "It has no effect without --int8 or --best")
    elif line.has("stronglyTyped"):
        answer.account("calib", NOT_NEEDED, "It has no effect with --stronglyTyped")
    elif answer.model and answer.model.quantized:
        answer.account("calib", NOT_NEEDED, "The model's own Q/DQ nodes have the scales")
    elif line.has("calib"):
        answer.notes.append(
            "For 8 bits, add --inputs with the samples that the calibration cache was made from."
        )
    elif answer.model:
        answer.notes.append(
            "Without --calib or Q/DQ nodes trtexec makes up its INT8 ranges, so its engine shows "
            "only a speed."
        )


def _translate_int4(answer: Answer) -> None:
    if not answer.line.has("int4"):
        return
    if answer.model and answer.model.quantized == "int4":
        answer.account("int4", NOT_NEEDED, "The model's own Q/DQ nodes decide what has 4 bits")
    elif answer.line.has("plugins", "staticPlugins", "dynamicPlugins"):
        why = "It lets plugins have INT4 tensors, as a strongly typed build does"
        answer.account("int4", SEARCHED, f"{why}. On TensorRT 10, add --set strongly_typed=on")


def translate_layer_precisions(answer: Answer) -> None:
    computed = _layer_types(answer, "layerPrecisions")
    returned = _layer_types(answer, "layerOutputTypes")
    for name in [name for name, word in returned.items() if computed.get(name, word) != word]:
        del returned[name]
        answer.account("layerOutputTypes", UNSUPPORTED, "A node returns the type it computes in")
    # In trtexec a name beats a wildcard wherever it stands. Here the last match counts.
    ordered = sorted((computed | returned).items(), key=lambda i: ("*" not in i[0], i[0] != "*"))
    options = {n: option("--layer-precision", f"{_as_glob(n)}={word}") for n, word in ordered}
    answer.options += options.values()
    is_idle = answer.line.value("precisionConstraints") in ("", "none")
    note = "trtexec ignores it without --precisionConstraints" if is_idle else ""
    for flag, own in (("layerPrecisions", computed), ("layerOutputTypes", returned)):
        if own:
            answer.carry(flag, *(options[name] for name in own), note=note)
        elif not answer.is_accounted(flag):
            answer.account(flag, NOT_NEEDED, "Integers and booleans keep their types")


def _layer_types(answer: Answer, flag: str) -> dict[str, str]:
    types = {}
    for item in split_items(",".join(answer.line.values(flag))):
        name, _, text = item.rpartition(":")
        words = set(text.split("+"))
        if not name or not words <= set(_TYPES):
            raise bad_value(flag, item, "NAME:fp32,OTHER:fp16")
        if len(words) == 1 and (word := min(words)) in _FLOATS:
            types[unquote(name)] = word
        elif not words <= {"int32", "int64", "bool"}:
            answer.account(flag, UNSUPPORTED, "A node can be held to one of fp32, fp16 and bf16")
    return types


def _as_glob(name: str) -> str:
    """trtexec's only wildcard is the star."""
    return "*".join(map(glob.escape, name.split("*"))) if "*" in name else name


def translate_io_formats(answer: Answer) -> None:
    for side in ("input", "output"):
        if text := answer.line.value(flag := f"{side}IOFormats"):
            _translate_formats(answer, side, [_type_and_format(flag, i) for i in text.split(",")])
    fixed = option("--set", "direct_io=on")
    if answer.line.has("inputIOFormats", "outputIOFormats"):
        answer.carry("directIO", fixed, note="It then holds for every input and output")
    else:
        why = "In trtexec 10.3 and later it has no effect without I/O formats"
        answer.account("directIO", NOT_NEEDED, f"{why}. To have it, add {' '.join(fixed)}")


def _type_and_format(flag: str, item: str) -> tuple[str, str]:
    """trtexec 11 gives no type. Of several formats that are allowed, the plainest is taken."""
    kind, _, text = item.strip().rpartition(":")
    formats = text.split("+")
    for word, known in ((kind or "fp32", _TYPES), *((each, _FORMATS) for each in formats)):
        if word not in known:
            raise InputError(f"--{flag} cannot hold {word!r}.", suggest(word, known))
    return kind, "chw" if "chw" in formats else formats[0]


def _translate_formats(answer: Answer, side: str, items: list[tuple[str, str]]) -> None:
    flag, model = f"{side}IOFormats", answer.model
    specs: Sequence[TensorSpec] = getattr(model, f"{side}s", ())
    if specs and len(items) not in (1, len(specs)):
        raise InputError(
            f"--{flag} has {len(items)} formats for {len(specs)} {side}s.",
            "Give one for each, or one for all.",
        )
    named: list[tuple[TensorSpec | None, tuple[str, str]]]
    if specs and len(set(items)) > 1:
        named = list(zip(specs, items, strict=True))
    elif len({item for item in items if item[0] in ("", *_FLOATS)}) > 1:
        why = f"It goes by the order of the model's {side}s: run this where the model is"
        answer.account(flag, UNSUPPORTED, why)
        return
    else:
        named = [(None, item) for item in dict.fromkeys(items)]
    options = []
    for spec, (kind, layout) in named:
        prefix = f"{spec.name}=" if spec else ""
        found = {each.dtype for each in ([spec] if spec else specs)}
        usual = _UNCHANGED.get(kind, ())
        is_kept = not kind or (found & set(usual) if found else usual and "8" not in kind)
        if kind == "fp16":
            options.append(option(f"--{side}-type", f"{prefix}fp16"))
        elif not is_kept:
            pixels = "; for pictures, see --input-type uint8" if side == "input" else ""
            answer.account(flag, UNSUPPORTED, f"An {side} cannot be changed to {kind}{pixels}")
            continue
        if layout != "chw":
            options.append(option(f"--{side}-format", f"{prefix}{layout}"))
    if options:
        answer.carry(flag, *options)
    elif not answer.is_accounted(flag):
        answer.account(flag, NOT_NEEDED, f"The {side}s keep the model's types, and are linear")
