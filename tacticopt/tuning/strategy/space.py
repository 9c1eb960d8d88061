"""The settings that one search may try, and the limits on an engine's memory and size.

The settings are the back end's capabilities, narrowed by the request. `--max-memory` and
`--max-engine-size` reject as the gate does.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.knobs import (
    BUCKET_PROFILES,
    BUCKETS,
    CUDA_GRAPH,
    FORMS,
    PACKING,
    PRECISION,
    Capabilities,
    Knob,
    Route,
    Settings,
    Value,
    is_route,
    without_unset,
)
from tacticopt.core.records.profiles import profiles_of
from tacticopt.core.records.recipe import NO_RECIPE, quantized_type
from tacticopt.core.records.record import (
    BUCKETED,
    DEFAULT,
    EXPERT,
    GRAPH,
    ON_A_CACHE,
    PACKED,
    PLAIN,
    Standing,
    Trial,
    lane_of,
)
from tacticopt.core.records.request import Request
from tacticopt.core.text import format_bytes

# A CUDA graph also saves host time, so a plain launch must be clearly faster to be chosen.
_PLAIN_MUST_GAIN = 1.02
# Buckets also serve the shapes that the sample lacks, for which RTX stops to compile.
_UNPADDED_MUST_GAIN = 1.05


@dataclass(frozen=True)
class Contender:
    """A trial's engine in one launch mode. Changing modes needs no build."""

    trial: Trial
    launch: str

    @property
    def name(self) -> str:
        return lane_of(self.trial.number, self.launch)

    @property
    def screening_ms(self) -> float:
        return self.trial.screening_ms[self.launch]


class Space:
    def __init__(self, offer: Capabilities, request: Request, routes: Sequence[Route] = ()) -> None:
        self.offer = offer
        self.request = request
        self.routes = tuple(route.knob for route in routes)
        self.routes_were_asked_for = any(map(is_route, request.knobs))
        self._restricted = request.knobs | {knob.name: knob.values for knob in self.routes}
        is_quantized = any(map(quantized_type, request.knobs.get(PRECISION, ())))
        usable = (knob for knob in offer.knobs if is_quantized or not knob.needs_quantization)
        own = (knob for knob in usable if knob.stage in ("build", "load"))
        self.knobs = (*(_narrowed(k, request.knobs.get(k.name)) for k in own), *self.routes)
        self.has_graphs = any(knob.name == CUDA_GRAPH for knob in offer.knobs)
        self._offered = offered = {knob.name for knob in offer.knobs}
        self._graphs = request.knobs.get(CUDA_GRAPH, (True, False) if self.has_graphs else (False,))
        # Without graphs, buckets are only tried on request.
        usual = (True, False) if BUCKETS in offered and self.uses_graphs else (False,)
        self._buckets = request.knobs.get(BUCKETS, usual)
        self.has_forms, self.may_pack, self.may_give_profiles = (
            name in offered and True in request.knobs.get(name, (True,))
            for name in (FORMS, PACKING, BUCKET_PROFILES)
        )
        self.needs_packing = request.knobs.get(PACKING) == (True,)
        self.accuracy_knob = next(k for k in self.knobs if k.name == offer.accuracy_knob)
        self.bundled = tuple(knob for knob in self.knobs if knob.is_bundled)
        self.baselines: dict[str, Settings] = {}
        if offer.has_expert:
            self.baselines[EXPERT] = {knob.name: _expert_value(knob) for knob in self.knobs}
        self.baselines[DEFAULT] = {knob.name: knob.default for knob in self.knobs}

    @property
    def start(self) -> Settings:
        """The allowed settings nearest to the expert's."""
        settings = {
            knob.name: next(
                value
                for value in (_expert_value(knob), *knob.leads, knob.default, *knob.values)
                if value in knob.values
            )
            for knob in self.knobs
        }
        for knob in self.knobs:
            settings = self.with_effect(knob, settings)
        return settings

    def with_effect(self, knob: Knob, settings: Settings) -> Settings:
        """The settings, with the knob that this one needs turned on, if the request allows that."""
        if not (needed := self._lacking(knob, settings)):
            return settings
        values = (value for value in (*needed.leads, *needed.values) if value != needed.default)
        return settings | {needed.name: next(values, needed.default)}

    def without_idle(self, settings: Settings) -> Settings:
        """The settings, with each knob that would change nothing at its default, if allowed."""
        idle = (k for k in self.knobs if self._lacking(k, settings) and k.default in k.values)
        return settings | {knob.name: knob.default for knob in idle}

    def _lacking(self, knob: Knob, settings: Settings) -> Knob | None:
        if knob.needs is None or settings[knob.name] == knob.default:
            return None
        needed = (each for each in self.knobs if each.name == knob.needs)
        return next((each for each in needed if settings[each.name] == each.default), None)

    @property
    def uses_graphs(self) -> bool:
        return True in self._graphs

    @property
    def has_buckets(self) -> bool:
        return True in self._buckets

    @property
    def needs_buckets(self) -> bool:
        return False not in self._buckets

    def give_up_buckets(self) -> None:
        self._buckets = (False,)

    def nearest(self, settings: Settings) -> Settings:
        """Adapt another search's settings to the knobs and values that this search allows."""
        return self.start | {
            knob.name: settings[knob.name]
            for knob in self.knobs
            if settings.get(knob.name) in (*knob.values, *knob.fallbacks)
        }

    def allows(self, settings: Settings) -> bool:
        return all(
            value in self._restricted[name]
            for name, value in self._in_effect(settings).items()
            if name in self._restricted
        )

    def structure(self, settings: Settings) -> Settings:
        return {knob.name: settings[knob.name] for knob in self.knobs if knob.is_structural}

    def bundle_of(self, settings: Settings) -> Settings:
        """The values of the bundled knobs, which are mostly graph rewrites."""
        return {knob.name: settings[knob.name] for knob in self.bundled}

    def graph_of(self, settings: Settings) -> Settings:
        """The values that, with a precision and a recipe, decide which graph is built."""
        return {
            k.name: settings[k.name] for k in self.knobs if k.is_bundled or k.needs_quantization
        }

    @property
    def exact_bundle(self) -> Settings:
        """Every exact rewrite on, and every inexact one off, as far as the request allows."""
        start = self.start
        return {k.name: k.leads[0] if k.is_exact else start[k.name] for k in self.bundled}

    def is_exact(self, settings: Settings) -> bool:
        """Whether the settings use no inexact rewrite beyond those that the request forces."""
        exact = self.exact_bundle
        return all(
            settings[k.name] in (k.default, exact[k.name]) for k in self.bundled if not k.is_exact
        )

    def steers_tactics(self, settings: Settings) -> bool:
        """Whether tactics can be forced.

        With several profiles, a layer has one tactic per profile, under names that vary.
        """
        return self.offer.steers_tactics and len(profiles_of(self.request, settings)) == 1

    def can_win(self, trial: Trial) -> bool:
        return trial.status == "passed" and self.allows(trial.settings) and not trial.unguarded

    def contender(self, trial: Trial) -> Contender:
        """The trial with its best allowed launch."""
        return Contender(trial, PACKED) if PACKED in trial.screening_ms else self.unpacked(trial)

    def unpacked(self, trial: Trial) -> Contender:
        times, launch = trial.screening_ms, _unpadded_launch(trial, self._graphs)
        if BUCKETED in times and self.has_buckets:
            loses = not self.needs_buckets and times[launch] * _UNPADDED_MUST_GAIN < times[BUCKETED]
            launch = launch if loses else BUCKETED
        return Contender(trial, launch)

    def unpadded(self, trial: Trial) -> Contender:
        return Contender(trial, _unpadded_launch(trial, self._graphs))

    def ranking(self, trials: list[Trial]) -> list[Contender]:
        """Every distinct engine that may win, the best at screening first."""
        contenders = [self.contender(t) for t in trials if self.can_win(t) and t.same_as is None]
        return sorted(contenders, key=lambda contender: contender.screening_ms)

    def baseline_contenders(self, trials: list[Trial]) -> dict[str, Contender]:
        """Return each baseline's first engine, however lucky or unlucky its tactics were."""
        found = {}
        for name, settings in self.baselines.items():
            for trial in trials:
                is_own = trial.same_as is None and trial.origin not in (*ON_A_CACHE, PACKED)
                is_plain = (trial.settings, trial.recipe) == (settings, NO_RECIPE)
                if is_plain and trial.screening_ms and is_own:
                    # An expert would do without a graph that changing shapes make a loss.
                    graphs = (True, False) if self.request.has_ranges else (True,)
                    launch = _unpadded_launch(trial, graphs) if name == EXPERT else PLAIN
                    found[name] = Contender(trial, launch)
                    break
        return found

    def settings_of(self, contender: Contender) -> Settings:
        way = contender.launch
        values = {
            CUDA_GRAPH: way == GRAPH or (way in (BUCKETED, PACKED) and self.uses_graphs),
            BUCKETS: way == BUCKETED or (way == PACKED and self.has_buckets),
            PACKING: way == PACKED,
        }
        launch = {name: value for name, value in values.items() if name in self._offered}
        return self._in_effect(without_unset({**contender.trial.settings, **launch}))

    def _in_effect(self, settings: Settings) -> Settings:
        if quantized_type(settings.get(PRECISION)):
            return settings
        idle = {knob.name for knob in self.knobs if knob.needs_quantization}
        return {name: value for name, value in settings.items() if name not in idle}

    def standing(self, contender: Contender) -> Standing:
        if not contender.trial.is_accurate:
            return "inaccurate"
        settings = contender.trial.settings | self.settings_of(contender)
        is_barred = contender.trial.excess or contender.trial.unguarded
        is_allowed = self.allows(settings) and not is_barred
        return "eligible" if is_allowed else "not allowed"


def _unpadded_launch(trial: Trial, graphs: Sequence[Value]) -> str:
    times = trial.screening_ms
    if GRAPH not in times or True not in graphs:
        return PLAIN
    return PLAIN if False in graphs and times[PLAIN] * _PLAIN_MUST_GAIN < times[GRAPH] else GRAPH


def _expert_value(knob: Knob) -> Value:
    return knob.default if knob.expert is None else knob.expert


def _narrowed(knob: Knob, allowed: tuple[Value, ...] | None) -> Knob:
    """Restrict a knob. Every value that the user lists becomes a lead, the known leads first."""
    if allowed is None:
        return knob
    values = tuple(value for value in dict.fromkeys((*knob.leads, *allowed)) if value in allowed)
    return replace(knob, values=values, leads=values, fallbacks=())


def excess_of(trial: Trial, request: Request) -> str | None:
    """Describe the limits that the trial exceeds, or return None."""
    broken = (
        f"{what} {format_bytes(used)}, above {option} {format_bytes(limit)}"
        for what, option, used, limit in _uses(trial, request)
        if used > limit
    )
    return "; ".join(broken) or None


def keeps_within(trial: Trial, request: Request) -> bool:
    """Whether the trial meets every limit. False if the trial lacks a size to compare."""
    limits = sum(limit is not None for limit in (request.max_memory, request.max_engine_size))
    return len(list(_uses(trial, request))) == limits and not excess_of(trial, request)


def overshoot(trial: Trial, request: Request) -> float:
    """Return the largest ratio of use to limit, which is above 1 if a limit is exceeded."""
    return max((used / limit for _, _, used, limit in _uses(trial, request)), default=0.0)


def may_save_enough(trial: Trial, request: Request) -> bool:
    """Whether the engine exceeds `--max-memory` although its weights alone would fit."""
    size, memory, limit = trial.engine_bytes or 0, trial.memory_bytes or 0, request.max_memory
    fits_file = request.max_engine_size is None or size <= request.max_engine_size
    return fits_file and limit is not None and size < limit < memory


def _uses(trial: Trial, request: Request) -> Iterator[tuple[str, str, int, int]]:
    if request.max_engine_size and trial.engine_bytes:
        yield "the engine has", "--max-engine-size", trial.engine_bytes, request.max_engine_size
    if request.max_memory and trial.memory_bytes:
        yield "it needs", "--max-memory", trial.memory_bytes, request.max_memory
