"""From the options as typed to a canonical request."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import cast, get_args

from tacticopt.backends.protocol import Offerer
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.files import StrPath, existing_file, sha256_file
from tacticopt.core.knobs import CUDA_GRAPH, PRECISION, Offer, Value
from tacticopt.core.request import DEFAULT_TOLERANCE, Objective, Request
from tacticopt.core.tensors import Arrays, ModelInfo
from tacticopt.model.accuracy import GatesOption, parse_gates
from tacticopt.model.input_files import InputsOption, fit_inputs, inputs_sha256, read_inputs
from tacticopt.model.shapes import ShapeOptions, given_ranges, resolve_shapes

KnobsOption = Iterable[str] | Mapping[str, Value | Sequence[Value]]

_PRECISIONS = ("fp32", "tf32", "fp16", "bf16", "int8", "int8+fp16", "fp8", "fp8+fp16")


@dataclass(frozen=True)
class Options:
    shapes: ShapeOptions = field(default_factory=ShapeOptions)
    inputs: InputsOption | None = None
    precision: str | Sequence[str] | None = None
    tolerance: float = DEFAULT_TOLERANCE
    gates: GatesOption = ()
    knobs: KnobsOption = ()
    tactic_sources: str | None = None
    plugins: Sequence[StrPath] = ()
    cuda_graph: bool = True
    objective: str = "median"


@dataclass(frozen=True)
class Resolved:
    request: Request
    offer: Offer
    # The user's input sets, if there are any.
    inputs: list[Arrays]
    plugins: tuple[str, ...]
    notices: list[str]


def resolve(options: Options, model: ModelInfo, builder: Offerer) -> Resolved:
    if not 0 <= options.tolerance < math.inf:
        raise InputError(f"The tolerance cannot be {options.tolerance}.", "Give one like 1e-2.")
    if options.objective not in get_args(Objective):
        raise InputError(
            f"There is no objective {options.objective!r}.",
            suggest(options.objective, get_args(Objective)),
        )
    given = given_ranges(model.inputs, options.shapes)
    samples = [] if options.inputs is None else read_inputs(options.inputs, model.inputs, given)
    ranges, notices = resolve_shapes(model.inputs, options.shapes, samples)
    inputs = fit_inputs(samples, model.inputs, ranges)
    plugins = [existing_file(plugin, "plugin library") for plugin in options.plugins]
    request = Request(
        shapes=ranges,
        inputs_sha256=inputs_sha256(inputs) if inputs else None,
        tolerance=float(options.tolerance),
        gates=parse_gates(options.gates, model.outputs),
        tactic_sources=parse_tactic_sources(options.tactic_sources or ""),
        plugins_sha256=tuple(sorted(map(sha256_file, plugins))),
        objective=cast(Objective, options.objective),
    )
    offer = builder.offer(model, request)
    request = replace(request, knobs=_restrictions(options, offer, notices))
    return Resolved(request, offer, inputs, tuple(map(str, plugins)), notices)


def parse_tactic_sources(text: str) -> dict[str, bool]:
    """trtexec's `-CUBLAS,+CUDNN`: changes to TensorRT's default set."""
    changes = {}
    for item in filter(None, map(str.strip, text.upper().split(","))):
        if not re.fullmatch(r"[+-]\w+", item):
            raise InputError(
                f"{item!r} does not turn a tactic source on or off.",
                "Write it like --tactic-sources=-CUBLAS,+CUDNN.",
            )
        changes[item[1:]] = item[0] == "+"
    return dict(sorted(changes.items()))


def _restrictions(
    options: Options, offer: Offer, notices: list[str]
) -> dict[str, tuple[Value, ...]]:
    """The values that the user allows, for each knob that they spoke of."""
    allowed: dict[str, set[Value]] = {}
    for name, values in _knob_items(options.knobs):
        knob = offer.knob(name.strip().lower().replace("-", "_"))
        allowed.setdefault(knob.name, set()).update(map(knob.parse, values))
    shorthands: dict[str, set[Value]] = {}
    if options.precision:
        shorthands[PRECISION] = _precisions(options.precision, offer, notices)
    if not options.cuda_graph and CUDA_GRAPH not in offer.absent:
        shorthands[CUDA_GRAPH] = {False}
    for name, chosen in shorthands.items():
        if chosen and allowed.setdefault(name, chosen) != chosen:
            raise InputError(f"--set {name} contradicts another option.", "Drop one of the two.")
    return {name: _in_order(allowed[name]) for name in sorted(allowed)}


def _knob_items(option: KnobsOption) -> Iterable[tuple[str, Sequence[Value]]]:
    if isinstance(option, Mapping):
        items = [(n, [v] if isinstance(v, bool | int | str) else v) for n, v in option.items()]
    else:
        texts = [option] if isinstance(option, str) else option
        splits = (text.partition("=") for text in texts)
        items = [(name, list(filter(str.strip, values.split(",")))) for name, _, values in splits]
    for name, values in items:
        if not values:
            raise InputError(f"--set {name} gives no value.", "Write it like --set workspace=1GiB.")
    return items


def _precisions(option: str | Sequence[str], offer: Offer, notices: list[str]) -> set[Value]:
    """A list of what is allowed: one command can serve machines that lack some of it."""
    words = option.split(",") if isinstance(option, str) else option
    asked = [word.strip().lower() for word in words if word.strip()]
    for word in asked:
        if word not in _PRECISIONS:
            raise InputError(f"There is no precision {word!r}.", suggest(word, _PRECISIONS[:4]))
    if PRECISION in offer.absent:
        notices.append(f"--precision has no effect: {offer.absent[PRECISION]}.")
        return set()
    knob = offer.knob(PRECISION)
    offered = [str(value) for value in (*knob.values, *knob.fallbacks)]
    missing = ", ".join(word for word in asked if word not in offered)
    if not set(asked) & set(offered):
        raise InputError(
            f"This model cannot be built in {missing or 'no precision'} here.",
            f"Choose from: {', '.join(offered)}.",
        )
    if missing:
        notices.append(f"This model cannot be built in {missing} here, so that is left out.")
    return {word for word in asked if word in offered}


def _in_order(values: set[Value]) -> tuple[Value, ...]:
    """One order however they were typed, since they go into the key."""
    return tuple(sorted(values, key=lambda value: (len(str(value)), str(value))))
