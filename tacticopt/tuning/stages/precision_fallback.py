"""Precision fallback: keep the fewest nodes in FP32, or unquantized, that pass the gate.

Each search below is written as if a build took no time. The first recipe without a trial raises
`_UntriedError` and becomes the proposal. The next call replays the same steps from the history, and
gets one step further.
"""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from tacticopt.core.knobs import PRECISION, Value
from tacticopt.core.origins import LEAVE_OUT, MIXED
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
                latest = next(t for t in reversed(repair.trials) if t.status != "failed")
                settings = space.nearest(first.settings)
                yield Proposal(settings, origin, recipe=untried.recipe, builds_on=latest.number)


def _trial_to_repair(history: History, family: Value) -> Trial | None:
    """Prefer the first trial with the exact rewrites, which may remove the nodes at fault."""
    space = history.space
    waiting = (each for each in history.waiting if history.family_of(each.settings) == family)
    judged = [
        trial
        for trial in history.of_family(family)
        if trial.status != "failed" and space.is_exact(trial.settings)
    ]
    rewritten = [t for t in judged if space.bundle_of(t.settings) == space.exact_bundle]
    if not rewritten and any(space.bundle_of(p.settings) == space.exact_bundle for p in waiting):
        return None
    return next(iter(rewritten or judged), None)


class _Repair:
    def __init__(self, history: History, analysis: Analysis, family: Value, first: Trial) -> None:
        self._history = history
        self._analysis = analysis
        self._family = family
        self._first = first
        bundle_of = history.space.bundle_of
        # The trials of the same graph.
        self.trials = [
            t
            for t in history.of_family(family)
            if bundle_of(t.settings) == bundle_of(first.settings)
        ]

    def keep_in_fp32(self) -> None:
        """Mixed precision: keep the nodes beyond FP16's range in FP32, then bisect.

        A group of nodes is lowered if the gate allows it, and is otherwise split in half.
        """
        # The first trial may have inherited an earlier winner's recipe.
        family = self._history.of_family(self._family)
        unrepaired = (t for t in family if t is self._first or not t.recipe.fp32_nodes)
        if any(trial.is_accurate for trial in unrepaired):
            return
        plain = self._probe(NO_RECIPE)
        suspects = (
            self._analysis.beyond_fp16(self._first.settings) if self._family == "fp16" else []
        )
        needed: list[str] = []
        doubtful = deque([suspects])
        if not suspects or not self._keeping(suspects).is_accurate:
            # Keeping more nodes in FP32 can at best reach the default baseline's accuracy.
            judged = (t for t in self._history.trials if t.status != "failed")
            if any(trial.origin == DEFAULT and not trial.is_accurate for trial in judged):
                return
            needed, cleared = list(suspects), set(suspects)
            doubtful = deque(
                [[n for n in self._analysis.float_nodes(self._first.settings) if n not in cleared]]
            )
        if not self._may_win(plain):
            return
        # Invariant: the gate passes with the needed and the doubtful nodes in FP32.
        while doubtful:
            group = doubtful.popleft()
            if not self._keeping([*needed, *(n for each in doubtful for n in each)]).is_accurate:
                if len(group) > 1:
                    doubtful += group[: len(group) // 2], group[len(group) // 2 :]
                else:
                    needed += group

    def leave_out(self, kind: str) -> None:
        """Partial quantization: exclude nodes for accuracy, then whole kinds of node for speed."""
        kinds = self._history.space.offer.quantizable[kind]
        sites = _noisiest_first(
            self._analysis.calibration(self._first.settings).of_kinds(kinds).sites, kind
        )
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
        kept = set(nodes)
        ordered = tuple(
            node for node in self._analysis.float_nodes(self._first.settings) if node in kept
        )
        return self._probe(Recipe(fp32_nodes=ordered))

    def _leaving(self, nodes: Iterable[str]) -> Trial:
        left_out = set(nodes)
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
