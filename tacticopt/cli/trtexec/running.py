"""The rules for running an engine: its device, plugins, inputs, launch and accuracy."""

import re

from tacticopt.cli.trtexec.answer import Answer, bad_value, option
from tacticopt.cli.trtexec.flags import UNSUPPORTED
from tacticopt.cli.trtexec.shapes import read_shapes
from tacticopt.core.records.commands import spell_point

_PLUGINS = ("plugins", "staticPlugins", "dynamicPlugins", "setPluginsToSerialize")
_GATES = {"linf": "abs", "cos": "cosine"}
# The value of each that needs no option, and the reason why no other has one.
_DEFAULTS = {
    "allocationStrategy": ("static", "A context's memory is allocated for its largest shapes"),
    "useRuntime": ("full", "Engines run in the full runtime"),
    "persistentCacheRatio": (r"0*\.?0*", "No part of the L2 cache is set aside"),
}
_NUMBER = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"


def translate_running(answer: Answer) -> None:
    line = answer.line
    if not re.fullmatch(r"(\d+,?)*", device := line.value("device")):
        raise bad_value("device", device, "0")
    answer.carry("device", option("--device", device))
    for flag in _PLUGINS:
        embeds = [["--embed-plugins"]] * (flag == _PLUGINS[-1] and answer.subject[0] == "search")
        answer.carry(flag, *(option("--plugin", each) for each in line.values(flag)), *embeds)
    first, *others = line.values("loadInputs") or [""]
    answer.carry("loadInputs", option("--inputs", first))
    if others:
        answer.account("loadInputs", UNSUPPORTED, "For several sets, give --inputs a folder")
    answer.carry("noCudaGraph", ["--no-cuda-graph"])
    if line.value("rtxCudaGraphStrategy") == "disable":
        answer.carry("rtxCudaGraphStrategy", ["--no-cuda-graph"])
    for flag, (default, why) in _DEFAULTS.items():
        if line.has(flag) and not re.fullmatch(default, line.value(flag)):
            answer.account(flag, UNSUPPORTED, why)


def translate_accuracy(answer: Answer) -> None:
    line = answer.line
    threshold = line.value("accuracyThreshold")
    if threshold and not re.fullmatch(_NUMBER, threshold):
        raise bad_value("accuracyThreshold", threshold, "0.01")
    if gate := _GATES.get(line.value("accuracyAlgorithm").lower()):
        answer.carry("accuracyAlgorithm", option("--gate", gate))
        answer.carry("accuracyThreshold", option("--tolerance", threshold))
        return
    for flag in ("accuracyAlgorithm", "accuracyThreshold"):
        why = "Only lInf and cos have a gate. The default is a relative L2 error of 0.01"
        answer.account(flag, UNSUPPORTED, why)


def translate_bench(answer: Answer) -> None:
    """The flags that have an option only when a finished engine is timed."""
    line = answer.line
    for flag in ("optShapes", "shapes"):
        if line.has(flag) and (flag == "shapes" or not line.has("shapes")):
            answer.carry(flag, option("--shapes", spell_point(read_shapes(line.value(flag)))))
    if ["--no-cuda-graph"] not in answer.options:
        for flag in ("useCudaGraph", "rtxCudaGraphStrategy"):
            answer.carry(flag, ["--cuda-graph"])
    for flag in ("versionCompatible", "vc"):
        answer.carry(flag, ["--allow-host-code"], note="The plan's own code will run")
    if re.fullmatch(r"\d*\.?\d+", seconds := line.value("duration")) and float(seconds):
        answer.carry("duration", option("--duration", f"{seconds}s"))
    if (times := line.value("exportTimes")).endswith((".json", ".csv")):
        answer.carry("exportTimes", option("--samples", times))
    for flag in ("useDLACore", "weightStreamingBudget", "useProfile"):
        answer.account(flag, UNSUPPORTED, "bench has no option for it")
    for flag in ("accuracyAlgorithm", "accuracyThreshold", "loadRefOutputs", "refPair"):
        answer.account(flag, UNSUPPORTED, "bench only times; verify checks a stored entry")
