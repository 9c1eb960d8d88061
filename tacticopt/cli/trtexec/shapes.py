"""The rules for shapes: trtexec's profiles become one range and the shapes that are served."""

import re

from tacticopt.cli.trtexec.answer import Answer, bad_value, option
from tacticopt.cli.trtexec.flags import NOT_NEEDED
from tacticopt.core.errors import InputError
from tacticopt.core.records.commands import spell_point
from tacticopt.core.records.tensors import Shape
from tacticopt.data.shapes.grammar import parse_shapes

Shapes = dict[str, Shape]
# Under `min`, `opt` and `max`, as far as they are given.
Profile = dict[str, Shapes]

# An omitted corner copies another, in trtexec's order of preference.
_SOURCES = {
    "min": ("min", "opt", "max"),
    "opt": ("opt", "max", "min"),
    "max": ("max", "opt", "min"),
}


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
