"""A store that a group shares."""

import os
import stat
from types import SimpleNamespace

import pytest

from tacticopt.tuning import study


@pytest.fixture
def group_umask():
    earlier = os.umask(0o002)
    yield
    os.umask(earlier)


def closed_to_the_group(store):
    return [path for path in store.rglob("*") if not path.stat().st_mode & stat.S_IWGRP]


def test_everything_in_the_store_follows_the_umask(group_umask, search, noisy, tmp_path):
    result = search(noisy(), trials=1)
    assert (result.entry.parent / "study.db").exists()
    assert closed_to_the_group(tmp_path / "store") == []


def test_a_study_that_only_its_owner_may_write_is_taken_over(
    group_umask, search, noisy, tmp_path, monkeypatch
):
    first = search(noisy(), trials=1)
    (first.entry.parent / "study.db").chmod(0o644)
    # As the group's other members are answered.
    answers = SimpleNamespace(W_OK=os.W_OK, access=lambda path, _: path.stat().st_mode & 0o020)
    monkeypatch.setattr(study, "os", answers)
    later = search(noisy(), trials=3)
    assert later.record.trials[: len(first.record.trials)] == first.record.trials
    assert closed_to_the_group(tmp_path / "store") == []
