from dataclasses import replace

import pytest

from tacticopt import CorruptEntryError, NoMatchingEntryError
from tacticopt.store.names import Names
from tacticopt.store.pruning import Policy, prune

MONTH = 30 * 86400.0


@pytest.fixture
def add(tuned):
    """An entry from that year, under its own key unless told which."""

    def run(year, name=None, key=None):
        return tuned.add(
            name,
            created=f"{year}-01-01T00:00:00+00:00",
            request=replace(tuned.record.request, tolerance=key or year),
            outcome=replace(tuned.record.outcome, settings={"threads": year}),
        )

    return run


def removed(tuned, **policy):
    return [each.path for each in prune(tuned.store, Policy(**policy)).removed]


def test_by_age_keys_go_whole_and_old_generations_alone(tuned, add):
    old, superseded, current = add(2001), add(2002, key=1), add(2999, key=1)
    expected = [old.folder.parent, superseded.folder]
    assert removed(tuned, older_than_s=MONTH, dry_run=True) == expected
    assert removed(tuned, older_than_s=MONTH) == expected
    assert [entry.folder.exists() for entry in (old, superseded, current)] == [False, False, True]
    assert removed(tuned, older_than_s=MONTH) == []


def test_by_size_the_oldest_go_until_it_fits(tuned, add):
    entries = [add(year) for year in (2003, 2001, 2002)]
    size = prune(tuned.store, Policy()).size_bytes
    pruned = prune(tuned.store, Policy(max_bytes=size - 1))
    assert [each.path for each in pruned.removed] == [entries[1].folder.parent]
    assert pruned.size_bytes == prune(tuned.store, Policy()).size_bytes < size


def test_a_name_keeps_its_engine_and_one_to_roll_back_to(tuned, add):
    first, second, third = (add(year, "served") for year in (2001, 2002, 2003))
    assert removed(tuned, older_than_s=MONTH) == [first.folder.parent]
    names = Names(tuned.store)
    assert names.roll_back("served", third.record.target) == second
    with pytest.raises(NoMatchingEntryError, match="no earlier engine"):
        names.roll_back("served", second.record.target)
    assert len(removed(tuned, older_than_s=MONTH, includes_named=True)) == 2
    assert names.all() == ["demo"]


def test_nothing_goes_while_a_name_cannot_be_read(tuned, add):
    entry = add(2001, "served")
    next(tuned.store.root.glob("names/served/*")).write_text("{")
    with pytest.raises(CorruptEntryError, match="--name"):
        removed(tuned, older_than_s=MONTH)
    Names(tuned.store).set("served", entry)
    assert removed(tuned, older_than_s=MONTH) == []


def test_a_rollback_needs_no_whole_record_and_passes_over_damage(tuned, add):
    first, second, third = (add(year, "served") for year in (2001, 2002, 2003))
    (third.folder / "record.json").write_text("{")
    second.engine.unlink()
    assert Names(tuned.store).roll_back("served", first.record.target) == first


def test_an_entry_that_is_being_written_is_never_removed(tuned, add):
    entry = add(2001)
    with tuned.store.lock(entry.key.id):
        pruned = prune(tuned.store, Policy(older_than_s=MONTH, includes_named=True))
    assert (pruned.removed, pruned.in_use) == ((), (entry.folder.parent,))
    entry.verify_all()


@pytest.mark.parametrize(
    ("limit", "meaning"),
    [
        ("--older-than=30", "30 seconds"),
        ("--older-than=6m", "6 minutes"),
        ("--max-size=20", "20 MiB"),
        ("--older-than=30d", ""),
        ("--max-size=20GiB", ""),
    ],
)
def test_a_limit_that_is_easily_misread_is_applied_with_a_warning(add, command, limit, meaning):
    entry = add(2001)
    warning = command("prune", limit, "--store", "store").stderr
    assert meaning in warning if meaning else not warning
    assert entry.folder.exists() == limit.startswith("--max-size")
