"""The rules for running an engine: its device, plugins, shapes, inputs, launch and accuracy.

trtexec's profiles become one range and the shapes that are served.
"""

import re

from tacticopt.cli.trtexec.answer import Answer, bad_value, option
from tacticopt.cli.trtexec.flags import NOT_NEEDED, UNSUPPORTED
from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import spell_point
from tacticopt.core.records.tensors import Shape, TensorSpec
from tacticopt.data.shapes.grammar import parse_shapes

_PLUGINS = ("plugins", "staticPlugins", "dynamicPlugins", "setPluginsToSerialize")
_GATES = {"linf": "abs", "cos": "cosine"}
# The value of each that needs no option, and the reason why no other has one.
_DEFAULTS = {
    "allocationStrategy": ("static", "A context's memory is allocated for its largest shapes"),
    "useRuntime": ("full", "Engines run in the full runtime"),
    "persistentCacheRatio": (r"0*\.?0*", "No part of the L2 cache is set aside"),
}
_NUMBER = r"(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?"

Shapes = dict[str, Shape]
# Under `min`, `opt` and `max`, as far as they are given.
Profile = dict[str, Shapes]

# An omitted corner copies another, in trtexec's order of preference.
_SOURCES = {
    "min": ("min", "opt", "max"),
    "opt": ("opt", "max", "min"),
    "max": ("max", "opt", "min"),
}


def translate_running(answer: Answer) -> None:
    line = answer.line
    if not re.fullmatch(r"(\d+,?)*", device := line.value("device")):
        raise bad_value("device", device, "0")
    answer.carry("device", option("--device", device))
    for flag in _PLUGINS:
        embeds = [["--embed-plugins"]] * (flag == _PLUGINS[-1] and answer.subject[0] == "search")
        answer.carry(flag, *(option("--plugin", each) for each in line.values(flag)), *embeds)
    _translate_inputs(answer)
    answer.carry("noCudaGraph", ["--no-cuda-graph"])
    if line.value("rtxCudaGraphStrategy") == "disable":
        answer.carry("rtxCudaGraphStrategy", ["--no-cuda-graph"])
    for flag, (default, why) in _DEFAULTS.items():
        if line.has(flag) and not re.fullmatch(default, line.value(flag)):
            answer.account(flag, UNSUPPORTED, why)


def _translate_inputs(answer: Answer) -> None:
    line = answer.line
    if not line.has("loadInputs"):
        return
    first, *others = line.values("loadInputs") or [""]
    formats = set(re.findall(r"\w+", line.value("inputIOFormats")))
    specs = answer.model.inputs if answer.model else ()
    if not formats <= {"chw", "fp32", "int32", "int64", "bool", *map(_own_type, specs)}:
        why = "Its files are in the engine's formats. Give --inputs in the model's own"
        answer.account("loadInputs", UNSUPPORTED, why)
    elif "*" not in first and first.count(",") + 1 < len(specs):
        answer.account("loadInputs", UNSUPPORTED, "Give --inputs a file for every input")
    else:
        answer.carry("loadInputs", option("--inputs", first))
    if others:
        answer.account("loadInputs", UNSUPPORTED, "For several sets, give --inputs a folder")


def _own_type(spec: TensorSpec) -> str:
    return spec.dtype.replace("float", "fp")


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


def read_shapes(text: str) -> Shapes:
    # trtexec takes nothing after the colon for a scalar.
    return parse_shapes(re.sub(r":(?=,|$)", ":scalar", text))


def translate_shapes(answer: Answer) -> None:
    line, profiles = answer.line, _profiles(answer)
    timed = read_shapes(line.value("shapes"))
    number = line.value("useProfile") or "0"
    if not number.isdecimal() or int(number) >= max(1, len(profiles)):
        raise bad_value("useProfile", number, "0, with the number of a --profile")
    used = profiles[int(number)] if profiles else {}
    whole = _spanning(profiles, used) if len(profiles) > 1 else used
    for corner in (each for each in _SOURCES if each in whole):
        stands_for = f"{corner}Shapes" if line.has(f"{corner}Shapes") else "profile"
        answer.carry(stands_for, option(f"--{corner}-shapes", spell_point(whole[corner])))
    optima = [_corner(each, "opt") for each in profiles]
    served = [option("--serve", spell_point(each)) for each in optima if len(profiles) > 1]
    if served:
        answer.carry("profile", *served, note="The range spans them all, and its split is searched")
        answer.carry("useProfile", note="That profile's optimum is the range's")
    else:
        for flag in ("profile", "useProfile"):
            answer.account(flag, NOT_NEEDED, "There is only one profile")
    # trtexec builds for the optimum and times at --shapes. Other inputs are fixed at --shapes.
    optimum = _corner(whole, "opt")
    inside = {name: shape for name, shape in timed.items() if name in optimum}
    outside = {name: shape for name, shape in timed.items() if name not in optimum}
    options = [option("--shapes", spell_point(outside))] if outside else []
    if any(optimum[name] != shape for name, shape in inside.items()):
        options.append(option("--serve", spell_point(inside)))
    answer.carry("shapes", *options, note="" if options else "Engines are timed at the optimum")


def _profiles(answer: Answer) -> list[Profile]:
    by_number: dict[int, Profile] = {}
    number = 0
    for name, value in answer.line.flags:
        if name == "profile":
            if not re.fullmatch(r"\d{1,4}", value):
                raise bad_value(name, value, "0")
            number = int(value)
        elif name in ("minShapes", "optShapes", "maxShapes"):
            profile = by_number.setdefault(number, {})
            if name[:3] in profile:
                raise InputError(
                    f"--{name} is given twice for one profile.",
                    "Put commas between inputs, and --profile=N before each profile's shapes.",
                )
            profile[name[:3]] = read_shapes(value)
    return [by_number[number] for number in sorted(by_number)]


def _corner(profile: Profile, corner: str) -> Shapes:
    shapes: Shapes = {}
    for source in _SOURCES[corner]:
        shapes |= {n: shape for n, shape in profile.get(source, {}).items() if n not in shapes}
    return shapes


def _spanning(profiles: list[Profile], used: Profile) -> Profile:
    optimum = _corner(used, "opt")
    ranks = {name: len(shape) for name, shape in optimum.items()}
    whole = {"opt": optimum}
    for corner, pick in (("min", min), ("max", max)):
        corners = [_corner(profile, corner) for profile in profiles]
        if any({name: len(shape) for name, shape in each.items()} != ranks for each in corners):
            raise InputError(
                "The profiles do not name the same inputs with the same ranks.",
                "Give every --profile a shape for each dynamic input.",
            )
        whole[corner] = {
            name: tuple(map(pick, zip(*(each[name] for each in corners), strict=True)))
            for name in optimum
        }
    return whole
