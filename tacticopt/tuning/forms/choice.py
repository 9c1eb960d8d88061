"""Choosing a form for each slow layer of an engine, by timing the layer's forms on a cut-out."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import onnx_ir as ir

from tacticopt.backends.layer_costs import nodes_by_layer, with_costs
from tacticopt.core import version
from tacticopt.core.errors import BackendError
from tacticopt.core.records.knobs import CUDA_GRAPH, PRECISION, Settings
from tacticopt.core.records.profiles import PROFILES
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import Trial
from tacticopt.core.records.timing import Layer
from tacticopt.core.serial import digest
from tacticopt.gpu.limits import Limits
from tacticopt.model.node_names import descendants_of, read_with_node_names, required_types
from tacticopt.rewrites.cutouts import Cutout, Cutter
from tacticopt.rewrites.forms.applying import forms_of, nodes_taken, shaped_model, timed_graph
from tacticopt.rewrites.pipeline import rewritten_graph
from tacticopt.rewrites.registry import REWRITES
from tacticopt.store.form_timings import FormTimes, FormTimings
from tacticopt.tuning.budget import Budget, expected_trial_s
from tacticopt.tuning.candidates import CandidateFiles
from tacticopt.tuning.forms.timing import CutoutTimer, kernel_request
from tacticopt.tuning.strategy.space import Space
from tacticopt.workers.group import WorkerGroup
from tacticopt.workers.job_specs import ProfileJob
from tacticopt.workers.jobs import Jobs

# By node, one form, for all the layers that have one cut-out.
Choice = dict[str, str]

# Like layers are worth builds if together they lose this share of the engine's time.
_SLOW_SHARE = 0.01
# Two loads of one engine may differ by this much, and so may two readings of CUDA's events.
_CLEAR_SHARE, _CLEAR_MS = 0.02, 0.001
_SHORTEST_S, _TRIALS_WORTH = 60.0, 4


@dataclass
class _Alike:
    """The layers that have one cut-out."""

    key: str
    cutout: Cutout
    nodes: list[ir.Node] = field(default_factory=list)
    # Beyond what the GPU's limits explain.
    lost_ms: float = 0.0
    times: FormTimes | None = None

    @property
    def best(self) -> tuple[float, str] | None:
        """The time that the fastest form saves in all of these layers, if it clearly does."""
        if not (self.times and (before := self.times.as_written_ms) and self.times.by_form_ms):
            return None
        ms, form = min((ms, form) for form, ms in self.times.by_form_ms.items())
        is_clear = before - ms >= max(_CLEAR_MS, _CLEAR_SHARE * before)
        return ((before - ms) * len(self.nodes), form) if is_clear else None


class LayerForms:
    def __init__(
        self,
        workers: WorkerGroup,
        candidates: CandidateFiles,
        store: Path,
        budget: Budget,
        progress: Progress,
    ) -> None:
        self._workers, self._candidates, self._source = workers, candidates, workers.source
        self._budget, self._progress = budget, progress
        self._timings = FormTimings(store, workers.facts.target)
        self._offers, self._timed_graph = cache(self._find_offers), cache(self._at_timed_shapes)
        self._choices: dict[object, list[Choice]] = {}
        self._spent_s = 0.0

    def are_offered(self, settings: Settings) -> bool:
        return bool(self._offers(rewritten_graph(self._source, settings)))

    def choices(self, leader: Trial, space: Space, trials: Sequence[Trial]) -> list[Choice]:
        """Those that win, the largest gain first. They are worked out once for each precision."""
        if (precision := leader.settings[PRECISION]) not in self._choices:
            started = self._workers.now()
            self._choices[precision] = []
            try:
                self._choices[precision] = self._choose(leader, space, trials)
            except BackendError as error:
                self._progress.notice(f"No forms are tried for slow layers. {error.cause}")
            self._spent_s += self._workers.now() - started
        return self._choices[precision]

    def take_seconds(self) -> float:
        """The time spent on `choices` since this was last asked."""
        seconds, self._spent_s = self._spent_s, 0.0
        return seconds

    def with_costs(self, layers: Sequence[Layer], trial: Trial) -> tuple[Layer, ...]:
        """The trial's profile, with each layer's least time and its form."""
        limits = Limits.of(self._workers.facts.target, self._workers.environment())
        if not (limits or trial.recipe.forms):
            return tuple(layers)
        graph = self._timed_graph(rewritten_graph(self._source, trial.settings))
        return with_costs(layers, graph, limits, trial.recipe.forms)

    def _choose(self, leader: Trial, space: Space, trials: Sequence[Trial]) -> list[Choice]:
        budget, launch = self._budget, {CUDA_GRAPH: space.has_graphs}
        timeout_s = budget.timeout_s(trials)
        seconds = max(_SHORTEST_S, _TRIALS_WORTH * expected_trial_s(trials))
        end = self._workers.now() + min(seconds, budget.remaining_s(trials) / 2)
        self._progress.stage("Profiling the leader, to find its slow layers")
        plan = self._candidates.plan(
            self._candidates.folder(leader.number), leader.settings | launch
        )
        layers = self._workers.call(Jobs.layers, ProfileJob(plan), timeout_s).layers
        of_whole_models = {PROFILES, *(spec.knob for spec in REWRITES)}
        own = (k.name for k in space.knobs if k.stage == "build" and k.name not in of_whole_models)
        # The target architecture often leads by a tie, which must not decide what can be reused.
        usual = leader.settings | space.exact_bundle
        settings = {name: usual[name] for name in own} | launch
        groups = self._groups(leader, self.with_costs(layers, leader), settings)
        least_ms = _SLOW_SHARE * min(leader.screening_ms.values())
        untimed = [each for each in groups if not each.times and each.lost_ms >= least_ms]
        seats = space.offer.parallel_builds * self._workers.device_count
        timer = CutoutTimer(self._workers, self._candidates, settings, seats, timeout_s)
        for done in range(0, len(untimed), seats):
            if self._workers.now() >= end:
                break
            self._progress.advance("Timing the forms of slow layers", done, len(untimed))
            batch = {each.key: each for each in untimed[done : done + seats]}
            for key, times in timer.time({key: each.cutout for key, each in batch.items()}):
                batch[key].times = times
                self._timings.write(key, times)
        return list(_without_overlaps(groups))

    def _groups(self, leader: Trial, layers: Sequence[Layer], settings: Settings) -> list[_Alike]:
        """The layers that have forms, those that lose the most time first."""
        path, request = rewritten_graph(self._source, leader.settings), self._source.request
        graph, offers, proto = (
            self._timed_graph(path),
            self._offers(path),
            read_with_node_names(path),
        )
        # These have a type of their own, which a cut-out would not give them.
        typed = descendants_of(leader.recipe.fp32_nodes, proto.graph)
        typed.update(required_types(proto.graph, request.features.layer_precisions))
        lost_ms: dict[ir.Node, float] = defaultdict(float)
        # The profiler lengthens each layer. Parallel streams make it seem more than it can be.
        times = [layer.ms for layer in layers if layer.ms] or [0.0]
        excess_ms = max(0, sum(times) - min(leader.screening_ms.values()))
        added_ms = min(excess_ms / len(times), *times)
        for layer, nodes in zip(layers, nodes_by_layer(layers, graph), strict=True):
            for node in (own := [node for node in nodes if node.name in offers]):
                lost_ms[node] += max(0, layer.ms - added_ms - (layer.floor_ms or 0)) / len(own)
        groups: dict[str, _Alike] = {}
        cutter, built_with = Cutter(graph), [settings, kernel_request(request), version.__version__]
        for node in (node for node in graph if node.name in offers and node.name not in typed):
            forms = [form for form in forms_of(node) if form in offers[node.name or ""]]
            if forms and (cutout := cutter.around(node, forms)):
                key = digest([cutout.signature, *built_with])[:32]
                if key not in groups:
                    groups[key] = _Alike(key, cutout, times=self._timings.read(key))
                groups[key].nodes.append(node)
                groups[key].lost_ms += lost_ms[node]
        return sorted(groups.values(), key=lambda group: -group.lost_ms)

    def _find_offers(self, path: Path) -> dict[str, list[str]]:
        """The forms that hold for every shape that the engine takes."""
        graph = shaped_model(path, self._source.request).graph
        return {node.name or "": forms for node in graph if (forms := forms_of(node))}

    def _at_timed_shapes(self, path: Path) -> ir.Graph:
        return timed_graph(path, self._source.request.timed_shapes)


def _without_overlaps(groups: Iterable[_Alike]) -> Iterator[Choice]:
    """A form may replace a neighbour that has forms of its own. The larger gain then has it."""
    taken: set[ir.Node] = set()
    winners = ((best, group) for group in groups if (best := group.best))
    for (_, form), group in sorted(winners, key=lambda pair: -pair[0][0]):
        choice = {}
        for node in group.nodes:
            if taken.isdisjoint(own := nodes_taken(node, form)):
                taken.update(own)
                choice[node.name or ""] = form
        if choice:
            yield choice
