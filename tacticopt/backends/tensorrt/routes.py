"""Build routes: the compiler's own knobs, which TensorRT 11.1 and later list."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.knobs import Route, Settings, Value, is_route, without_unset

# Those that Torch-TensorRT's example sweeps. The listing's own order says nothing about gains.
_LIKELIEST = (
    "-match_ragged_mha",
    "-slice_fusion",
    "-copy_ppg",
    "-reshape_ppg",
    "-kgen:codegen:cuda_tile",
)


def read_routes(listing: str, asked: Mapping[str, tuple[Value, ...]]) -> tuple[Route, ...]:
    """Return the requested routes, validated, or by default every route with listed values."""
    options = []
    with suppress(ValueError, KeyError, TypeError):
        options = [each for each in json.loads(listing)["tuner_options"] if "option" in each]
    known = {each["option"]: each for each in options}
    choices = {name: _choices(each.get("allowed_values", "")) for name, each in known.items()}
    asked = {name: values for name, values in asked.items() if is_route(name)}
    for name, values in asked.items():
        if not known:
            raise InputError("This TensorRT lists no build routes.", "Leave out --build-route.")
        if name not in known:
            raise InputError(f"There is no build route {name!r}.", suggest(name, known))
        for value in map(str, values):
            if choices[name] and value not in choices[name]:
                raise InputError(f"{name} cannot be {value!r}.", suggest(value, choices[name]))
    defaults = {name: str(each.get("default_value", "")) for name, each in known.items()}
    searched = asked or {
        name: tuple(dict.fromkeys((defaults[name], *choices[name])))
        for name in (*_LIKELIEST, *choices)
        if name in choices and set(choices[name]) - {defaults[name]}
    }
    return tuple(Route(n, tuple(map(str, values)), defaults[n]) for n, values in searched.items())


def spell_route(settings: Settings) -> str:
    return " ".join(f"{k}={v}" for k, v in without_unset(settings).items() if is_route(k))


def _choices(allowed: str) -> tuple[str, ...]:
    """Parse a route's allowed values. Empty for a route that takes any number."""
    listed = re.search(r"\[(.*?)\]", allowed)
    return () if not listed or "..." in listed[1] else tuple(map(str.strip, listed[1].split("|")))
