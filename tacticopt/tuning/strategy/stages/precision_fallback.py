"""Mixed precision: the fewest nodes in FP32 with which FP16 or BF16 builds and passes the gate.

The search for nodes to exempt, with one build for each step, serves quantization too.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from tacticopt.core.records.knobs import Value
from tacticopt.core.records.recipe import NO_RECIPE, Recipe
from tacticopt.core.records.record import DEFAULT, INHERITED, MIXED, Trial, wanders
from tacticopt.tuning.strategy.analysis import Analysis
from tacticopt.tuning.strategy.proposal import History, Proposal

MOST_PROBES = 16
# Exempting nodes costs speed, so a precision must start out at least this far ahead.
WORTH_REPAIRING = 1.03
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


@dataclass(frozen=True)
class PrecisionFallback:
    """Proposes the next probe for each allowed precision that has been tried and needs one."""

    # Stop once the probes outnumber the builds that are left for the other stages.
    leaves_half: bool = False

    def propose(self, history: History, analysis: Analysis) -> Iterator[Proposal]:
        space = history.space
        precisions = space.accuracy_knob.values if space.offer.mixes_precisions else ()
        for precision in (each for each in precisions if each in ("fp16", "bf16")):
            probes = [trial for trial in history.at_precision(precision) if trial.origin == MIXED]
            most = min(MOST_PROBES, history.builds_left) if self.leaves_half else MOST_PROBES
            if len(probes) < most and (first := trial_to_repair(history, precision)):
                repair = _Repair(history, analysis, first)
                try:
                    repair.keep_in_fp32()
                except UntriedError as untried:
                    yield repair.proposal(untried, MIXED)


class _Repair(Prober):
    def __init__(self, history: History, analysis: Analysis, first: Trial) -> None:
        super().__init__(history, first)
        self._history = history
        self._analysis = analysis
        self._precision = history.precision_of(first.settings)

    def keep_in_fp32(self) -> None:
        """Mixed precision: keep the nodes beyond FP16's range in FP32, then bisect."""
        history, settings = self._history, self.first.settings
        if self.first.status == "failed":
            # BF16 is no faster than an FP16 engine that has passed.
            passed = {history.precision_of(each.trial.settings) for each in history.ranking}
            if self._precision == "bf16" and "fp16" in passed:
                return
            if not self.make_it_build(self._analysis.float_nodes(settings), self._keeping):
                return
        # The first trial may have inherited an earlier winner's recipe.
        precision = history.at_precision(self._precision)
        unrepaired = (t for t in precision if t is self.first or not t.recipe.fp32_nodes)
        if any(trial.is_accurate for trial in unrepaired):
            return
        plain = self._keeping(()) if self.unbuildable else self.probe(NO_RECIPE)
        doubtful = self._analysis.beyond_fp16(settings) if self._precision == "fp16" else []
        needed: list[str] = []
        if not doubtful or not self._keeping(doubtful).is_accurate:
            # Keeping more nodes in FP32 can at best reach the default baseline's accuracy.
            judged = (t for t in history.trials if t.status != "failed" and not wanders(t.accuracy))
            if any(trial.origin == DEFAULT and not trial.is_accurate for trial in judged):
                return
            needed, cleared = doubtful, set(doubtful)
            doubtful = [n for n in self._analysis.float_nodes(settings) if n not in cleared]
        if self._may_win(plain):
            fewest(doubtful, lambda nodes: self._keeping([*needed, *nodes]).is_accurate)

    def _may_win(self, trial: Trial) -> bool:
        history = self._history
        others = (
            c for c in history.ranking if history.precision_of(c.trial.settings) != self._precision
        )
        rival = next(others, None)
        if trial.status == "failed":
            return False
        return rival is None or WORTH_REPAIRING * history.screening_ms(trial) < rival.screening_ms

    def _keeping(self, nodes: Iterable[str]) -> Trial:
        kept = {*nodes, *self.unbuildable}
        ordered = tuple(
            node for node in self._analysis.float_nodes(self.first.settings) if node in kept
        )
        return self.probe(Recipe(fp32_nodes=ordered))
