"""What 8 bits would gain and at what accuracy, for the user who may choose another tolerance."""

from collections.abc import Iterator, Sequence
from decimal import ROUND_CEILING, Context

from tacticopt.core.records.knobs import Offer, Value
from tacticopt.core.records.recipe import eight_bit_type
from tacticopt.core.records.record import Outcome, Trial
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.request.restrictions import QUANTIZED_CONVOLUTIONS
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.stages.probing import WORTH_REPAIRING

# Another build of the same recipe has a slightly different error.
_MARGIN = 1.2
_MOST_TRADE_OFFS = 3


def eight_bit_notices(space: Space, trials: Sequence[Trial], outcome: Outcome) -> Iterator[str]:
    knob = space.accuracy_knob
    winner = next(trial for trial in trials if trial.number == outcome.trial)

    def gain(trial: Trial) -> float:
        return space.contender(winner).screening_ms / space.contender(trial).screening_ms

    def described(trial: Trial) -> str:
        what = ", ".join([f"trial {trial.number}", *trial.recipe.for_accuracy.in_short()])
        return f"({what}) screened at {gain(trial):.2f}x the winner's speed, with {trial.accuracy}"

    for value in (each for each in knob.values if eight_bit_type(each) in space.offer.quantizable):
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


def nothing_to_quantize(precisions: Sequence[Value], offer: Offer, model: ModelInfo) -> str:
    kinds = {
        kind
        for each in precisions
        for kind in offer.quantizable.get(eight_bit_type(each) or "", ())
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
