"""The leader's last builds: its packed twin, or else profiles of their own for its buckets.

Either would make every later build slower, so they come when the search has ended. The stages
never see them, and the race decides whether they stay.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path

from tacticopt.core.errors import BackendError, InputError
from tacticopt.core.records.buckets import Buckets
from tacticopt.core.records.knobs import BUCKET_PROFILES, PACKING
from tacticopt.core.records.packing import packed_file
from tacticopt.core.records.record import PACKED, PROFILED, Trial
from tacticopt.core.records.tensors import Shape
from tacticopt.core.records.traffic import Call
from tacticopt.data.traffic import Key, key_of
from tacticopt.tuning.budget import expected_trial_s, searched
from tacticopt.tuning.evaluator import Evaluator
from tacticopt.tuning.packing import PackedTraffic
from tacticopt.tuning.strategy.proposal import Proposal
from tacticopt.tuning.strategy.space import Space
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.tuning.study import Study
from tacticopt.tuning.traffic import most_graphs

# Texts that still need this share of their rows gain less than the moves cost.
_FULLEST = 0.9
# A build with profiles that nobody asked for takes at most this share of what the limits allow.
_LARGEST_SHARE = 0.35
# A profile takes a trial's time where TensorRT times tactics for it, and this share elsewhere.
_PROFILE_WITHOUT_TIMING = 0.4
_WITHOUT_PACKING = "Leave out --set packing=on."


class Finishing:
    def __init__(
        self, evaluator: Evaluator, space: Space, study: Study, warm_start: WarmStart
    ) -> None:
        self._evaluator, self._space, self._study = evaluator, space, study
        self._budget, self._warm_start = evaluator.budget, warm_start

    def check(self) -> None:
        """Refuse what was asked for and cannot be, before any time goes into builds."""
        if self._space.needs_packing and self._objection:
            raise InputError(
                f"This model cannot be packed, since {self._objection}.", _WITHOUT_PACKING
            )

    def leader(self, trials: Sequence[Trial]) -> Trial | None:
        return next((each.trial for each in self._space.ranking(searched(trials))), None)

    def reserve_s(self, trials: Sequence[Trial]) -> float:
        """The time to hold back from trials, once there has been one."""
        if not (trial_s := expected_trial_s(trials)):
            return 0.0
        if self._packs:
            return trial_s * self._cost(self._profiles_of_packed(trials))
        profiles = self._profiles_of_plain(trials)
        return trial_s * self._cost(profiles) if profiles else 0.0

    def propose(self, on_disk: Sequence[Trial]) -> Proposal | None:
        """The next build that the leader has not had."""
        if not (leader := self.leader(on_disk)):
            return None
        trials = self._study.trials
        own = [trial for trial in trials if trial.finishes == leader.number]
        if self._space.needs_packing:
            # Nothing else may win, so one that has lost its files is built again.
            own = [trial for trial in own if trial in on_disk or trial.status != "passed"]
        done, affordable = {trial.origin for trial in own}, self._affordable(trials)
        if PACKED not in done and self._packs:
            profiles = min(affordable, self._profiles_of_packed(trials))
            return None if affordable < 0 else self._packed(leader, profiles)
        is_beaten = self._space.ranking(list(on_disk))[0].trial != leader
        if PROFILED in done or is_beaten or self._space.needs_packing:
            return None
        return self._profiled(leader, min(affordable, self._profiles_of_plain(trials)))

    def is_needed(self) -> bool:
        """Whether a build must be made, whatever the budget."""
        return self._space.needs_packing or self._asks_for_profiles or self._is_replay

    def check_outcome(self, on_disk: Sequence[Trial]) -> None:
        if self._space.needs_packing and not any(
            each.launch == PACKED for each in self._space.ranking(list(on_disk))
        ):
            faults = [trial.fault for trial in self._study.trials if trial.origin == PACKED]
            raise BackendError(f"The packed engine did not pass: {faults[-1]}", _WITHOUT_PACKING)

    def notices(self) -> Iterator[str]:
        """Why texts that are largely padding are not packed."""
        if not self._would_pay:
            return
        padding = f"Packing would save {1 - self._traffic.rows_share:.0%} of these texts' rows"
        packed = [trial for trial in self._study.trials if trial.origin == PACKED]
        if self._objection:
            yield f"{padding}, but {self._objection}."
        elif packed and all(trial.status != "passed" for trial in packed):
            yield f"{padding}, but the packed engine did not pass: {packed[-1].fault}"
        elif not packed:
            yield f"{padding}. To try it, search again with --force and a larger --budget."

    @property
    def _asks_for_profiles(self) -> bool:
        return self._space.request.knobs.get(BUCKET_PROFILES) == (True,)

    @property
    def _is_replay(self) -> bool:
        return self._warm_start.replays and len(searched(self._study.trials)) == 1

    @cached_property
    def _traffic(self) -> PackedTraffic:
        mask = self._evaluator.source.model.mask
        assert mask
        return PackedTraffic(self._evaluator.traffic, mask)

    @property
    def _would_pay(self) -> bool:
        """Made-up inputs say nothing of how full a service's batches are."""
        space = self._space
        if not space.may_pack or space.needs_packing:
            return space.needs_packing
        if self._is_replay and not self._warm_start.settings.get(PACKING):
            return False
        # A NaN in one text's floats would reach the others in its row.
        inputs = self._evaluator.source.model.inputs
        if any(spec.dtype.startswith("float") and not spec.is_mask for spec in inputs):
            return False
        return bool(space.request.inputs_sha256) and self._traffic.rows_share <= _FULLEST

    @cached_property
    def _objection(self) -> str | None:
        if self._study.traffic and self._study.traffic.packing:
            return None
        with self._budget.preparing():
            return self._evaluator.why_not_packed()

    @property
    def _packs(self) -> bool:
        return self._would_pay and not self._objection

    def _profiles_of_packed(self, trials: Sequence[Trial]) -> int:
        return self._allowed_profiles(trials) if self._space.may_give_profiles else 0

    def _profiles_of_plain(self, trials: Sequence[Trial]) -> int:
        space, traffic = self._space, self._study.traffic
        if not (space.may_give_profiles and space.has_buckets and traffic and traffic.buckets):
            return 0
        if self._is_replay:
            return len(self._warm_start.recipe.profiles)
        return self._allowed_profiles(trials)

    def _allowed_profiles(self, trials: Sequence[Trial]) -> int:
        """As many as fit into their share of the limits."""
        budget = self._budget
        total_s, trial_s = budget.total_s(trials), expected_trial_s(trials) or 1.0
        builds = min(total_s / trial_s if total_s else math.inf, budget.trial_limit or math.inf)
        return max(0, self._fitting(math.inf if self.is_needed() else _LARGEST_SHARE * builds))

    def _affordable(self, trials: Sequence[Trial]) -> int:
        """The profiles that there is time left for. Negative if there is none for a build."""
        builds = self._budget.remaining_s(trials) / (expected_trial_s(trials) or 1.0)
        return self._fitting(math.inf if self.is_needed() else builds)

    def _fitting(self, builds: float) -> int:
        counts = range(self._space.offer.bucket_profiles + 1)
        return max((count for count in counts if self._cost(count) <= builds), default=-1)

    def _cost(self, profiles: int) -> float:
        """In trials."""
        return 1 + profiles * (1.0 if self._space.offer.builds_vary else _PROFILE_WITHOUT_TIMING)

    def _packed(self, leader: Trial, count: int) -> Proposal:
        space, study, evaluator = self._space, self._study, self._evaluator
        if not (study.traffic and study.traffic.packing):
            measure = partial(evaluator.steady_times, leader, space)
            most = most_graphs(space.request, leader.memory_bytes)
            parts = space.has_buckets, space.uses_graphs, most
            study.settle(self._traffic.settle(study.traffic, measure, *parts))
        assert study.traffic
        assert study.traffic.packing
        buckets = study.traffic.packing.buckets
        profiles = _busiest(buckets, self._traffic.drifting(study.calls, buckets), count)
        return Proposal(
            leader.settings,
            PACKED,
            _existing(self._warm_start.cache and packed_file(self._warm_start.cache)),
            replace(leader.recipe.for_accuracy, profiles=profiles),
            finishes=leader,
            purpose=f"trial {leader.number} again, for packed texts",
        )

    def _profiled(self, leader: Trial, count: int) -> Proposal | None:
        if count < 1 or self._study.traffic is None:
            return None
        if not (profiles := _busiest(self._study.traffic.buckets, self._study.calls, count)):
            return None
        return Proposal(
            leader.settings,
            PROFILED,
            _existing(self._warm_start.cache),
            replace(leader.recipe.for_accuracy, profiles=profiles),
            finishes=leader,
            purpose=f"trial {leader.number} again, with profiles for its buckets",
        )


def _busiest(
    buckets: Buckets | None, calls: Iterable[Call], count: int
) -> tuple[dict[str, Shape], ...]:
    if buckets is None:
        return ()
    weights: dict[Key, float] = defaultdict(float)
    for call in calls:
        if (bucket := buckets.place(call.shapes).padded(call.shapes)) in buckets.ready:
            weights[key_of(bucket)] += call.weight
    return tuple(map(dict, sorted(weights, key=weights.__getitem__, reverse=True)[:count]))


def _existing(path: Path | None) -> Path | None:
    return path if path and path.exists() else None
