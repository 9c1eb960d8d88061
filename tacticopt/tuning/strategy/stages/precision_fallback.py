"""Mixed precision: the fewest nodes in FP32 with which FP16 or BF16 builds and passes the gate.

The search for nodes to exempt, with one build for each step, serves quantization too.
"""

import math
import re
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.record import DEFAULT, INHERITED, MIXED, REPAIR, Trial, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import SAME_SPEED, History, Proposal

MOST_PROBES = 16
# Exempting nodes costs speed, so a precision must start out at least this far ahead.
WORTH_REPAIRING = 1.03
# A repair of more nodes takes too many builds to shrink, unless it is seen to cost time.
_FEW_NODES = 3
# How a builder words a failure that a node may cause, as against a crash or a timeout.
_REFUSAL = re.compile("cannot parse|could not build")


# Searching for the nodes to exempt from a precision, with one build for each step. A search is
# written as if a build took no time. The first recipe without a trial raises `UntriedError` and
# becomes the proposal. The next call replays the same steps from the history, and gets one step
# further.


class UntriedError(Exception):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe


def trial_to_repair(history: History, precision: Value) -> Trial | None:
    """Prefer the first trial with the exact rewrites, which may remove the nodes at fault."""
    space = history.space
    waiting = (each for each in history.waiting if history.precision_of(each.settings) == precision)
    own = [trial for trial in history.at_precision(precision) if space.is_exact(trial.settings)]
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


def fewest(nodes: Sequence[str], suffices: Callable[[list[str]], bool]) -> list[str]:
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


class Prober:
    """Looks up the trials of one graph at one precision, by their recipes."""

    def __init__(self, history: History, first: Trial) -> None:
        self.first = first
        # The nodes that must be exempt for the precision to build at all.
        self.unbuildable: list[str] = []
        self._settings = history.space.nearest(first.settings)
        graph_of = history.space.graph_of
        siblings = history.at_precision(history.precision_of(first.settings))
        self._trials = [t for t in siblings if graph_of(t.settings) == graph_of(first.settings)]

    def probe(self, recipe: Recipe) -> Trial:
        own = [trial for trial in self._trials if trial.recipe == recipe]
        if not own:
            raise UntriedError(recipe)
        return next((trial for trial in own if trial.status != "failed"), own[0])

    def proposal(self, untried: UntriedError, origin: str) -> Proposal:
        built = (trial.number for trial in reversed(self._trials) if trial.status != "failed")
        return Proposal(self._settings, origin, recipe=untried.recipe, builds_on=next(built, None))

    def make_it_build(self, nodes: list[str], exempt: Callable[[Iterable[str]], Trial]) -> bool:
        """Exempt the nodes that each failure names, or else all, and bisect back to the fewest."""
        trial, suspects = self.first, list[str]()
        while trial.status == "failed":
            rest = set(nodes).difference(suspects)
            wanted = rest.intersection(_named_in(trial.failure or "", nodes)) or rest
            suspects += [node for node in nodes if node in wanted]
            if wanted == rest:
                # With every node exempt it is the engine of a precision that does build.
                break
            trial = exempt(suspects)
        self.unbuildable = fewest(
            suspects, lambda kept: bool(kept) and exempt(kept).status != "failed"
        )
        if len(self.unbuildable) == len(nodes):
            return False
        self.first = exempt(())
        return self.first.status != "failed"


def halves(history: History) -> list[Value]:
    """The allowed precisions that can be mixed with FP32."""
    space = history.space
    mixable = ("fp16", "bf16") if space.offer.mixes_precisions else ()
    return [each for each in space.accuracy_knob.values if each in mixable]


def is_ahead(history: History, trial: Trial, rivals: Iterable[Trial]) -> bool:
    """Whether an inaccurate engine is fast enough to be worth a repair."""
    rival_ms = min(map(history.screening_ms, rivals), default=math.inf)
    return trial.status != "failed" and WORTH_REPAIRING * history.screening_ms(trial) < rival_ms


def is_beyond_repair(history: History) -> bool:
    """Keeping more nodes in FP32 can at best reach the default baseline's accuracy."""
    judged = (t for t in history.trials if t.status != "failed" and not wanders(t.accuracy))
    return any(trial.origin == DEFAULT and not trial.is_accurate for trial in judged)


def range_repair(history: History, analysis: Analysis, trial: Trial) -> Recipe:
    """FP32 for the nodes whose tensors leave FP16's range, as a run on the host shows."""
    is_fp16 = history.precision_of(trial.settings) == "fp16"
    if not (nodes := analysis.beyond_fp16(trial.settings) if is_fp16 else []):
        return NO_RECIPE
    cause = f"The model's values leave FP16's range, first at {nodes[0]!r}."
    return Recipe(tuple(nodes), cause=cause)


@dataclass(frozen=True)
class PrecisionFallback:
    """Bisection: shrinks a repair that costs time, or finds one where tracing has not."""

    # Stop once the probes outnumber the builds that are left for the other stages.
    leaves_half: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        for precision in halves(history):
            probes = [trial for trial in history.at_precision(precision) if trial.origin == MIXED]
            most = min(MOST_PROBES, history.builds_left) if self.leaves_half else MOST_PROBES
            if len(probes) < most and (first := trial_to_repair(history, precision)):
                bisection = _Bisection(history, analysis, first)
                try:
                    bisection.run()
                except UntriedError as untried:
                    yield bisection.proposal(untried, MIXED)


class _Bisection(Prober):
    """Its probes are built on the precision's leader, so that one that passes can take the lead."""

    def __init__(self, history: History, analysis: Analysis, first: Trial) -> None:
        super().__init__(history, first)
        self._history = history
        self._analysis = analysis
        self._precision = history.precision_of(first.settings)
        self._siblings = history.at_precision(self._precision)
        self._cause = ""

    def probe(self, recipe: Recipe) -> Trial:
        own = (t for t in self._siblings if t.origin == MIXED and t.recipe.repair == recipe)
        return next(own, None) or super().probe(recipe)

    def proposal(self, untried: UntriedError, origin: str) -> Proposal:
        proposal = super().proposal(untried, origin)
        if not (leader := self._history.leader_in(self._precision)):
            return proposal
        recipe = replace(proposal.recipe, forms=leader.recipe.forms)
        return replace(proposal, settings=leader.settings, recipe=recipe)

    def run(self) -> None:
        history, settings, name = self._history, self.first.settings, str(self._precision).upper()
        if self.first.status == "failed":
            # BF16 is no faster than an FP16 engine that has passed.
            if self._precision == "bf16" and history.leader_in("fp16"):
                return
            self._cause = f"TensorRT cannot build every node in {name}."
            if not self.make_it_build(self._analysis.float_nodes(settings), self._keeping):
                return
        accurate = [trial for trial in self._siblings if trial.is_accurate]
        repaired = (trial for trial in accurate if trial.recipe.repair != NO_RECIPE)
        if mended := [trial for trial in repaired if trial.origin in (REPAIR, INHERITED)]:
            self._shrink(min(mended, key=history.screening_ms))
        elif not any(t is self.first or t.recipe.repair == NO_RECIPE for t in accurate):
            self._find(name)

    def _find(self, name: str) -> None:
        """Keep the nodes beyond FP16's range in FP32, then bisect."""
        history = self._history
        plain = self._keeping(()) if self.unbuildable else self.probe(NO_RECIPE)
        ranged = range_repair(history, self._analysis, self.first)
        self._cause, doubtful = ranged.cause, ranged.fp32_nodes
        needed: tuple[str, ...] = ()
        if not doubtful or not self._keeping(doubtful).is_accurate:
            if is_beyond_repair(history):
                return
            self._cause = f"{name} is inaccurate unless the nodes that bisection found are FP32."
            needed, every = doubtful, self._analysis.float_nodes(self.first.settings)
            doubtful = tuple(node for node in every if node not in needed)
        trials = (each.trial for each in history.ranking)
        rivals = (t for t in trials if history.precision_of(t.settings) != self._precision)
        if is_ahead(history, plain, rivals):
            fewest(doubtful, lambda nodes: self._keeping([*needed, *nodes]).is_accurate)

    def _shrink(self, mended: Trial) -> None:
        history, whole = self._history, mended.recipe.repair
        plain = Proposal(mended.settings, MIXED, recipe=Recipe(forms=mended.recipe.forms))
        twins = (t for t in self._siblings if t.screening_ms and plain.repeats(t))
        least_ms = min(map(history.screening_ms, twins), default=0.0)
        is_cheap = history.screening_ms(mended) <= SAME_SPEED * least_ms
        is_large = len(whole.fp32_nodes) + len(whole.barriers) > _FEW_NODES
        if (is_cheap and is_large) or history.is_repaired_in_vain(mended):
            return

        def suffices(fp32_nodes: Collection[str], barriers: Collection[str]) -> bool:
            smaller = replace(
                whole,
                fp32_nodes=tuple(node for node in whole.fp32_nodes if node in fp32_nodes),
                barriers=tuple(node for node in whole.barriers if node in barriers),
            )
            return smaller == whole or (smaller != NO_RECIPE and self.probe(smaller).is_accurate)

        kept = fewest(whole.fp32_nodes, lambda nodes: suffices(nodes, whole.barriers))
        fewest(whole.barriers, lambda nodes: suffices(kept, nodes))

    def _keeping(self, nodes: Iterable[str]) -> Trial:
        kept = {*nodes, *self.unbuildable}
        ordered = tuple(
            node for node in self._analysis.float_nodes(self.first.settings) if node in kept
        )
        return self.probe(Recipe(ordered, cause=self._cause if ordered else ""))
