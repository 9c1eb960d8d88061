"""Optimization profiles: layouts that split a range of shapes, and choosing one at run time.

Profile 0 always covers the whole range, so a runtime that never switches profiles runs any shape.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tacticopt.core.records.interface import in_engine_layout
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.request import Request
from tacticopt.core.records.tensors import Shape, ShapeRange

PROFILES = "profiles"
# One profile for the whole range. `wide@N` has the Nth smallest served shape as its optimum.
WIDE = "wide"
# One more profile for each served shape. `exact-K` covers only the K shapes of most weight.
EXACT = "exact"
# Like `exact`, but each profile also accepts every smaller shape.
STEPS = "steps"

Profile = dict[str, ShapeRange]

# Each profile costs a build of its own, and an execution context at run time.
_MOST_PROFILES = 8


def layouts(request: Request) -> tuple[str, ...]:
    """Return the distinct profile layouts for a request: `wide`, then the likeliest first."""
    count = min(len(request.served), _MOST_PROFILES - 1)
    names = [WIDE, EXACT, STEPS] if count else [WIDE]
    names += [f"{WIDE}@{number}" for number in range(1, len(request.served) + 1)]
    names += [f"{EXACT}-{heaviest}" for heaviest in range(count - 1, 0, -1)]
    distinct: dict[str, str] = {}
    for name in names:
        distinct.setdefault(repr(profiles_of(request, {PROFILES: name})), name)
    return tuple(distinct.values())


def profiles_of(request: Request, settings: Settings) -> list[Profile]:
    """The profiles to build. Where profile 0 runs no served shape, it is kept out of Triton's way.

    Triton gives a shape to profile 0 if that has the same optimum as the shape's own profile.
    """
    request = in_engine_layout(request)
    profiles = laid_out(request, settings)
    points = [each.shapes for each in request.served]
    if not points or any(choose_profile(profiles, point) == 0 for point in points):
        return profiles
    whole = request.shapes
    largest = {name: accepted.max for name, accepted in whole.items()}
    leads = {(accepted.min[:1], accepted.max[:1]) for accepted in whole.values()}
    is_batched = len(leads) == 1 and leads.pop()[0] == (1,)
    optima = [largest]
    if is_batched:
        top = next(iter(largest.values()))[0]
        for batch in range(top - 1, max(0, top - 1 - len(points)), -1):
            optima.append({name: (batch, *shape[1:]) for name, shape in largest.items()})

    def misses(laid: list[Profile]) -> int:
        return sum(tritons_profile(laid, p, is_batched) != choose_profile(laid, p) for p in points)

    return min([profiles, *([_tuned_for(whole, opt), *profiles[1:]] for opt in optima)], key=misses)


def with_buckets(profiles: list[Profile], points: Sequence[Mapping[str, Shape]]) -> list[Profile]:
    """With one more profile for each of these shapes alone."""
    own = ({name: ShapeRange(s, s, s) for name, s in point.items()} for point in points)
    return [*profiles, *(profile for profile in own if profile not in profiles)]


def first_launch(profile: Profile) -> dict[str, Shape]:
    """Shapes for an RTX context's first launch, in which no size that can grow is 1.

    With eager specialization, TensorRT-RTX 1.4 keeps something of that launch. After one with a
    single row, a linear layer adds a wrong bias to every row but the first.
    """
    sizes = (pair for each in profile.values() for pair in zip(each.opt, each.max, strict=True))
    is_thin = any(usual <= 1 < most for usual, most in sizes)
    return {name: each.max if is_thin else each.opt for name, each in profile.items()}


def laid_out(request: Request, settings: Settings) -> list[Profile]:
    """The settings' layout, with no regard for Triton."""
    layout, whole = str(settings.get(PROFILES, WIDE)), request.shapes
    if layout == WIDE:
        return [whole]
    if layout.startswith(f"{WIDE}@"):
        return [_tuned_for(whole, request.served[int(layout.partition("@")[2]) - 1].shapes)]
    count = int(layout.partition("-")[2] or _MOST_PROFILES - 1)
    heaviest = sorted(request.served, key=lambda each: -each.weight)[:count]
    points = [each.shapes for each in request.served if each in heaviest]
    if layout == STEPS:
        own = [{n: ShapeRange(whole[n].min, s, s) for n, s in point.items()} for point in points]
    else:
        own = [{n: ShapeRange(s, s, s) for n, s in point.items()} for point in points]
    # The shapes left to profile 0 are mostly larger than those of the other profiles.
    rest = [each.shapes for each in request.served if each not in heaviest]
    first = _tuned_for(whole, (rest or points)[-1])
    return [first, *(profile for profile in own if profile != first)]


def choose_profile(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> int:
    """Return the index of the narrowest profile that accepts the shapes.

    If none does, return 0, whose context then reports the error.
    """
    return min(_fitting(profiles, shapes), key=lambda index: _breadth(profiles[index]), default=0)


def tritons_profile(
    profiles: Sequence[Profile], shapes: Mapping[str, Shape], is_batched: bool
) -> int:
    """Return the profile that Triton runs: the first of those whose optimum it finds nearest.

    Triton compares the optimum's first dimension with the batch size, which is 1 for a model that
    it does not batch, and each later dimension with the request's previous one.
    """

    def distance(index: int) -> int:
        total = 0
        for name, accepted in profiles[index].items():
            shifted = (shapes[name][0] if is_batched else 1, *shapes[name])
            total += sum(
                abs(best - size) for best, size in zip(accepted.opt, shifted, strict=False)
            )
        return total

    return min(_fitting(profiles, shapes), key=distance, default=0)


def _fitting(profiles: Sequence[Profile], shapes: Mapping[str, Shape]) -> list[int]:
    return [
        index
        for index, profile in enumerate(profiles)
        if all(accepted.contains(shapes[name]) for name, accepted in profile.items())
    ]


def _tuned_for(whole: Profile, shapes: Mapping[str, Shape]) -> Profile:
    return {name: replace(accepted, opt=shapes[name]) for name, accepted in whole.items()}


def _breadth(profile: Profile) -> int:
    spans = (zip(each.min, each.max, strict=True) for each in profile.values())
    return math.prod(high - low + 1 for span in spans for low, high in span)
