"""Quantized engines: leave out the nodes that simulation finds to harm most, then gain speed.

An accurate engine may be faster with fewer kinds of node quantized, or in another Q/DQ form.

Only an engine that is clearly ahead is repaired, and only a recipe that is predicted to pass and to
stay ahead gets a build.
"""

import math
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from tacticopt.core.records.knobs import PRECISION, Value
from tacticopt.core.records.recipe import NO_RECIPE, Recipe, float_type, quantized_type
from tacticopt.core.records.record import LEAVE_OUT, MIXED, OPENING, Trial
from tacticopt.quantization.sites import saving_of
from tacticopt.tuning.strategy.analysis import Analysis, QuantizationAnalysis
from tacticopt.tuning.strategy.proposal import History, Proposal
from tacticopt.tuning.strategy.stages.precision_fallback import (
    MOST_PROBES,
    WORTH_REPAIRING,
    PrecisionFallback,
    Prober,
    UntriedError,
    trial_to_repair,
)

# The share of the tolerance to aim at, since a prediction is not exact.
_AIM = 0.9
# After one repair has missed, another goes before the float stages only for such a gain.
_LARGE_GAIN = 1.1

# Often slower in 8 bits: thin layers cannot fill a tensor core, and the others may not fuse.
_DOUBTFUL_KINDS = ("stem", "depthwise", "product", "residual")
_HOPELESSLY_SLOW = 1.25


@dataclass(frozen=True)
class PartialQuantization:
    only_if_promising: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        for precision in quantized_precisions(history):
            probes = sum(trial.origin == LEAVE_OUT for trial in history.at_precision(precision))
            is_busy = any(
                history.precision_of(each.settings) == precision for each in history.waiting
            )
            if (
                is_busy
                or probes >= MOST_PROBES
                or not (first := trial_to_repair(history, precision))
            ):
                continue
            if self.only_if_promising and not _are_floats_settled(history, analysis):
                continue
            start = _Start(history, analysis.quantization, first)
            try:
                start.build()
            except UntriedError as untried:
                yield start.proposal(untried, LEAVE_OUT)
            else:
                least_gain = _LARGE_GAIN if self.only_if_promising and probes else WORTH_REPAIRING
                yield from _repairs(history, analysis.quantization, precision, least_gain)


def quantized_precisions(history: History) -> list[Value]:
    space = history.space
    return [v for v in space.accuracy_knob.values if quantized_type(v) in space.offer.quantizable]


def left_out_by(recipe: Recipe) -> set[str]:
    return {*recipe.unquantized, *recipe.fp32_nodes}


def leaving_out(analysis: QuantizationAnalysis, trial: Trial, nodes: Collection[str]) -> Recipe:
    """The trial's recipe with more nodes left out. They are listed in the graph's order."""
    wanted, sites = {*trial.recipe.unquantized, *nodes}, analysis.calibration(trial.settings).sites
    ordered = [site.node for site in sites if site.node in wanted]
    # An inherited recipe may name nodes of another rewritten graph.
    unquantized = tuple(dict.fromkeys([*ordered, *sorted(wanted)]))
    return replace(trial.recipe.for_accuracy, unquantized=unquantized)


def _are_floats_settled(history: History, analysis: Analysis) -> bool:
    """Whether it is known which nodes need FP32 between the 8-bit layers."""
    is_mixing = any(each.origin == MIXED for each in history.waiting)
    return not (is_mixing or any(PrecisionFallback(leaves_half=True).propose(history, analysis)))


def _float_repair(history: History, precision: Value) -> Recipe:
    """What the FP16 engine needed is also needed between 8-bit layers."""
    floats = float_type(precision)
    return history.recipe_for({PRECISION: floats}).repair if floats else NO_RECIPE


def _rival_ms(history: History) -> float:
    # An approximation is tried on top of a precision, so it is no reason to give that up.
    exact = (each for each in history.ranking if history.space.is_exact(each.trial.settings))
    return next((each.screening_ms for each in exact), math.inf)


class _Start(Prober):
    """Gets an engine with every node quantized that can be."""

    def __init__(self, history: History, analysis: QuantizationAnalysis, first: Trial) -> None:
        super().__init__(history, first)
        self._history, self._analysis = history, analysis
        self._repair = _float_repair(history, history.precision_of(first.settings))

    def build(self) -> None:
        if self.first.status == "failed":
            sites = self._analysis.calibration(self.first.settings).sites
            self.make_it_build([*dict.fromkeys(site.node for site in sites)], self._leaving)
        elif not self.first.is_accurate:
            # The first trial may lack the FP32 nodes, or have an earlier winner's recipe.
            is_ahead = WORTH_REPAIRING * self._history.screening_ms(self.first) <= _rival_ms(
                self._history
            )
            if is_ahead or self.first.recipe.unquantized:
                self._leaving(())

    def _leaving(self, nodes: Iterable[str]) -> Trial:
        plain = replace(self.first, recipe=self._repair)
        return self.probe(leaving_out(self._analysis, plain, {*nodes, *self.unbuildable}))


def _repairs(
    history: History, analysis: QuantizationAnalysis, precision: Value, least_gain: float
) -> Iterator[Proposal]:
    space, limit_ms = history.space, _rival_ms(history) / least_gain
    exact = [
        t for t in history.at_precision(precision) if t.screening_ms and space.is_exact(t.settings)
    ]
    exact = [trial for trial in exact if trial.recipe.repair == _float_repair(history, precision)]
    missed = [t for t in exact if not t.is_accurate and math.isfinite(t.error)]
    base = min(missed, key=history.screening_ms, default=None)
    if base is None or history.screening_ms(base) > limit_ms:
        return
    alike = [t for t in exact if space.graph_of(t.settings) == space.graph_of(base.settings)]
    forecast = _Forecast(history, analysis, base, alike)
    groups = analysis.most_harmful_first(base.settings)

    def recipe(count: int) -> Recipe:
        return leaving_out(analysis, base, {node for each in groups[:count] for node in each.nodes})

    # Simulating takes time, so the recipes that would be too slow anyway are dropped first.
    recipes = [each for each in map(recipe, range(1, len(groups))) if forecast.ms(each) <= limit_ms]
    if not recipes or not forecast.passes(recipes[-1]):
        return
    chosen = recipes[bisect_left(recipes, True, hi=len(recipes) - 1, key=forecast.passes)]
    settings, error = space.nearest(base.settings), forecast.error(chosen)
    proposal = Proposal(settings, LEAVE_OUT, None, chosen, alike[-1].number, error)
    if not any(map(proposal.repeats, history.trials)):
        yield proposal


class _Forecast:
    """A recipe's time and error, interpolated between the engines that have been measured.

    The simulation gives the noise on a few sets. The engines show what the gate makes of such noise
    on all sets, whatever its metric.
    """

    def __init__(
        self, history: History, analysis: QuantizationAnalysis, base: Trial, alike: list[Trial]
    ) -> None:
        self._analysis, self._settings = analysis, base.settings
        timed = (trial for trial in history.trials if trial.screening_ms)
        floats = [t for t in timed if not quantized_type(history.precision_of(t.settings))]
        own_type = float_type(history.precision_of(base.settings))
        twins = [t for t in floats if history.precision_of(t.settings) == own_type]
        twins = [trial for trial in twins if trial.recipe.fp32_nodes == base.recipe.fp32_nodes]
        float_ms = min(
            map(history.screening_ms, twins or floats), default=history.screening_ms(base)
        )
        times = [(self._saving(trial.recipe), history.screening_ms(trial)) for trial in alike]
        self._savings, self._times = np.array(sorted([(0.0, float_ms), *times])).T
        floor = min((trial.error for trial in twins), default=0.0)
        measured = sorted((self._noise(trial.recipe), trial.error) for trial in alike)
        self._noises, errors = np.array([(0.0, floor), *measured]).T
        # More noise is never predicted to do better, even if it has by chance.
        self._errors = np.maximum.accumulate(errors)
        tolerance = history.space.request.tolerance
        self._aim = min(tolerance, max(_AIM * tolerance, (floor + tolerance) / 2))

    def ms(self, recipe: Recipe) -> float:
        if not (saving := self._saving(recipe)):
            return math.inf
        return float(np.interp(saving, self._savings, self._times))

    def error(self, recipe: Recipe) -> float:
        if not np.isfinite([noise := self._noise(recipe), *self._noises]).all():
            return math.inf
        # The errors of the floats and of the 8 bits are independent, and add up as squares.
        return math.sqrt(np.interp(noise**2, self._noises**2, self._errors**2))

    def passes(self, recipe: Recipe) -> bool:
        return self.error(recipe) <= self._aim

    def _saving(self, recipe: Recipe) -> float:
        return saving_of(self._analysis.calibration(self._settings).without(left_out_by(recipe)))

    def _noise(self, recipe: Recipe) -> float:
        return self._analysis.simulated_error(self._settings, left_out_by(recipe))


@dataclass(frozen=True)
class QuantizedForms:
    only_if_leading: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        exact = [c for c in history.ranking if history.space.is_exact(c.trial.settings)]
        for precision in quantized_precisions(history):
            own = (
                c for c in history.ranking if history.precision_of(c.trial.settings) == precision
            )
            is_busy = any(
                history.precision_of(each.settings) == precision for each in history.waiting
            )
            if is_busy or not (best := next(own, None)):
                continue
            slack = 1.0 if self.only_if_leading else _HOPELESSLY_SLOW
            if best.screening_ms <= slack * (exact or history.ranking)[0].screening_ms:
                yield from _other_forms(history, analysis.quantization, best.trial)
                yield from _fewer_kinds(history, analysis.quantization, best.trial)


def _other_forms(
    history: History, analysis: QuantizationAnalysis, base: Trial
) -> Iterator[Proposal]:
    """The leader's approximations, and each untried 8-bit form that is predicted to pass."""
    space, leader = history.space, history.best_settings
    tried = [trial.settings for trial in history.at_precision(history.precision_of(base.settings))]
    settings, recipe = space.nearest(base.settings), base.recipe.for_accuracy
    approximations = {knob.name: leader[knob.name] for knob in space.bundled if not knob.is_exact}
    if not any(approximations.items() <= each.items() for each in tried):
        yield Proposal(settings | approximations, OPENING, recipe=recipe)
    assert base.accuracy
    for knob in (knob for knob in space.knobs if knob.needs_quantization):
        for value in (v for v in knob.values if all(each[knob.name] != v for each in tried)):
            changed = settings | {knob.name: value}
            before, after = (
                analysis.simulated_error(each, left_out_by(recipe)) for each in (settings, changed)
            )
            # The same error means the same graph: the knob found nothing to change.
            if before > 0 and after != before:
                error = base.accuracy.worst.error * after / before
                if error <= base.accuracy.tolerance:
                    yield Proposal(changed, OPENING, recipe=recipe, predicted_error=error)


def _fewer_kinds(
    history: History, analysis: QuantizationAnalysis, base: Trial
) -> Iterator[Proposal]:
    calibration = analysis.calibration(base.settings)
    siblings = history.at_precision(history.precision_of(base.settings))
    remaining = [calibration.without(left_out_by(trial.recipe)) for trial in siblings]
    for kind in _DOUBTFUL_KINDS:
        if all(any(site.kind == kind for site in sites) for sites in remaining):
            nodes = {site.node for site in calibration.sites if site.kind == kind}
            recipe = leaving_out(analysis, base, nodes)
            if calibration.without(left_out_by(recipe)):
                settings = history.space.nearest(base.settings)
                yield Proposal(settings, LEAVE_OUT, recipe=recipe, builds_on=base.number)
