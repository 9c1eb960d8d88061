"""Each writer is killed before its last rename. The benchmark `kills` tries many moments."""

import re
import shutil

import pytest

from tests.faults import writers

pytestmark = pytest.mark.xdist_group("writers")


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first")
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TACTICOPT_LOCK_DIR", str(tmp_path_factory.mktemp("locks")))
        return writers.first_night(folder)


@pytest.mark.parametrize(
    "name",
    [
        "refit",
        "serving plan",
        "rollback",
        "Triton export",
        "exported model",
        "form timings",
        "bundle",
    ],
)
def test_a_killed_writer_loses_nothing_and_its_draft_is_pruned(name, first, tmp_path):
    before, moments = writers.rehearse(name, first, tmp_path)
    renames = (n for n, label in enumerate(moments) if label.startswith("os.rename"))
    last = max(n for n in renames if ".draft" in moments[n])
    assert writers.stop_and_check(name, shutil.copytree(before, tmp_path / "site"), last) > 0


def fill_while_writing(folder, first):
    for name in ("serving plan", "refit"):
        before, moments = writers.rehearse(name, first, folder / name)
        site = writers.on_disk_of_its_own(before, folder / name / "site", folder / "disk")
        first_draft = next(n for n, label in enumerate(moments) if ".draft" in label)
        writers.stop_and_check(name, site, first_draft, fills=True)
        assert re.search("No space left|disk is full", (site / "error").read_text())


@pytest.mark.slow
def test_a_full_disk_costs_no_plan_and_no_engine(after_mounting, first):
    after_mounting("mkdir disk && mount -t tmpfs -o size=4m disk disk", fill_while_writing, first)
