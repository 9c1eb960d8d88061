"""The rules for the builder's flags: features are carried over, and knobs are searched."""

import re
from pathlib import Path

from tacticopt.cli.trtexec.answer import Answer, bad_value, option
from tacticopt.cli.trtexec.flags import NOT_NEEDED, SEARCHED, UNSUPPORTED
from tacticopt.core.errors import InputError
from tacticopt.core.text import format_size, parse_size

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
