"""Notices and errors about a search's shortfalls, each with its remedy.

These include what quantization would gain, for the user who may choose another tolerance.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from decimal import ROUND_CEILING, Context

from tacticopt.core.errors import NoAccurateEngineError
from tacticopt.core.records.knobs import Capabilities, Value
from tacticopt.core.records.recipe import NO_RECIPE, quantized_type
from tacticopt.core.records.record import REFIT, REPLAY, TRACE, Effort, Outcome, Trial, wanders
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.core.text import counted, format_duration
from tacticopt.measure.race import LOADS
from tacticopt.request.restrictions import QUANTIZED_CONVOLUTIONS
from tacticopt.tuning.budget import expected_trial_s, searched
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.stages.precision_fallback import WORTH_REPAIRING

# Another build of the same recipe has a slightly different error.
_MARGIN = 1.2
_MOST_TRADE_OFFS = 3


def shortfalls(
    space: Space, trials: Sequence[Trial], outcome: Outcome, effort: Effort
) -> Iterator[str]:
    is_replay = effort.stopped_by == "replayed"
    if is_replay:
        is_refit = any((t.number, t.origin) == (outcome.trial, REFIT) for t in trials)
        how = "is a refit of" if is_refit else "replays"
        yield f"This engine {how} the winner for this graph's earlier weights, with no search."
    for trial in (each for each in trials if each.origin == REFIT and each.status != "passed"):
        yield f"The refit did not pass, so the engine was built: {trial.fault}"
    for trial in trials:
        if trial.origin == REPLAY and trial.unheeded:
            yield (
                f"In the replay, {counted(len(trial.unheeded), 'layer')} did not get the stored "
                f"tactic, such as {trial.unheeded[0]!r}. A search with --force chooses anew."
            )
    for name, settings in space.baselines.items():
        if name not in outcome.baselines and not is_replay:
            own = (t for t in trials if (t.settings, t.recipe) == (settings, NO_RECIPE))
            failures = [trial.failure for trial in own if trial.failure]
            why = f"it failed. {failures[-1]}" if failures else "the budget ran out first."
            yield f"There is no {name} baseline to compare with: {why}"
    if nodes := next((trial.unguarded for trial in trials if trial.unguarded), ()):
        yield (
            f"The expert baseline may not win: its plain FP16 flag can spoil "
            f"{counted(len(nodes), 'node')}, such as {nodes[0]!r}, on inputs other than these. "
            "Every other build keeps them in FP32."
        )
    for knob in space.bundled:
        if not knob.is_exact and outcome.settings[knob.name] != knob.default:
            yield (
                f"{knob.name} is an approximation, which passed the accuracy gate. "
                f"To keep the model's own arithmetic, add --set {knob.name}=off."
            )
    if space.needs_buckets and not outcome.buckets:
        yield "The winner has no buckets: they did not run, or did not fit into --max-memory."
    yield from quantization_notices(space, trials, outcome)
    has_searched = any(trial.origin not in space.baselines for trial in searched(trials))
    if effort.budget_s and effort.stopped_by == "budget" and not has_searched:
        enough = effort.spent_s + 10 * expected_trial_s(trials)
        yield (
            f"The budget of {format_duration(effort.budget_s)} was too small to search. "
            "The stored engine is accurate; to look for a faster one, run again with "
            f"--budget {format_duration(10 * math.ceil(enough / 10))}."
        )
    if outcome.confirmation.loads < LOADS:
        yield (
            f"Time allowed {outcome.confirmation.loads} loads of each engine, not {LOADS}, "
            "so the intervals are wide. A larger --budget narrows them."
        )


def no_engine_error(
    space: Space, trials: Sequence[Trial], advice: Callable[[str], str | None]
) -> NoAccurateEngineError:
    """Return the error for a search with no passing engine, with a line for each reason.

    `advice` names the gate that suits an output.
    """
    knob = space.accuracy_knob.name
    reasons = {
        (trial.settings[knob], trial.failure): f"  {knob}={trial.settings[knob]}: {trial.fault}"
        for trial in sorted(trials, key=lambda trial: trial.error, reverse=True)
        if trial.status != "passed" and trial.origin != TRACE
    }
    lines = list(reasons.values())
    allowed = [t for t in trials if t.status == "rejected" and space.allows(t.settings)]
    headline, cure = "Every candidate failed:", "Mend the cause above, then run again with --force."
    if any(trial.is_accurate for trial in allowed):
        headline = "No accurate candidate kept within the limits:"
        cure = "Raise the limit, or allow smaller shapes or a narrower --precision."
    elif allowed and all(wanders(trial.accuracy) for trial in allowed):
        headline = "Every allowed engine is wrong on some of its calls:"
        cure = "The fault is in the kernels. Allow another --precision, or use another TensorRT."
        if sound := [t.settings[knob] for t in trials if t.is_accurate]:
            cure += f" An engine with {knob}={sound[0]} was accurate."
    elif allowed:
        headline = "No allowed candidate was accurate enough:"
        nearest = min(allowed, key=lambda trial: trial.error)
        assert nearest.accuracy
        what = ", ".join([f"{knob}={nearest.settings[knob]}", *nearest.recipe.in_short()])
        lines.append(f"The nearest was trial {nearest.number} ({what}): {nearest.accuracy}.")
        lines += [trial.fault for trial in trials if trial.status == "traced"][:1]
        cure = "Allow a wider --precision, give real --inputs, or choose another --gate."
        if math.isfinite(least := nearest.error):
            cure = " ".join(filter(None, [cure, advice(nearest.accuracy.worst.output)]))
            cure += f" If the error is acceptable, add --tolerance {1.5 * least:.1e}."
    return NoAccurateEngineError("\n".join([headline, *lines]), cure)


def quantization_notices(space: Space, trials: Sequence[Trial], outcome: Outcome) -> Iterator[str]:
    knob = space.accuracy_knob
    winner = next(trial for trial in trials if trial.number == outcome.trial)

    def gain(trial: Trial) -> float:
        return space.contender(winner).screening_ms / space.contender(trial).screening_ms

    def described(trial: Trial) -> str:
        what = ", ".join([f"trial {trial.number}", *trial.recipe.for_accuracy.in_short()])
        return f"({what}) screened at {gain(trial):.2f}x the winner's speed, with {trial.accuracy}"

    for value in (each for each in knob.values if quantized_type(each) in space.offer.quantizable):
        own = [trial for trial in trials if trial.settings[knob.name] == value]
        timed = sorted((trial for trial in own if trial.screening_ms), key=gain, reverse=True)
        ahead = [t for t in timed if not t.is_accurate and gain(t) >= WORTH_REPAIRING]
        for trial in _trade_offs(ahead):
            yield (
                f"A faster {value} engine {described(trial)}. To take it, search again with "
                f"--tolerance {_rounded_up(_MARGIN * trial.error)} --trials 1, "
                "which builds it first and reuses the reference."
            )
        if winner in own or any(_trade_offs(ahead)):
            continue
        if timed:
            is_given_up = not ahead and not any(trial.is_accurate for trial in own)
            verdict = " That is no clear gain, so no more builds went into it." * is_given_up
            yield f"The fastest {value} engine {described(timed[0])}.{verdict}"
        else:
            why = own[-1].fault if own else "the search ended first. Allow more trials or time."
            yield f"There is no {value} engine: {why}"


def nothing_to_quantize(precisions: Sequence[Value], offer: Capabilities, model: ModelInfo) -> str:
    kinds = {
        kind
        for each in precisions
        for kind in offer.quantizable.get(quantized_type(each) or "", ())
    }
    lacks_convolutions = "Conv" in model.operators and "convolution" not in kinds
    return (
        f"Nothing in this model can be quantized to {', '.join(map(str, precisions))}: that takes "
        "layers with constant weights, in a model that ONNX Runtime runs. Matrix products of one "
        "row, or under 16 wide, are too small to gain."
        + f" {QUANTIZED_CONVOLUTIONS}"
        * lacks_convolutions
    )


def _trade_offs(fastest_first: Sequence[Trial]) -> list[Trial]:
    """The Pareto front: each trial that is more accurate than all faster ones."""
    front: list[Trial] = []
    for trial in fastest_first:
        if trial.error < (front[-1].error if front else 1 / _MARGIN):
            front.append(trial)
    return front[:_MOST_TRADE_OFFS]


def _rounded_up(number: float) -> str:
    return f"{float(Context(2, ROUND_CEILING).create_decimal(number)):g}"
