"""Champion/challenger promotion: decides whether a new engine replaces a name's current engine."""

from dataclasses import dataclass
from typing import Literal

from tacticopt.accuracy.recorded import gate_of, kept_sets_tolerance
from tacticopt.backends.stored import stored_plan
from tacticopt.core.knobs import PRECISION
from tacticopt.core.record import Accuracy, Record
from tacticopt.core.samples import SavedSamples
from tacticopt.core.saved_sets import load_sets
from tacticopt.core.timing import Estimate
from tacticopt.measure.race import RacePlan
from tacticopt.measure.statistics import speedup, verdict
from tacticopt.nightly.manifest import ModelConfig
from tacticopt.nightly.staleness import Assessment, could_answer, is_held_to_it, passes
from tacticopt.report.summary import format_ratio
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.tuning.finals import race_on
from tacticopt.tuning.lifecycle import Search
from tacticopt.workers.job_specs import RaceJob, RunJob
from tacticopt.workers.jobs import Jobs

MOVED = "The name was moved meanwhile by another process, and is left as it is."

_FULL_PRECISIONS = (None, "fp32", "tf32")
_LOADS_OF_A_RACE = 32


@dataclass(frozen=True)
class Decision:
    # `kept`: the champion stays, as it is as good. `held`: the challenger is unfit for promotion.
    status: Literal["promoted", "kept", "held"]
    detail: str
    # The challenger against the champion, if they raced.
    speedup: Estimate | None = None
    is_too_slow: bool = False
    # A kept champion's accuracy on the challenger's inputs.
    accuracy: Accuracy | None = None


class PromotionCheck:
    def __init__(self, config: ModelConfig, search: Search, found: Assessment) -> None:
        self._config = config
        self._search = search
        self._found = found

    def decide(self, challenger: Entry) -> Decision:
        config, naming, champion = self._config, self._found.naming, self._found.champion
        if Names(self._search.store).naming(config.name, naming.target) != naming:
            return Decision("kept", MOVED)
        if naming.withdraws(challenger):
            is_sound = champion and self.accuracy(champion, challenger).passed
            detail = "This very engine was rolled back, so it is not promoted again."
            return Decision("kept" if is_sound else "held", detail)
        if champion and champion.fingerprint == challenger.fingerprint:
            if champion.key.id == challenger.key.id and passes(champion.verify_all):
                return Decision("kept", "The search found nothing faster.")
            return Decision("promoted", "The engine is the same.")
        decision = self._by_speed(champion, challenger) if champion else None
        if decision and decision.status != "promoted":
            return decision
        if is_unproven(challenger.record) and not config.allow_made_up_inputs:
            return Decision(
                "held",
                f"The winner is {challenger.record.outcome.settings[PRECISION]}, and was checked "
                "only on made-up inputs. Give the model real `inputs`, or set "
                "`allow_made_up_inputs = true`.",
                decision.speedup if decision else None,
            )
        return decision or Decision("promoted", "The new engine passed the accuracy gate.")

    def accuracy(self, entry: Entry, examples: Entry) -> Accuracy:
        """Run `entry` now, and judge it by the inputs, reference and gate of `examples`."""
        record = examples.record
        _, reference = examples.checked_sets()
        plan = stored_plan(entry.folder, entry.record, self._search.task.resolved.plugins)
        with self._search.workers_for(examples) as (workers, scratch):
            job = RunJob(plan, scratch / "outputs.npz", is_stored=True)
            workers.call(Jobs.run, job, self._search.budget.timeout_s(entry.record.trials))
            outputs = load_sets(job.outputs)
        functions = self._search.task.resolved.gates.functions
        gate = gate_of(record, record.gates, kept_sets_tolerance(record), functions)
        return gate.judge(reference, outputs, SavedSamples(examples.checked_samples()))

    def _by_speed(self, champion: Entry, challenger: Entry) -> Decision | None:
        """Decide by a race. None if the two engines do different work and cannot be compared."""
        config, old, new = self._config, champion.record, challenger.record
        if old.model.sha256 == new.model.sha256:
            if not could_answer(old, new.request):
                return None
            # An 8-bit entry stores only half of its inputs, too few to validate another engine.
            are_new = old.request.inputs_sha256 != new.request.inputs_sha256
            if are_new and new.evidence.calibration_sets:
                return None
            # Nor are its few samples enough for a task metric: there the champion's own figure
            # must hold, which it does only for the very same request.
            is_by_task = new.task is not None or new.evidence.held_out_sets > 0
            if is_by_task and not (old.request == new.request and passes(champion.verify_all)):
                return None
            accuracy = self.accuracy(champion, champion if is_by_task else challenger)
            if not accuracy.passed:
                return None
            ratio = self._race(champion, challenger)
            figure = f"The challenger raced at {format_ratio(ratio)} of the champion's speed"
            if verdict(ratio, config.min_gain) == "faster":
                return Decision("promoted", f"{figure}.", ratio)
            detail = f"{figure}, and needs {1 + config.min_gain:g}x."
            return Decision("kept", detail, ratio, accuracy=accuracy)
        if old.model.graph_sha256 != new.model.graph_sha256:
            return None
        if not is_held_to_it(old, new.request):
            return None
        ratio = self._race(champion, challenger)
        figure = f"The new engine raced at {format_ratio(ratio)} of the previous engine's speed."
        if verdict(ratio, config.max_slowdown) == "slower":
            cure = "If that is acceptable, raise `max_slowdown`."
            return Decision("held", f"{figure} {cure}", ratio, is_too_slow=True)
        return Decision("promoted", figure, ratio)

    def _race(self, champion: Entry, challenger: Entry) -> Estimate:
        search, record = self._search, challenger.record
        search.progress.stage("Racing the challenger against the champion")
        plans = {
            lane: stored_plan(entry.folder, entry.record, search.task.resolved.plugins)
            for lane, entry in (("champion", champion), ("challenger", challenger))
        }
        side_by_side = search.pool.facts.idles_quietly
        plan = RacePlan(record.request.objective, side_by_side=side_by_side, seed=search.seed)
        timeout_s = search.budget.timeout_s(record.trials) + 10 * race_seconds(record)
        with search.workers_for(challenger) as (workers, _):
            race = race_on(workers, RaceJob(plans, plan), timeout_s)
        return speedup(*(lane.figures for lane in race.lanes.values()))


def is_unproven(record: Record) -> bool:
    """Whether the search reduced the precision and validated it only on synthetic inputs."""
    model = record.model
    own = (model.precision, model.quantized, f"{model.quantized}+{model.precision}")
    is_reduced = record.outcome.settings.get(PRECISION) not in (*_FULL_PRECISIONS, *own)
    return is_reduced and record.evidence.made_up_inputs


def race_seconds(record: Record) -> float:
    """An estimate of the longest race between two engines like this record's."""
    confirmation = record.outcome.confirmation
    timing_s = confirmation.timing_s / (confirmation.loads * len(confirmation.lanes))
    return _LOADS_OF_A_RACE * (timing_s + max(trial.load_s or 0.0 for trial in record.trials))
