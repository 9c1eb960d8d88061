"""The record that a search leaves beside its engine. docs/store.md describes its JSON."""

import math
from dataclasses import dataclass, field
from datetime import datetime, timezone
from typing import Literal

from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.interface import Interface
from tacticopt.core.records.knobs import BUCKETS, CUDA_GRAPH, PACKING, Settings
from tacticopt.core.records.packing import Packing
from tacticopt.core.records.recipe import NO_RECIPE, PLAIN_QDQ, QdqForm, Recipe
from tacticopt.core.records.request import Request, Target
from tacticopt.core.records.tensors import ModelInfo, ShapeRange
from tacticopt.core.records.timing import Estimate, Layer, Overheads, Race, Verdict
from tacticopt.core.records.traffic import EXPORTED, WINNER, Call, CallTimes, Traffic
from tacticopt.core.text import counted, format_ms

DEFAULT = "default"
EXPERT = "expert"
# The ways to launch an engine: a plain enqueue, a CUDA graph, the graph of a call's bucket, or on
# packed rows. The last is also the origin of a trial that adds the engine for that to the leader's.
PLAIN = "plain"
GRAPH = "graph"
BUCKETED = "buckets"
PACKED = "packed"

StopReason = Literal["budget", "trials", "exhausted", "replayed"]
# Whether a baseline may win: it may, it fails the accuracy gate, or the request rules it out.
Standing = Literal["eligible", "inaccurate", "not allowed"]
Environment = dict[str, str | int | float | None]

# The `gate` of an output's error, where the output changes from call to call.
WANDERING = "wandering"

# A likely winner, tried before Optuna: graph rewrites, a precision, or a knob's lead value.
OPENING = "opening"
# An inaccurate engine built again with inner tensors as outputs. It is judged, but never timed.
TRACE = "trace"
# FP16 or BF16 with the nodes that a trace or their range gave away kept in FP32, or not fused.
REPAIR = "repair"
# Mixed precision by bisection: FP16 or BF16 with some nodes kept in FP32.
MIXED = "mixed"
# The leader with its slow layers in the forms that were fastest alone.
FORMED = "forms"
# Partial quantization: INT8 or FP8 with some nodes left unquantized.
LEAVE_OUT = "leave-out"
# Tactic search: the leader rebuilt, to record each layer's candidate tactics.
SURVEY = "survey"
# Tactic search: every hot layer forced to its next-ranked tactic.
RUNNERS_UP = "runners-up"
# Tactic search: every layer forced to the tactic that profiled fastest.
SPLICE = "splice"
# A TensorRT build route, or a combination of routes.
ROUTE = "route"
# A rebuild of earlier settings, for a new draw of tactics or to replace a lost engine.
REPEAT = "repeat"
# A rebuild of an engine whose answers wandered, with the settings that may mend that.
STEADIED = "steadied"
# A suggestion of Optuna's TPE sampler.
OPTUNA = "optuna"
# Warm start: an earlier winner's settings, as the first trial of a search.
INHERITED = "inherited"
# Warm start: an earlier winner rebuilt with its timing cache and recipe.
REPLAY = "replay"
# Warm start: an earlier winner's engine with the new weights put into it, and no build.
REFIT = "refit"
# A build on the user's `--timing-cache`.
GIVEN_CACHE = "given cache"
# The leader with an optimization profile for each of its busiest buckets.
PROFILED = "profiles"

# Origins whose tactics another build chose, through its timing cache.
ON_A_CACHE = (REPLAY, REFIT, GIVEN_CACHE)
# The origins of the tactic search.
ON_TACTICS = (SURVEY, RUNNERS_UP, SPLICE)


def lane_of(trial: int, launch: str) -> str:
    """Return the name under which a race lists a trial's engine in one launch mode."""
    return f"trial {trial} {launch}"


def launch_of(settings: Settings) -> str:
    if settings.get(PACKING):
        return PACKED
    return BUCKETED if settings.get(BUCKETS) else GRAPH if settings.get(CUDA_GRAPH) else PLAIN


def now() -> str:
    """Return the current UTC time in ISO 8601, as every stored file has it."""
    return datetime.now(timezone.utc).isoformat(timespec="seconds")


@dataclass(frozen=True)
class OutputError:
    output: str
    gate: str
    # Infinite when the outputs cannot be compared; `detail` then says why.
    error: float
    detail: str = ""


@dataclass(frozen=True)
class ChangedSample:
    name: str
    change: str


@dataclass(frozen=True)
class TaskFigure:
    """A task metric's score of the reference and of a candidate, on the same samples."""

    # The kind of gate, and in words what its scores measure.
    metric: str
    measure: str
    # Shares from 0 to 1. None for a user's metric that returns only an error.
    reference: float | None
    candidate: float | None
    # The candidate's score less the reference's, with its 95% interval.
    difference: float
    low: float
    high: float
    samples: int
    # Whether the scores are against labels, and not against the reference's own answers.
    is_labelled: bool = False
    # Whether these samples neither calibrated nor chose the candidate.
    is_held_out: bool = False
    # The most changed first.
    changed: tuple[ChangedSample, ...] = ()

    def __str__(self) -> str:
        samples = counted(self.samples, "held-out sample" if self.is_held_out else "sample")
        if self.reference is None or self.candidate is None:
            interval = f"{-self.high:.2g} to {-self.low:.2g}"
            return f"{self.measure} {-self.difference + 0:.2g} ({interval}) on {samples}"
        if not self.is_labelled:
            interval = f"{self.reference + self.low:.2%} to {self.reference + self.high:.2%}"
            return f"{self.measure} {self.candidate:.2%} ({interval}) on {samples}"
        points = (f"{100 * share:+.2f}" for share in (self.difference, self.low, self.high))
        change = "{} points ({} to {})".format(*points)
        scores = f"{self.reference:.2%} before and {self.candidate:.2%} after"
        return f"{self.measure} {scores}, {change} on {samples}"


@dataclass(frozen=True)
class Accuracy:
    tolerance: float
    outputs: tuple[OutputError, ...]
    task: TaskFigure | None = None
    # For a clearly bad candidate: the number of input sets after which it was dropped.
    dropped_after: int | None = None

    @property
    def worst(self) -> OutputError:
        return max(self.outputs, key=lambda output: output.error)

    @property
    def passed(self) -> bool:
        return self.worst.error <= self.tolerance

    def __str__(self) -> str:
        worst = self.worst
        if worst.error == float("inf"):
            return f"{worst.output!r} {worst.detail}"
        relation = "within" if self.passed else "above"
        detail = f" ({worst.detail})" if worst.detail else ""
        early = "; dropped early" if self.dropped_after else ""
        return (
            f"{worst.gate} error {worst.error:.2g} on {worst.output!r}{detail}, "
            f"{relation} {self.tolerance:g}{early}"
        )


@dataclass(frozen=True)
class Evidence:
    """The reference and the input sets that the accuracy gate used."""

    reference: str
    # Whether the inputs were synthetic, because the user gave none.
    made_up_inputs: bool
    input_sets: int
    # Extra sets, generated or resized for the served shapes and the ends of the range.
    resized_sets: int = 0
    # For an 8-bit winner, the user's sets that were used for calibration and not for validation.
    calibration_sets: int = 0
    # Of `input_sets`, those that only the winner was run on.
    held_out_sets: int = 0
    # The gates that judged, where the outputs made the search depart from the request's.
    gates: dict[str, str] | None = None
    # Whether the labels came from `--labels`.
    has_label_file: bool = False
    # A task metric's error on the few sets that the entry keeps, where one sample weighs more.
    kept_sets_error: float = 0.0
    # How often the winner was called, in every way of launching it, to see that its answers repeat.
    repeated_calls: int = 0
    # The samples in `input_sets` and in `calibration_sets`. Zero if they were not counted.
    samples: int = 0
    calibration_samples: int = 0


@dataclass(frozen=True)
class Dimension:
    """What the reference showed about one dynamic dimension of the model."""

    name: str
    # The axis that has it, in each input, and for a batch in each output. In the model's layout.
    inputs: dict[str, int]
    outputs: dict[str, int] = field(default_factory=dict)
    # Why it is no batch. None if its rows give together what they give apart.
    objection: str | None = None
    # Above 1 where only every so many sizes, from the range's start, are known to run.
    step: int = 1

    @property
    def is_batch(self) -> bool:
        return self.objection is None


@dataclass(frozen=True)
class Trial:
    number: int
    settings: Settings
    status: Literal["passed", "rejected", "failed", "traced"]
    # Why the trial was proposed: a baseline's name, or a value from `core.origins`.
    origin: str
    seconds: float = 0.0
    build_s: float | None = None
    load_s: float | None = None
    # Quick timings by launch mode: `plain`, and where they work `graph` and `buckets`.
    screening_ms: dict[str, float] = field(default_factory=dict)
    accuracy: Accuracy | None = None
    failure: str | None = None
    files: dict[str, str] = field(default_factory=dict)
    # The earlier trial that built an identical engine, and whose results this trial copies.
    same_as: int | None = None
    recipe: Recipe = NO_RECIPE
    # Layers for which the builder ignored the tactic that the recipe forced.
    unheeded: tuple[str, ...] = ()
    engine_bytes: int | None = None
    memory_bytes: int | None = None
    # The constraint violation, in words: `--max-engine-size` or `--max-memory` was exceeded.
    excess: str | None = None
    # Nodes that need FP32 and may have got FP16. Such an engine is a baseline, and cannot win.
    unguarded: tuple[str, ...] = ()
    # The gate's error as expected before the build: by simulation, or that of the engine traced.
    predicted_error: float | None = None
    # Of the ONNX file that the builder was given, whose weights are named by their content.
    graph_sha256: str | None = None
    # Whether the engine was built and then could not be loaded, for another reason than memory.
    failed_to_load: bool = False
    # For a packed or a profiled engine: the leader that it was made from, when the search ended.
    finishes: int | None = None

    @property
    def is_accurate(self) -> bool:
        return self.status != "failed" and self.accuracy is not None and self.accuracy.passed

    @property
    def error(self) -> float:
        """The gate's error on the worst output, or infinity if the engine was not judged."""
        return self.accuracy.worst.error if self.accuracy else math.inf

    @property
    def fault(self) -> str:
        """The reason why the trial did not pass, or what a trace has shown."""
        if self.status == "traced":
            return self.recipe.cause
        return self.failure or (self.is_accurate and self.excess) or str(self.accuracy)


@dataclass(frozen=True)
class Baseline:
    trial: int
    settings: Settings
    standing: Standing
    latency_ms: Estimate
    # The winner's speed-up over this baseline.
    speedup: Estimate
    verdict: Verdict


@dataclass(frozen=True)
class Effort:
    budget_s: float | None
    trial_limit: int | None
    spent_s: float
    stopped_by: StopReason
    seed: int
    # The parts of `spent_s` in the library's own builds, and in timed launches.
    building_s: float = 0.0
    timing_s: float = 0.0
    # The time in which slow layers were found, and their forms built and timed.
    forms_s: float = 0.0


@dataclass(frozen=True)
class Outcome:
    """The winner of the race, with its measurements from the confirmation run."""

    trial: int
    # The winner's key in `Race.lanes`.
    lane: str
    # The baseline that won, if nothing beat it.
    baseline: str | None
    settings: Settings
    # The objective's figure, and the median of single launches whatever the objective.
    latency_ms: Estimate
    median_ms: float
    overheads: Overheads
    baselines: dict[str, Baseline]
    # Factors whose product is the speed-up over the default baseline.
    gains: dict[str, float]
    race: Race | None
    confirmation: Race
    # The median at each of the request's served shapes.
    served_ms: tuple[float, ...] = ()
    # Layer profiles by lane: the winner's, and the expert baseline's or else the default's.
    layers: dict[str, tuple[Layer, ...]] = field(default_factory=dict)
    # With these calls, every latency above but the served shapes' is a mean over them.
    traffic: Traffic | None = None
    # What they took as `winner`, as `exported`, and for each baseline.
    calls: dict[str, CallTimes] = field(default_factory=dict)

    @property
    def replayed(self) -> tuple[Call, ...]:
        return self.traffic.calls if self.traffic else ()

    @property
    def buckets(self) -> Buckets | None:
        """Those that `load` uses."""
        return self.traffic.buckets_under(self.settings) if self.traffic else None

    @property
    def packing(self) -> Packing | None:
        """How `load` packs texts, if it does."""
        return self.traffic.packing_under(self.settings) if self.traffic else None


@dataclass(frozen=True)
class Build:
    """How the winner was built, where its settings leave that to tacticopt."""

    # The optimization profiles, in the engine's layout.
    profiles: tuple[dict[str, ShapeRange], ...] = ()
    is_strongly_typed: bool = False
    qdq_form: QdqForm = PLAIN_QDQ
    # True if it has Python plugins, and ran without them: they were compiled into the plan.
    has_python_plugins_inside: bool = False


@dataclass(frozen=True)
class Record:
    created: str
    model: ModelInfo
    model_path: str
    request: Request
    target: Target
    environment: Environment
    engine_file: str
    cache_file: str | None
    plugins: tuple[str, ...]
    outcome: Outcome
    accuracy: Accuracy
    evidence: Evidence
    effort: Effort
    trials: tuple[Trial, ...]
    notices: tuple[str, ...]
    # SHA-256 of every other file in the record's folder.
    files: dict[str, str] = field(default_factory=dict)
    # The winner's figure under a task metric.
    task: TaskFigure | None = None
    # For an 8-bit winner: how its scales were chosen, in words.
    calibration_method: str | None = None
    # None if the reference was not asked.
    dimensions: tuple[Dimension, ...] | None = None
    build: Build = Build()

    @property
    def gates(self) -> dict[str, str]:
        return self.request.gates if self.evidence.gates is None else self.evidence.gates

    @property
    def given_path(self) -> str:
        """The model that a search takes. For a cut, `model_path` is that of the stored part."""
        return self.model.whole.path if self.model.whole else self.model_path

    @property
    def interface(self) -> Interface:
        """The engine's inputs, outputs and shapes. `model` and `request` have the model's."""
        return Interface(self.model, self.request)

    @property
    def winner(self) -> Trial:
        return next(trial for trial in self.trials if trial.number == self.outcome.trial)

    @property
    def cause(self) -> str | None:
        """Why the winner needs its repair, or else why a faster precision was inaccurate."""
        traces = (trial.fault for trial in self.trials if trial.status == "traced")
        return self.winner.recipe.cause or next(traces, None)


def wanders(accuracy: Accuracy | None) -> bool:
    return accuracy is not None and any(each.gate == WANDERING for each in accuracy.outputs)


def export_notice(outcome: Outcome) -> str | None:
    """What an engine with buckets or packing loses without `load`."""
    if not (outcome.buckets or outcome.packing):
        return None
    own, exported = (format_ms(outcome.calls[role].mean_ms) for role in (WINNER, EXPORTED))
    what = "packs texts into fewer rows" if outcome.packing else "pads calls to their buckets"
    return (
        f"Only tacticopt.load {what}. On the search's traffic a call took {own} ms that way, "
        f"and {exported} ms as another runtime makes it."
    )
