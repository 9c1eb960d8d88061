"""A rollback that stops before each of its renames. tests/faults kills it for real."""

from dataclasses import replace
from itertools import count
from pathlib import Path

import pytest

from tacticopt.store.lookup import find_entries
from tacticopt.store.names import Names
from tacticopt.store.rollback import roll_back


class Killed(BaseException):
    pass


def versions(tuned, target):
    outcomes = (replace(tuned.record.outcome, settings={"threads": n}) for n in (1, 2, 3))
    return [tuned.add("served", outcome=outcome, target=target) for outcome in outcomes]


def stopped(monkeypatch, renames, work):
    """Whether the work had more renames and deletions to do than these."""
    done = count()

    def stopping(original):
        def method(path, *arguments, **options):
            if path.exists() and next(done) >= renames:
                raise Killed
            return original(path, *arguments, **options)

        return method

    with monkeypatch.context() as patch:
        patch.setattr(Path, "replace", stopping(Path.replace))
        patch.setattr(Path, "unlink", stopping(Path.unlink))
        try:
            work()
        except Killed:
            return True
    return False


def served(tuned, reference):
    entries = find_entries(tuned.store, reference)
    return {entry.folder for entry in entries if entry.record.target.device in ("a", "b")}


@pytest.mark.parametrize("renames", range(8))
def test_name_and_model_agree_and_a_repeat_goes_one_step_back(tuned, monkeypatch, command, renames):
    targets = [replace(tuned.record.target, device=name) for name in "ab"]
    previous = {versions(tuned, target)[1].folder for target in targets}
    assert stopped(monkeypatch, renames, lambda: roll_back(tuned.store, "served", targets))
    assert served(tuned, "served") == served(tuned, tuned.model)
    has_begun = bool(served(tuned, "served") & previous)
    said = command("rollback", "served", "--all", "--store", "store")
    assert ("interrupted" in said.stderr) == has_begun
    assert served(tuned, "served") == served(tuned, tuned.model) == previous


@pytest.mark.parametrize("change", ["name", "key"])
def test_a_later_change_does_not_undo_half_of_it(tuned, monkeypatch, change):
    target = replace(tuned.record.target, device="a")
    _, second, third = versions(tuned, target)
    assert stopped(monkeypatch, 3, lambda: roll_back(tuned.store, "served", [target]))
    assert (second.folder.parent / "rollback.json").exists()
    if change == "name":
        Names(tuned.store).set("served", third)
    expected = second if change == "name" else tuned.add(target=target)
    assert served(tuned, tuned.model) == {expected.folder}
