"""A flipped byte, or another entry's file, is named and never run."""

import json
import random
import shutil
import zipfile

import pytest

import tacticopt
from tacticopt import CorruptEntryError, InputError, MachineError
from tacticopt.backends.choice import BackendChoice
from tacticopt.store.archive import import_archive, write_archive
from tacticopt.store.entry import Entry
from tacticopt.store.names import Names
from tacticopt.store.store import Store
from tests.fakes.noisy import NoisyBackend, NoisyRuntime
from tests.faults import victim
from tests.faults.conftest import check_whole
from tests.nightly.conftest import Site


def flips(path, count):
    """Leaves the file with another bit flipped at each step, and whole at the end."""
    whole, chance = path.read_bytes(), random.Random(0)
    for _ in range(count):
        data = bytearray(whole)
        data[chance.randrange(len(data))] ^= 1 << chance.randrange(8)
        path.write_bytes(data)
        yield
    path.write_bytes(whole)


@pytest.fixture
def entry(tmp_path, noisy, monkeypatch):
    """An entry with a timing cache, called `a`, on a GPU that notes each engine it is given."""
    Site(tmp_path, monkeypatch)
    entry = Entry.read(victim.first_search(tmp_path).entry)
    monkeypatch.setattr("tacticopt.backends.matching._obstacle", lambda *_: None)
    monkeypatch.setattr(BackendChoice, "runtime", lambda _: NoisyRuntime(noisy()))
    (tmp_path / "loads").unlink()
    return entry


def test_a_flipped_bit_in_any_file_that_loading_reads(entry, noisy, tmp_path):
    store, backend = tmp_path / "store", noisy()
    (name,) = store.glob("names/a/*.json")
    pointer = entry.folder.parent / "current.json"
    for path in (entry.engine, entry.cache, entry.folder / "record.json", name, pointer):
        named = 0
        for _ in flips(path, 40):
            loads = backend.lines("loads")
            try:
                engine = tacticopt.load(tmp_path / "a.onnx" if path == pointer else "a", store)
            except CorruptEntryError as error:
                named += error.cause.startswith(f"{path} is damaged")
                assert backend.lines("loads") == loads
            else:
                # A float's last digit, or one kind of space for another.
                assert (path.suffix, engine.record) == (".json", entry.record)
        assert named >= 35
    tacticopt.load("a", store)
    assert backend.lines("loads")


def test_another_gpus_cache_in_an_entry_is_named(entry, search, tmp_path):
    foreign = Entry.read(search(NoisyBackend(str(tmp_path), version="9.9"), trials=1).entry)
    shutil.copyfile(foreign.cache, entry.cache)
    with pytest.raises(CorruptEntryError, match=r"timing\.cache is damaged"):
        tacticopt.load("a", tmp_path / "store")


@pytest.mark.parametrize("name", ["model.engine", "record.json", "../current.json", "../study.db"])
def test_force_mends_it_as_the_message_says_and_the_name_follows(entry, tmp_path, name):
    (entry.folder / name).write_bytes(b"junk" * 100)
    with pytest.raises(MachineError, match="--force"):
        victim.search(tmp_path, trials=4 if "study" in name else 3)
    mended = victim.forced_search(tmp_path)
    assert tacticopt.load("a", tmp_path / "store").path == mended.engine != entry.engine


def test_a_damaged_candidate_does_not_race_when_the_search_goes_on(entry, tmp_path):
    for engine in entry.folder.parent.glob("candidates/*/model.engine"):
        # Not in place: the winner's file is also the entry's.
        engine.unlink()
        engine.write_bytes(b"junk")
    longer = victim.search(tmp_path, trials=4)
    assert longer.record.outcome.trial >= 3
    check_whole(Store(tmp_path / "store"))


@pytest.mark.parametrize("name", ["record.json", "../current.json"])
def test_a_newer_format_is_named_even_if_its_checksum_is_of_a_new_kind(entry, tmp_path, name):
    (entry.folder / name).write_text(json.dumps({"format": 7, "blake3": "0"}))
    with pytest.raises(MachineError, match=r"(?s)\.json .*has format 7.*Upgrade"):
        tacticopt.load(tmp_path / "a.onnx", tmp_path / "store")


@pytest.fixture
def archive(tuned, tmp_path):
    names = Names(tuned.store)
    write_archive(names.entries("demo"), names.by_generation(), tmp_path / "engines.zip")
    return tmp_path / "engines.zip"


@pytest.mark.slow
def test_a_flipped_bit_in_an_archives_listing_imports_all_or_nothing(archive, tuned, tmp_path):
    whole, refused = archive.read_bytes(), 0
    for position in range(whole.index(b"PK\1\2"), len(whole), 3):
        data = bytearray(whole)
        data[position] ^= 1 << position % 8
        archive.write_bytes(data)
        try:
            (imported,) = import_archive(archive, tuned.store)
        except (InputError, MachineError):
            refused += 1
        else:
            assert imported.status == "unchanged"
    assert refused > 30
    assert [slot.generations() for slot in tuned.store.slots()] == [[tuned.entry]]


def test_an_archive_past_the_limit_is_refused_by_its_listing(archive, tmp_path):
    with zipfile.ZipFile(archive, "a") as grown:
        grown.writestr("large", b"")
        grown.getinfo("large").file_size = 1 << 40
    with pytest.raises(InputError, match=r"the limit is 512\.0 GiB"):
        import_archive(archive, Store(tmp_path / "other"))
    assert not (tmp_path / "other").exists()


def test_losing_candidates_do_not_pile_up(noisy, search, tmp_path):
    counts = []

    class Counter(victim.Progress):
        def trial(self, trial):
            counts.append(len(list(tmp_path.glob("store/*/candidates/*"))))

    result = search(noisy(), trials=30, progress=Counter())
    # Four finalists, two baselines, a step between them, and the newest.
    assert (len(counts), max(counts) <= 8) == (30, True)
    key = result.entry.parent
    assert len(list(key.glob("candidates/*"))) <= 3
    assert {path.name for path in key.iterdir()} == {
        "candidates",
        "current.json",
        "gen-0001",
        "references",
        "study.db",
    }
