"""Precision fallback: the fewest nodes in FP32, or unquantized, that build and pass the gate.

Each search below is written as if a build took no time. The first recipe without a trial raises
`_UntriedError` and becomes the proposal. The next call replays the same steps from the history, and
gets one step further.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tacticopt.core.knobs import PRECISION, Value
from tacticopt.core.origins import INHERITED, LEAVE_OUT, MIXED
from tacticopt.core.recipe import NO_RECIPE, Calibration, Recipe, Site, eight_bit_type, float_type
from tacticopt.core.record import DEFAULT, Trial
from tacticopt.tuning.analysis import Analysis
from tacticopt.tuning.proposal import History, Proposal

_MOST_PROBES = 16
# Exempting nodes costs speed, so a precision must start out at least this far ahead.
_WORTH_REPAIRING = 1.03
_CLEAR_GAIN = 1.01
_GALLOP = 4
# An unquantized node among 8-bit convolutions needs its input in floats. Each element costs the
# 8-bit saving of about this many multiplications: a rough estimate, from ResNet-50 on an H100.
_WORK_OF_CONVERTING = 1000
# Often slower in 8 bits: thin layers cannot fill a tensor core, and the others may not fuse.
_DOUBTFUL_KINDS = ("stem", "depthwise", "product", "residual")
# How a builder words a failure that a node may cause, as against a crash or a timeout.
_REFUSAL = re.compile("cannot parse|could not build")


class _UntriedError(Exception):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


@dataclass(frozen=True)
class PrecisionFallback:
    """Proposes the next probe for each allowed precision that has been tried and needs one."""

    # Stop once the probes outnumber the builds that are left for the other stages.
    leaves_half: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        for family in space.accuracy_knob.values:
            probes = [t for t in history.of_family(family) if t.origin in (MIXED, LEAVE_OUT)]
            most = min(_MOST_PROBES, history.builds_left) if self.leaves_half else _MOST_PROBES
            if len(probes) >= most or not (first := _trial_to_repair(history, family)):
                continue
            repair, origin = _Repair(history, analysis, family, first), MIXED
            try:
                if (kind := eight_bit_type(family)) in space.offer.quantizable:
                    origin = LEAVE_OUT
                    repair.leave_out(kind)
                elif family in ("fp16", "bf16") and space.offer.mixes_precisions:
                    repair.keep_in_fp32()
            except _UntriedError as untried:
                built = (t.number for t in reversed(repair.trials) if t.status != "failed")
                settings = space.nearest(first.settings)
                yield Proposal(settings, origin, recipe=untried.recipe, builds_on=next(built, None))


def _trial_to_repair(history: History, family: Value) -> Trial | None:
    """Prefer the first trial with the exact rewrites, which may remove the nodes at fault."""
    space = history.space
    waiting = (each for each in history.waiting if history.family_of(each.settings) == family)
    own = [trial for trial in history.of_family(family) if space.is_exact(trial.settings)]
    usable = [trial for trial in own if trial.status != "failed"]
    refused = [trial for trial in own if _REFUSAL.search(trial.failure or "")]
    builds_unaided = any(
        t.origin == INHERITED or not t.recipe.for_accuracy.in_short() for t in usable
    )
    # A model that builds at no precision has another fault.
    if refused and not builds_unaided and any(t.status != "failed" for t in history.trials):
        usable = refused
    rewritten = [t for t in usable if space.bundle_of(t.settings) == space.exact_bundle]
    if not rewritten and any(space.bundle_of(p.settings) == space.exact_bundle for p in waiting):
        return None
    return next(iter(rewritten or usable), None)


def _fewest(nodes: Sequence[str], suffices: Callable[[list[str]], bool]) -> list[str]:
    """Bisection: a group is dropped if the rest suffices, and is otherwise split in half."""
    needed: list[str] = []
    doubtful = deque([list(nodes)])
    # Invariant: the needed and the doubtful nodes together suffice.
    while doubtful:
        group = doubtful.popleft()
        if not suffices([*needed, *(node for each in doubtful for node in each)]):
            if len(group) > 1:
                doubtful += group[: len(group) // 2], group[len(group) // 2 :]
            else:
                needed += group
    return needed


def _named_in(message: str, nodes: Sequence[str]) -> list[str]:
    """The nodes that a failure names. TensorRT names fused ones as `first...last`."""
    present = (at for at, node in enumerate(nodes) if node in message)
    named = [at for at in present if re.search(rf"(?<![\w/]){re.escape(nodes[at])}(?!\w)", message)]
    if named and "..." in message:
        return list(nodes[named[0] : named[-1] + 1])
    return [nodes[at] for at in named]


class _Repair:
    def __init__(self, history: History, analysis: Analysis, family: Value, first: Trial) -> None:
        self._history = history
        self._analysis = analysis
        self._family = family
        self._first = first
        # The nodes that must be exempt for the precision to build at all.
        self._unbuildable: list[str] = []
        bundle_of = history.space.bundle_of
        # The trials of the same graph.
        self.trials = [
            t
            for t in history.of_family(family)
            if bundle_of(t.settings) == bundle_of(first.settings)
        ]

    def keep_in_fp32(self) -> None:
        """Mixed precision: keep the nodes beyond FP16's range in FP32, then bisect."""
        history, settings = self._history, self._first.settings
        if self._first.status == "failed":
            # BF16 is no faster than an FP16 engine that has passed.
            passed = {history.family_of(each.trial.settings) for each in history.ranking}
            if self._family == "bf16" and "fp16" in passed:
                return
            if not self._make_it_build(self._analysis.float_nodes(settings), self._keeping):
                return
        # The first trial may have inherited an earlier winner's recipe.
        family = history.of_family(self._family)
        unrepaired = (t for t in family if t is self._first or not t.recipe.fp32_nodes)
        if any(trial.is_accurate for trial in unrepaired):
            return
        plain = self._keeping(()) if self._unbuildable else self._probe(NO_RECIPE)
        doubtful = self._analysis.beyond_fp16(settings) if self._family == "fp16" else []
        needed: list[str] = []
        if not doubtful or not self._keeping(doubtful).is_accurate:
            # Keeping more nodes in FP32 can at best reach the default baseline's accuracy.
            judged = (t for t in history.trials if t.status != "failed")
            if any(trial.origin == DEFAULT and not trial.is_accurate for trial in judged):
                return
            needed, cleared = doubtful, set(doubtful)
            doubtful = [n for n in self._analysis.float_nodes(settings) if n not in cleared]
        if self._may_win(plain):
            _fewest(doubtful, lambda nodes: self._keeping([*needed, *nodes]).is_accurate)

    def _make_it_build(self, nodes: list[str], exempt: Callable[[Iterable[str]], Trial]) -> bool:
        """Exempt the nodes that each failure names, or else all, and bisect back to the fewest."""
        trial, suspects = self._first, list[str]()
        while trial.status == "failed":
            rest = set(nodes).difference(suspects)
            wanted = rest.intersection(_named_in(trial.failure or "", nodes)) or rest
            suspects += [node for node in nodes if node in wanted]
            if wanted == rest:
                # With every node exempt it is the engine of a precision that does build.
                break
            trial = exempt(suspects)
        self._unbuildable = _fewest(
            suspects, lambda kept: bool(kept) and exempt(kept).status != "failed"
        )
        if len(self._unbuildable) == len(nodes):
            return False
        self._first = exempt(())
        return self._first.status != "failed"

    def leave_out(self, kind: str) -> None:
        """Partial quantization: exclude nodes for accuracy, then whole kinds of node for speed."""
        kinds = self._history.space.offer.quantizable[kind]
        sites = _noisiest_first(
            self._analysis.calibration(self._first.settings).of_kinds(kinds).sites, kind
        )
        if self._first.status == "failed":
            in_order = self._analysis.calibration(self._first.settings).of_kinds(kinds).sites
            if not self._make_it_build([site.node for site in in_order], self._leaving):
                return
            sites = Calibration(tuple(sites)).without(self._unbuildable)
        best = self._first if self._first.is_accurate else self._fewest_left_out(sites)
        if best is None:
            return
        for doubtful in _DOUBTFUL_KINDS:
            own = {site.node for site in sites if site.kind == doubtful}
            nodes = own.union(best.recipe.unquantized)
            if Calibration(tuple(sites)).without(nodes):
                trial = self._leaving(nodes)
                if trial.is_accurate and _CLEAR_GAIN * self._ms(trial) < self._ms(best):
                    best = trial

    def _fewest_left_out(self, sites: Sequence[Site]) -> Trial | None:
        """Exclude exponentially more of the first sites until the gate passes, then bisect."""

        def without(count: int) -> Trial:
            return self._leaving(site.node for site in sites[:count])

        # One site must stay in 8 bits, and a residual cannot without its convolution.
        most = max((index for index, site in enumerate(sites) if not site.partner), default=0)
        too_few, count = 0, 0
        while not (trial := without(count)).is_accurate:
            if count >= most or not self._may_win(trial):
                return None
            too_few, count = count, min(max(1, _GALLOP * count), most)
        while count - too_few > max(1, count // _GALLOP):
            middle = (too_few + count) // 2
            too_few, count = (too_few, middle) if without(middle).is_accurate else (middle, count)
        return without(count)

    def _may_win(self, trial: Trial) -> bool:
        history = self._history
        others = (c for c in history.ranking if history.family_of(c.trial.settings) != self._family)
        rival = next(others, None)
        if trial.status == "failed":
            return False
        return rival is None or _WORTH_REPAIRING * self._ms(trial) < rival.screening_ms

    def _ms(self, trial: Trial) -> float:
        return self._history.screening_ms(trial)

    def _keeping(self, nodes: Iterable[str]) -> Trial:
        kept = {*nodes, *self._unbuildable}
        ordered = tuple(
            node for node in self._analysis.float_nodes(self._first.settings) if node in kept
        )
        return self._probe(Recipe(fp32_nodes=ordered))

    def _leaving(self, nodes: Iterable[str]) -> Trial:
        left_out = {*nodes, *self._unbuildable}
        sites = self._analysis.calibration(self._first.settings).sites
        ordered = tuple(site.node for site in sites if site.node in left_out)
        # Nodes that needed FP32 in the FP16 engine also need FP32 between 8-bit layers.
        floats = float_type(self._family)
        kept = self._history.recipe_for({PRECISION: floats}).fp32_nodes if floats else ()
        return self._probe(Recipe(kept, ordered))

    def _probe(self, recipe: Recipe) -> Trial:
        own = [trial for trial in self.trials if trial.recipe == recipe]
        if not own:
            raise _UntriedError(recipe)
        return next((trial for trial in own if trial.status != "failed"), own[0])


def _noisiest_first(sites: Sequence[Site], kind: str) -> list[Site]:
    """Sort sites by quantization noise per unit of time saved, highest first."""
    work = {site.node: site.work for site in sites}
    # A residual goes with its convolution.
    residuals = {site.partner: site.size for site in sites if site.partner}

    def saving(site: Site) -> float:
        # The input of a stem convolution or a matrix product is in floats anyway.
        converted = 0.0 if site.kind in ("stem", "product") else site.size
        converted += residuals.get(site.node, 0.0)
        return max(1.0, work.get(site.partner or site.node, 0) + _WORK_OF_CONVERTING * converted)

    return sorted(sites, key=lambda site: -site.noise[kind] / saving(site))
