"""`load` straight from an archive."""

import zipfile
from dataclasses import replace

import numpy as np
import pytest

import tacticopt
from tacticopt import InputError, NoMatchingEntryError
from tacticopt.store.archive import write_archive
from tacticopt.store.entry import Entry
from tests import encoders
from tests.conftest import run_python
from tests.deploy.forking import PRELUDE

X = {"x": np.random.default_rng(0).normal(size=(2, 16)).astype("f")}
WITH_NUMPY_ALONE = """
import sys
from importlib.metadata import packages_distributions
for name in packages_distributions().keys() - {"numpy", "onnxruntime", "tacticopt"}:
    if name not in sys.stdlib_module_names:
        sys.modules.setdefault(name, None)
import numpy, tacticopt
print(tacticopt.load(sys.argv[1])({"x": numpy.ones((2, 16))})["y"].shape)
"""


@pytest.fixture
def archive(tuned, tmp_path, monkeypatch):
    (scratch := tmp_path / "scratch").mkdir()
    monkeypatch.setattr("tempfile.tempdir", str(scratch))

    def write(**others):
        entries = {"demo": Entry.read(tuned.entry), **others}
        names = {entry.folder: [name] for name, entry in entries.items()}
        write_archive(list(entries.values()), names, tmp_path / "engines.zip")
        return tmp_path / "engines.zip"

    yield write
    assert not list(scratch.iterdir())


def test_this_machines_entry_is_loaded_and_no_file_is_left(archive, tuned, tmp_path):
    path = archive(other=tuned.add(target=replace(tuned.record.target, cores=999)))
    with tacticopt.load(path, contexts=2) as engine:
        assert not list((tmp_path / "scratch").iterdir())
        assert (engine.path, engine.record.target) == (path, tuned.record.target)
        np.testing.assert_allclose(engine(X)["y"], encoders.answer(tuned.model, X), atol=1e-6)
    with pytest.raises(NoMatchingEntryError, match="cores 999"):
        tacticopt.load("other", store=path)


def test_one_of_several_is_asked_for_by_name(archive, tuned, monkeypatch):
    path = archive(loose=tuned.add(request=replace(tuned.record.request, tolerance=0.5)))
    with pytest.raises(InputError, match=r"(?s)2 entries fit.*store=.*one of demo, loose"):
        tacticopt.load(path)
    monkeypatch.setenv("TACTICOPT_STORE", str(path))
    assert tacticopt.load("loose").record.request.tolerance == 0.5
    with pytest.raises(NoMatchingEntryError, match="Did you mean 'loose'"):
        tacticopt.load("lose")
    with pytest.raises(InputError, match="Leave out `build`"):
        tacticopt.load("loose", build=True)
    with pytest.raises(NoMatchingEntryError, match="no archive"):
        tacticopt.load("loose", path.with_name("absent.zip"))


def test_a_damaged_archive_is_never_run(archive, tuned, tmp_path):
    path = archive()
    with zipfile.ZipFile(path) as whole, zipfile.ZipFile(tmp_path / "bad.zip", "w") as bad:
        for name in whole.namelist():
            bad.writestr(name, whole.read(name) + b"\0" * name.endswith(tuned.engine.name))
    with pytest.raises(InputError, match="does not match its checksum"):
        tacticopt.load(tmp_path / "bad.zip")
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(InputError, match="Copy it again"):
        tacticopt.load(path)


def test_it_needs_no_other_package(archive):
    assert run_python("-c", WITH_NUMPY_ALONE, archive()).stdout.strip() == "(2, 16)"


def test_a_forked_child_loads_it_again(archive):
    script = f"""{PRELUDE}
engine = tacticopt.load(sys.argv[1], contexts=2)
wanted = engine(X)["y"]
in_a_child(lambda: np.testing.assert_array_equal(engine(X)["y"], wanted))
print("done")"""
    assert run_python("-c", script, archive()).stdout.strip() == "done"
