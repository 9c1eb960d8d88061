"""The values that a user allows, from `--set`, `--precision` and `--build-route`."""

import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.knobs import CUDA_GRAPH, PACKING, PRECISION, Capabilities, Value
from tacticopt.core.records.recipe import SPLIT_TF32, quantized_type

KnobsOption = Iterable[str] | Mapping[str, Value | Sequence[Value]]
Restrictions = dict[str, tuple[Value, ...]]

_PRECISIONS = ("fp32", SPLIT_TF32, "tf32", "fp16", "bf16", "int8", "int8+fp16", "fp8", "fp8+fp16")
# Only for a model that comes quantized to them.
_FOUR_BITS = ("int4", "int4+fp16", "fp4", "fp4+fp16")
QUANTIZED_CONVOLUTIONS = (
    "Convolutions are quantized only to int8, and only with --backend tensorrt."
)
_FOR_QUANTIZATION = f" Quantizing takes TensorRT and an FP32 model. {QUANTIZED_CONVOLUTIONS}"
_ROUTE = re.compile(r"\s*(-[^\s=\[\]|]+)=(?:\[([^\[\]]*)\]|([^\s\[\]|]+))(?:\s+|$)")


def restrict_knobs(
    knobs: KnobsOption,
    precision: str | Sequence[str] | None,
    cuda_graph: bool,
    offer: Capabilities,
    notices: list[str],
) -> Restrictions:
    """Return the allowed values of each knob that the user restricted."""
    allowed: dict[str, set[Value]] = {}
    for name, values in knob_items(knobs):
        name = name.strip().lower().replace("-", "_")
        # A model that cannot be packed is already as asked.
        if name == PACKING and name in offer.absent and list(values) == [False]:
            continue
        knob = offer.knob(name)
        allowed.setdefault(knob.name, set()).update(map(knob.parse, values))
    implied: dict[str, set[Value]] = {}
    if precision:
        implied[PRECISION] = _precisions(precision, offer, notices)
    if not cuda_graph and CUDA_GRAPH not in offer.absent:
        implied[CUDA_GRAPH] = {False}
    for name, chosen in implied.items():
        if chosen and allowed.setdefault(name, chosen) != chosen:
            raise InputError(f"--set {name} contradicts another option.", "Drop one of the two.")
    if not any(map(quantized_type, allowed.get(PRECISION, ()))):
        for name in (name for name in allowed if offer.knob(name).needs_quantization):
            raise InputError(
                f"{name} changes only 8-bit engines.",
                "Allow those with --precision fp16,int8 or fp16,fp8, or leave it out.",
            )
    return {name: _in_order(allowed[name]) for name in sorted(allowed)}


def without_uncalibrated(
    allowed: Restrictions,
    offer: Capabilities,
    can_calibrate: Callable[[], bool],
    notices: list[str],
) -> Restrictions:
    asked = allowed.get(PRECISION, ())
    narrow = [str(value) for value in asked if quantized_type(value) in offer.quantizable]
    if not narrow or can_calibrate():
        return allowed
    why = (
        f"{', '.join(narrow)} needs real --inputs of two or more different batches: "
        "some calibrate, and the rest judge accuracy."
    )
    cure = "Give a folder of them, or a stack of more samples than one batch."
    allowed = without_precisions(allowed, narrow, why, cure)
    notices.append(f"{why} So it is left out.")
    return allowed


def without_precisions(
    allowed: Restrictions, unusable: Sequence[Value], why: str, cure: str
) -> Restrictions:
    """Remove the `unusable` precisions, and raise if no precision is left."""
    if not (others := tuple(value for value in allowed[PRECISION] if value not in unusable)):
        raise InputError(why, cure)
    return allowed | {PRECISION: others}


def parse_routes(option: str | Sequence[str], offer: Capabilities) -> Restrictions:
    """trtexec's `-knob=[a|b] -other=c`."""
    text = (option if isinstance(option, str) else " ".join(option)).strip()
    routes: dict[str, set[Value]] = {}
    while text:
        match = _ROUTE.match(text)
        values = [v.strip() for v in (match[2] or match[3] or "").split("|")] if match else [""]
        if not match or not all(re.fullmatch(r"\S+", value) for value in values):
            raise InputError(
                f"--build-route cannot be read from {text!r} on.",
                "Write it like --build-route='-knob=[a|b] -other=c'.",
            )
        routes.setdefault(match[1], set()).update(values)
        text = text[match.end() :]
    if routes and not offer.has_routes:
        raise InputError("--build-route needs TensorRT 11.1 or later.", "Leave it out here.")
    return {name: _in_order(routes[name]) for name in sorted(routes)}


def knob_items(option: KnobsOption) -> Iterable[tuple[str, Sequence[Value]]]:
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


def _precisions(option: str | Sequence[str], offer: Capabilities, notices: list[str]) -> set[Value]:
    """Parse `--precision` as an allow-list, so one command suits machines that lack a type."""
    words = option.split(",") if isinstance(option, str) else option
    asked = [word.strip().lower() for word in words if word.strip()]
    for word in asked:
        if word not in (*_PRECISIONS, *_FOUR_BITS):
            known = [each for each in _PRECISIONS if "+" in word or "+" not in each]
            raise InputError(f"There is no precision {word!r}.", suggest(word, known))
    if PRECISION in offer.absent:
        notices.append(f"--precision has no effect: {offer.absent[PRECISION]}.")
        return set()
    knob = offer.knob(PRECISION)
    offered = [str(value) for value in knob.named_values]
    missing = ", ".join(word for word in asked if word not in offered)
    if not set(asked) & set(offered):
        raise InputError(
            f"This model cannot be built in {missing or 'no precision'} here.",
            f"Choose from: {', '.join(offered)}."
            + _FOR_QUANTIZATION * any(map(quantized_type, asked)),
        )
    if missing:
        notices.append(f"This model cannot be built in {missing} here, so that is left out.")
    # Unquantized layers use FP16 if FP16 is allowed too.
    with_half = {w: f"{w}+fp16" for w in asked if w in offer.quantizable and "fp16" in asked}
    return {with_half.get(word, word) for word in asked if word in offered}


def _in_order(values: set[Value]) -> tuple[Value, ...]:
    """Sort values canonically, since they are hashed into the store's key."""
    return tuple(sorted(values, key=lambda value: (len(str(value)), str(value))))
