"""Settings as data: the search space, `--set`, the docs and the report all come from these."""

from dataclasses import dataclass, field
from typing import Literal

from tacticopt.core.errors import InputError, suggest
from tacticopt.core.text import format_size, parse_size

Value = bool | int | str
Settings = dict[str, Value]

BUCKETS = "buckets"
BUCKET_PROFILES = "bucket_profiles"
CUDA_GRAPH = "cuda_graph"
FORMS = "forms"
PACKING = "packing"
PRECISION = "precision"
QUANTIZE_ATTENTION = "quantize_attention"
STRONGLY_TYPED = "strongly_typed"
# The value of a build route that is left at TensorRT's default.
UNSET = "default"

_TRUTHS = {
    **dict.fromkeys(("true", "on", "yes", "1"), True),
    **dict.fromkeys(("false", "off", "no", "0"), False),
}


@dataclass(frozen=True)
class Knob:
    name: str
    help: str
    # The values that a search tries by default.
    values: tuple[Value, ...]
    default: Value
    # The expert baseline's value, where that is not the default.
    expert: Value | None = None
    # "Leads" are the likely best values, tried before Optuna takes over.
    leads: tuple[Value, ...] = ()
    # Safe, slow values, tried only while nothing has passed the accuracy gate.
    fallbacks: tuple[Value, ...] = ()
    # Values that are tried only if the user names them.
    on_request: tuple[Value, ...] = ()
    # Values that cannot be faster than the first value, and so are tried only if that one fails.
    second_choices: tuple[Value, ...] = ()
    # Other values that `--set` accepts: whole numbers between two bounds, or sizes.
    bounds: tuple[int, int] | None = None
    takes_sizes: bool = False
    # When the value takes effect. Only `build` knobs shape the engine's file, and a `search` knob
    # is no setting of any engine.
    stage: Literal["build", "load", "launch", "search"] = "build"
    # The knob decides which layers the engine has, so it is settled before their tactics.
    is_structural: bool = False
    # The leads of all bundled knobs, such as the graph rewrites, are tried together in one build.
    is_bundled: bool = False
    # False where the lead changes the results by more than rounding, as an approximation does.
    is_exact: bool = True
    # The knob changes only 8-bit engines, and a search without such a precision drops it.
    needs_quantization: bool = False
    # Another knob, at whose default this one changes nothing.
    needs: str | None = None

    @property
    def named_values(self) -> tuple[Value, ...]:
        return (*self.values, *self.fallbacks, *self.on_request)

    def parse(self, given: object) -> Value:
        """Parse a value as the user typed it."""
        text = format_value(given).strip().lower()
        known = {format_value(value).lower(): value for value in self.named_values}
        if isinstance(self.default, bool) and text in _TRUTHS:
            return _TRUTHS[text]
        if text in known:
            return known[text]
        if self.takes_sizes:
            return format_size(parse_size(text))
        cure = suggest(text, known)
        if self.bounds:
            low, high = self.bounds
            if text.isdecimal() and low <= int(text) <= high:
                return int(text)
            cure += f" Any whole number from {low} to {high} will do."
        raise InputError(f"{self.name} cannot be {given!r}.", cure)


@dataclass(frozen=True)
class Route:
    """A build route: one of the TensorRT compiler's own knobs. Its name starts with a dash."""

    name: str
    values: tuple[str, ...]
    default: str

    @property
    def knob(self) -> Knob:
        values = tuple(UNSET if value == self.default else value for value in self.values)
        return Knob(self.name, "A build route", values, UNSET)


@dataclass(frozen=True)
class Capabilities:
    """The knobs and capabilities of a back end, for one model on one machine."""

    knobs: tuple[Knob, ...]
    # The knob that decides accuracy: a rejection counts against its value, not against one trial.
    accuracy_knob: str
    # Knobs that are not offered here, each with the reason.
    absent: dict[str, str] = field(default_factory=dict)
    notices: tuple[str, ...] = ()
    has_expert: bool = False
    # Building the same settings again can give another engine.
    builds_vary: bool = False
    # Rebuild the best settings now and then, in the place of min-find iterations.
    repeat_best: bool = False
    # Concurrent builds per device.
    parallel_builds: int = 1
    has_timing_cache: bool = False
    # How many buckets may get an optimization profile of their own.
    bucket_profiles: int = 0
    # Whether a build can keep chosen nodes in FP32, and whether it can force tactics.
    mixes_precisions: bool = False
    steers_tactics: bool = False
    # The kinds of node that can be quantized, by type.
    quantizable: dict[str, tuple[str, ...]] = field(default_factory=dict)
    has_routes: bool = False
    # The knob whose leads save device memory. Without such a knob, memory is not measured.
    memory_knob: str | None = None
    # The settings that may mend an engine whose answers wander.
    steadying: Settings = field(default_factory=dict)

    def knob(self, name: str) -> Knob:
        for knob in self.knobs:
            if knob.name == name:
                return knob
        names = [knob.name for knob in self.knobs]
        if name in self.absent:
            raise InputError(
                f"{name} cannot be set here: {self.absent[name]}.",
                f"Leave it out. The knobs here are: {', '.join(names)}.",
            )
        raise InputError(f"There is no knob {name!r}.", suggest(name, names))


def is_route(knob: str) -> bool:
    return knob.startswith("-")


def format_value(value: object) -> str:
    return ("on" if value else "off") if isinstance(value, bool) else str(value)


def without_unset(settings: Settings) -> Settings:
    """Drop the build routes that are at their default, since there are many and few are set."""
    return {name: value for name, value in settings.items() if not is_route(name) or value != UNSET}


def format_settings(settings: Settings) -> str:
    shown = without_unset(settings).items()
    return " ".join(f"{name}={format_value(value)}" for name, value in shown)
