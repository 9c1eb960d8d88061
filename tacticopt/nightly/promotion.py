"""Champion/challenger promotion: decides whether a new engine replaces a name's current engine.

A champion that stays is stored under its challenger's key, where the next night looks for it.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from tacticopt.accuracy.gate import gate_of, kept_sets_tolerance
from tacticopt.accuracy.wandering import RepeatGate
from tacticopt.backends.matching import stored_plan
from tacticopt.backends.repeating import CHECKING_S
from tacticopt.core.arrays.saved_sets import SavedSamples, load_sets
from tacticopt.core.records.interface import WORDS
from tacticopt.core.records.knobs import PRECISION
from tacticopt.core.records.recipe import SPLIT_TF32
from tacticopt.core.records.record import Accuracy, Record
from tacticopt.core.records.request import Request
from tacticopt.core.records.timing import Estimate
from tacticopt.measure.race import caveats
from tacticopt.measure.statistics import speedup, verdict
from tacticopt.nightly.manifest import ModelConfig
from tacticopt.nightly.results import VersionScores
from tacticopt.nightly.staleness import Assessment, could_answer, is_held_to_it, passes
from tacticopt.nightly.version_checks import check_drift, check_score, not_compared
from tacticopt.report.summary import format_ratio
from tacticopt.store.entry import CHECK_FILES, Entry, intact_plan
from tacticopt.store.names import Names
from tacticopt.store.store import Slot
from tacticopt.tuning.lifecycle import Search
from tacticopt.tuning.validation.reference import ReferenceCache
from tacticopt.tuning.validation.validator import RepeatCheck
from tacticopt.workers.job_specs import RunJob
from tacticopt.workers.jobs import Jobs

if TYPE_CHECKING:
    from tacticopt.tuning.evaluator import Judged

MOVED = "The name was moved meanwhile by another process, and is left as it is."

_PASSED = "The new engine passed the accuracy gate."
_FULL_PRECISIONS = (None, "fp32", "tf32", SPLIT_TF32)
_LOADS_OF_A_RACE = 32


@dataclass(frozen=True)
class Decision:
    # `kept`: the champion stays, as it is as good. `held`: the challenger is unfit for promotion.
    status: Literal["promoted", "kept", "held"]
    detail: str
    # The challenger against the champion, if they raced.
    speedup: Estimate | None = None
    is_too_slow: bool = False
    # A kept champion's own results under the challenger's request, if that is new to it.
    judged: "Judged | None" = None
    # How far a new model's answers lie from the champion's.
    output_change: float | None = None
    scores: VersionScores | None = None
    # How far below its best the name would score. None: as far as it does.
    score_lost: float | None = None
    notices: tuple[str, ...] = ()

    def held(self, why: str) -> "Decision":
        """Held for a fault of the model, which no further search would mend."""
        detail = f"{self.detail} {why}" if self.status == "held" else why
        return replace(self, status="held", detail=detail, is_too_slow=False)


class PromotionCheck:
    def __init__(
        self, config: ModelConfig, search: Search, found: Assessment, scratch: Callable[[], Path]
    ) -> None:
        self._config = config
        self._search = search
        self._found = found
        # Makes a folder that lasts until the decision is carried out.
        self._scratch = scratch

    def decide(self, challenger: Entry) -> Decision:
        decision = self._by_engine(challenger)
        if decision.status == "kept":
            return decision
        return self._by_score(self._by_drift(decision, challenger), challenger)

    def _by_drift(self, decision: Decision, challenger: Entry) -> Decision:
        earlier = self._found.ancestor
        if earlier and earlier.record.model.sha256 != challenger.record.model.sha256:
            found = check_drift(self._search, earlier, challenger, self._config.max_drift)
        elif self._found.has_unreadable_champion and not earlier:
            found = not_compared(self._config.max_drift)
        else:
            return decision
        notices = (found.notice,) if found.notice else ()
        decision = replace(decision, output_change=found.change, notices=notices)
        if not found.is_too_much:
            return decision
        detail = "`max_drift` holds the new model back. To let it in, raise or remove that key."
        return decision.held(detail)

    def _by_score(self, decision: Decision, challenger: Entry) -> Decision:
        found = self._found
        is_new = found.last and found.last.model_sha256 != challenger.record.model.sha256
        if not (is_new and (found.ancestor or found.has_unreadable_champion)):
            return decision
        check = check_score(self._config, self._search, found, challenger, self._scratch)
        notices = (*decision.notices, *filter(None, [check.notice]))
        decision = replace(decision, scores=check.scores, notices=notices)
        if not check.fault:
            return replace(decision, score_lost=check.scores.below_best if check.scores else None)
        if not self._config.allow_lower_score:
            return decision.held(f"{check.fault} To let it in, set `allow_lower_score = true`.")
        # A loss that the manifest accepts sets the standard for the nights after.
        allowed = f"{check.fault} `allow_lower_score` lets it in."
        return replace(decision, score_lost=0.0, notices=(*notices, allowed))

    def _by_engine(self, challenger: Entry) -> Decision:
        config, naming, champion = self._config, self._found.naming, self._found.champion
        if Names(self._search.store).naming(config.name, naming.target) != naming:
            return Decision("kept", MOVED)
        if naming.withdraws(challenger):
            is_sound = champion and not self._defence(champion, challenger)[0]
            detail = "This very engine was rolled back, so it is not promoted again."
            return Decision("kept" if is_sound else "held", detail)
        if champion and champion.fingerprint == challenger.fingerprint:
            if _is_filed_with(champion, challenger):
                return Decision("kept", "The search found nothing faster.")
            return Decision("promoted", "The engine is the same.")
        decision = self._by_speed(champion, challenger) if champion else None
        if decision and decision.status != "promoted":
            return decision
        is_unproven = challenger.record.evidence.made_up_inputs and not config.allow_made_up_inputs
        if is_unproven and (narrow := _narrowing(challenger.record)):
            return Decision(
                "held",
                f"The winner {narrow}, and was checked only on made-up inputs. Give the model "
                "real `inputs`, or set `allow_made_up_inputs = true`.",
                decision.speedup if decision else None,
            )
        return decision or Decision("promoted", _PASSED)

    def accuracy(self, entry: Entry) -> Accuracy:
        """Run the engine now, and again and again, on the input sets that its entry keeps."""
        record = entry.record
        _, reference = entry.checked_sets()
        plan = stored_plan(entry.folder, record, self._search.task.resolved.plugins)
        functions = self._search.task.resolved.gates.functions
        gate = gate_of(record, record.gates, kept_sets_tolerance(record), functions)
        timeout_s = self._search.budget.timeout_s(record.trials)
        with self._search.workers_for(entry) as (workers, scratch):
            job = RunJob(plan, scratch / "outputs.npz", is_stored=True)
            workers.call(Jobs.run, job, timeout_s)
            samples = SavedSamples(entry.checked_samples())
            accuracy = gate.judge(reference, load_sets(job.outputs), samples)
            check = RepeatCheck(workers, RepeatGate(record.model, record.target), reference)
            return check.run(plan, accuracy, range(len(reference)), CHECKING_S, timeout_s)[0]

    def _defence(self, champion: Entry, challenger: Entry) -> "tuple[str | None, Judged | None]":
        """Why the champion fails the challenger's request, if it does, and any new results."""
        old, new = champion.record, challenger.record
        if old.model.sha256 != new.model.sha256 or not could_answer(old, new.request):
            return "The champion does not fit the options.", None
        if _is_filed_with(champion, challenger):
            # It has passed on every set of this very request.
            accuracy, judged = self.accuracy(champion), None
        else:
            self._search.progress.stage("Judging the champion on all of the inputs")
            judged = rejudge(self._search, champion, self._scratch())
            accuracy = judged.accuracy
        return None if accuracy.passed else f"The champion fails: {accuracy}.", judged

    def _by_speed(self, champion: Entry, challenger: Entry) -> Decision | None:
        """Decide by a race. None if the two engines do different work and cannot be compared."""
        config, old, new = self._config, champion.record, challenger.record
        if old.model.sha256 == new.model.sha256:
            fault, judged = self._defence(champion, challenger)
            if fault:
                return Decision("promoted", f"{_PASSED} {fault}")
            ratio = self._race(champion, challenger)
            figure = f"The challenger raced at {format_ratio(ratio)} of the champion's speed"
            if verdict(ratio, config.min_gain) == "faster":
                return Decision("promoted", f"{figure}.", ratio)
            detail = f"{figure}, and needs {1 + config.min_gain:g}x."
            return Decision("kept", detail, ratio, judged=judged)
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
        # This takes seconds to import, and most nights change nothing.
        from tacticopt.tuning.finals import race_on

        search, record = self._search, challenger.record
        search.progress.stage("Racing the challenger against the champion")
        plans = {
            lane: stored_plan(entry.folder, entry.record, search.task.resolved.plugins)
            for lane, entry in (("champion", champion), ("challenger", challenger))
        }
        timeout_s = search.budget.timeout_s(record.trials) + 10 * race_seconds(record)
        with search.workers_for(challenger) as (workers, _):
            race = race_on(workers, plans, record.outcome.replayed, search.seed, timeout_s)
        return speedup(*(lane.figures for lane in race.lanes.values()))


def _is_filed_with(champion: Entry, challenger: Entry) -> bool:
    return champion.key.id == challenger.key.id and passes(champion.verify_all)


def narrowed_by(request: Request) -> str | None:
    """What the request makes narrower than the model has it. 8-bit pixels lose nothing."""
    inputs = {name: kind.dtype for name, kind in request.input_types.items() if not kind.is_pixels}
    layers = {each.pattern: each.precision for each in request.features.layer_precisions}
    for verb, types in (("gives", request.output_types), ("takes", inputs), ("runs", layers)):
        for name, dtype in types.items():
            if dtype not in _FULL_PRECISIONS:
                return f"{verb} {name!r} in {WORDS.get(dtype, dtype)}"
    return None


def _narrowing(record: Record) -> str | None:
    """Where the engine is narrower than its model, in words."""
    model, precision = record.model, record.outcome.settings.get(PRECISION)
    own = (model.precision, model.quantized, f"{model.quantized}+{model.precision}")
    is_reduced = precision not in (*_FULL_PRECISIONS, *own)
    return f"is {precision}" if is_reduced else narrowed_by(record.request)


def race_seconds(record: Record) -> float:
    """An estimate of the longest race between two engines like this record's."""
    confirmation = record.outcome.confirmation
    timing_s = confirmation.timing_s / (confirmation.loads * len(confirmation.lanes))
    return _LOADS_OF_A_RACE * (timing_s + max(trial.load_s or 0.0 for trial in record.trials))


def refiled(champion: Entry, challenger: Entry, judged: "Judged") -> Entry:
    """The challenger gives the request and the search's effort. All evidence is the champion's."""
    old, new = champion.record, challenger.record
    origin = (
        f"This engine, with its trials and timings, is from a search of {old.created[:10]}. "
        "Its accuracy was judged again for these options."
    )
    record = replace(
        old,
        created=new.created,
        model=new.model,
        model_path=new.model_path,
        request=new.request,
        plugins=new.plugins,
        effort=new.effort,
        dimensions=new.dimensions,
        trials=tuple(
            replace(trial, accuracy=judged.accuracy) if trial == old.winner else trial
            for trial in old.trials
        ),
        accuracy=judged.accuracy,
        evidence=judged.evidence,
        task=judged.final.task,
        notices=(*judged.final.notices, *caveats(old.outcome.confirmation), origin),
    )
    files = [champion.folder / name for name in old.files if name not in CHECK_FILES]
    # The same engine at the same shapes serves as it did.
    shapes = {(repr(each.request.shapes), repr(each.request.served)) for each in (old, new)}
    is_alike = len(shapes) == 1 and old.request.max_memory == new.request.max_memory
    plan = intact_plan(champion.folder) if is_alike else None
    return Slot(challenger.folder.parent).add(record, [*files, *judged.files], plan)


def rejudge(search: Search, entry: Entry, scratch: Path) -> "Judged":
    """The caller holds the lock of the search's key. The engine is of the search's model."""
    from tacticopt.tuning.evaluator import Evaluator

    task, store = search.task, search.store
    references = ReferenceCache(store.slot(task.key), store.slots_of(task.key.model))
    workers = search.workers_in(task.source(scratch))
    try:
        judged = Evaluator(
            workers,
            task.resolved,
            search.store.root,
            scratch,
            references,
            search.budget,
            search.progress,
        ).judge_stored(
            stored_plan(entry.folder, entry.record, task.resolved.plugins),
            entry.record.outcome.replayed,
        )
    finally:
        workers.stop()
    references.trim()
    return judged
