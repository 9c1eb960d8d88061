"""The persistent Optuna study, from which a search resumes."""

import os
import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import optuna
from optuna.distributions import BaseDistribution, CategoricalDistribution
from optuna.trial import TrialState
from sqlalchemy.exc import SQLAlchemyError
from sqlalchemy.pool import NullPool

from tacticopt.core.errors import MachineError
from tacticopt.core.files import replacing
from tacticopt.core.records.knobs import Settings
from tacticopt.core.records.record import PACKED, Accuracy, Trial
from tacticopt.core.records.traffic import Call, Traffic
from tacticopt.core.serial import from_json, to_json
from tacticopt.tuning.budget import TimeUse
from tacticopt.tuning.strategy.proposal import Notes
from tacticopt.tuning.strategy.space import Space

_TRIAL = "tacticopt"
_NOTES = "tacticopt notes"
_SPENT = "spent_s"
_USE = "time use"
_VETOES = "vetoes"
_TRAFFIC = "traffic"


@contextmanager
def quiet_optuna() -> Iterator[None]:
    verbosity = optuna.logging.get_verbosity()
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    try:
        yield
    finally:
        optuna.logging.set_verbosity(verbosity)


class Study:
    def __init__(self, path: Path, space: Space) -> None:
        self._path = path
        self._space = space
        _make_writable(path)
        with self._guarded():
            # A connection of our own, since a URL cannot spell every path.
            connection = {"creator": lambda: sqlite3.connect(path), "poolclass": NullPool}
            storage = optuna.storages.RDBStorage("sqlite://", engine_kwargs=connection)
            self._study = optuna.create_study(
                study_name="tacticopt",
                storage=storage,
                # Never consulted: every trial is enqueued with the proposer's settings.
                sampler=optuna.samplers.RandomSampler(),
                direction="minimize",
                load_if_exists=True,
            )
            # Fail the trials that a killed search left open. A waiting trial must start first.
            for _ in self._study.get_trials(states=[TrialState.WAITING]):
                self._study.ask()
            for stale in self._study.get_trials(states=[TrialState.RUNNING]):
                self._study.tell(stale.number, state=TrialState.FAIL)
            stored = self._study.get_trials(deepcopy=False)
            self.spent_s: float = self._study.user_attrs.get(_SPENT, 0.0)
            self.use = from_json(TimeUse, self._study.user_attrs.get(_USE, {}))
            traffic = self._study.user_attrs.get(_TRAFFIC)
        # Settled once, so that all trials are timed alike and have the same kernels compiled.
        self.traffic = from_json(Traffic, traffic) if traffic else None
        # The accuracy of each winner that failed its final check, by its trial's number.
        self.vetoes: dict[str, Accuracy] = {}
        self._open: dict[int, optuna.Trial] = {}
        self._distributions: dict[str, BaseDistribution] = {
            knob.name: CategoricalDistribution((*knob.values, *knob.fallbacks))
            for knob in space.knobs
        }
        # Optuna refuses changed choices, and another release may have begun this study.
        for old in stored:
            self._distributions |= old.distributions
        defaults = {knob.name: knob.default for knob in space.knobs}
        self.trials = [
            from_json(Trial, {**data, "settings": _known(defaults, data["settings"])})
            for old in stored
            if (data := old.user_attrs.get(_TRIAL))
        ]
        for number, data in self._study.user_attrs.get(_VETOES, {}).items():
            self._reject(int(number), from_json(Accuracy, data))
        self.notes = {
            old.number: from_json(Notes, data)
            for old in stored
            if (data := old.user_attrs.get(_NOTES))
        }

    def ask(self, settings: Settings) -> int:
        # A baseline may use values that the user ruled out, which Optuna has no place for.
        space = {
            name: distribution
            for name, distribution in self._distributions.items()
            if isinstance(distribution, CategoricalDistribution)
            and settings.get(name) in distribution.choices
        }
        with self._guarded():
            self._study.enqueue_trial({name: settings[name] for name in space})
            trial = self._study.ask(dict(space))
        self._open[trial.number] = trial
        return trial.number

    def tell(self, trial: Trial, notes: Notes | None = None) -> None:
        asked = self._open.pop(trial.number)
        with self._guarded():
            if notes:
                asked.set_user_attr(_NOTES, to_json(notes))
                self.notes[trial.number] = notes
            asked.set_user_attr(_TRIAL, to_json(trial))
            if trial.status == "passed":
                self._study.tell(asked, self._space.contender(trial).screening_ms)
            else:
                is_rejected = trial.status == "rejected"
                self._study.tell(asked, state=TrialState.PRUNED if is_rejected else TrialState.FAIL)
        self.trials.append(trial)

    @property
    def calls(self) -> tuple[Call, ...]:
        return self.traffic.calls if self.traffic else ()

    @property
    def lacks_traffic(self) -> bool:
        """A study whose trials were timed without traffic goes on without."""
        is_timed = any(trial.screening_ms for trial in self.trials)
        return self._space.request.has_ranges and not (self.traffic or is_timed)

    def settle(self, traffic: Traffic) -> None:
        with self._guarded():
            self._study.set_user_attr(_TRAFFIC, to_json(traffic))
        self.traffic = traffic

    def veto(self, number: int, accuracy: Accuracy) -> None:
        """Reject a finished trial, which Optuna itself lets nobody change."""
        self._reject(number, accuracy)
        with self._guarded():
            self._study.set_user_attr(_VETOES, to_json(self.vetoes))

    def _reject(self, number: int, accuracy: Accuracy) -> None:
        self.vetoes[str(number)] = accuracy
        self.trials[:] = [
            replace(t, status="rejected", accuracy=accuracy)
            if number in (t.number, t.same_as) or (t.origin, t.finishes) == (PACKED, number)
            else t
            for t in self.trials
        ]

    def abandon_open_trials(self) -> None:
        """Trials that were cut short say nothing about their settings, and may be asked again."""
        with self._guarded():
            while self._open:
                self._study.tell(self._open.popitem()[1], state=TrialState.FAIL)

    def save_spent(self, seconds: float) -> None:
        with self._guarded():
            self._study.set_user_attr(_SPENT, seconds)
            self._study.set_user_attr(_USE, to_json(self.use))

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except (SQLAlchemyError, optuna.exceptions.StorageInternalError) as error:
            reason = getattr(error.__cause__ or error, "orig", None) or error.__cause__ or error
            raise MachineError(
                f"The study {self._path} cannot be used: {reason}.",
                "If the disk is full or read-only, mend that. Otherwise start afresh with --force.",
            ) from error


def _make_writable(path: Path) -> None:
    """SQLite would create the file for its owner alone, whatever the umask."""
    if not path.exists():
        path.touch()
    # A study that was made in that way is replaced by a copy of this user's own.
    for file in (path.with_name(f"{path.name}-journal"), path):
        if file.exists() and not os.access(file, os.W_OK):
            with replacing(file) as draft:
                shutil.copyfile(file, draft)


def _known(defaults: Settings, settings: Settings) -> Settings:
    """Fill in the defaults of the knobs that were added after a trial was stored."""
    return {name: settings.get(name, default) for name, default in defaults.items()}
