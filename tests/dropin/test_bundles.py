"""A module's engines are stored, named, shipped and rolled back as one."""

import json
import zipfile

import pytest
from torch.testing import assert_close

import tacticopt
from tacticopt import InputError, NoMatchingEntryError
from tacticopt.core.serial import digest_json
from tests.conftest import run_python
from tests.dropin.conftest import calls
from tests.dropin.models import Net, rows

SECOND_PROCESS = """
import sys, torch, tacticopt
from tests.dropin.models import Net, rows
net = tacticopt.optimize(Net(), name="net", store=sys.argv[1], backend="cpu")
with torch.no_grad():
    torch.testing.assert_close(net(rows(3)).scores, Net()(rows(3)).scores)
print(tacticopt.status(net).engine_calls, "onnxscript" in sys.modules, "optuna" in sys.modules)
"""


def test_a_second_process_gets_the_engines_by_name_without_a_trace(net_store):
    assert run_python("-c", SECOND_PROCESS, net_store).stdout == "{'Net': 1} False False\n"


def test_the_same_calls_find_their_bundle_without_a_search(optimize, store):
    module = optimize(Net(), [rows(2, seed=5), rows(4, seed=6)])
    assert optimize.progress.stages == ["Net has engines for 1 of its parts"]
    optimize(module, [rows(2), rows(4)])
    module(rows(2))
    assert calls(module) == (1, 0)
    assert "1 engine" in repr(tacticopt.status(module))


def with_gain(module):
    module.gain = 3.0
    return module


@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: Net(seed=1), "other weights"),
        (lambda: Net().half(), "other weights"),
        (lambda: with_gain(Net()), "other attributes"),
        (type("Net", (Net,), {"forward": lambda self, x: x, "__module__": Net.__module__}), "code"),
    ],
)
def test_a_name_is_refused_for_another_module(optimize, store, make, words):
    with pytest.raises(NoMatchingEntryError, match=words):
        optimize(make(), name="net")


def test_names_of_bundles_and_of_entries_are_kept_apart(optimize, store, command):
    with pytest.raises(NoMatchingEntryError, match="Did you mean 'net'"):
        optimize(Net(), name="nett")
    with pytest.raises(InputError, match=r"optimize\(module, name='net'\)"):
        tacticopt.load("net", store)
    with pytest.raises(InputError, match="stands for a bundle"):
        tacticopt.search("model.onnx", store=store, name="net")
    refused = command("export", "net", "--store", store, "-o", "out", status=2)
    assert "a .zip holds them all" in " ".join(refused.stderr.split())


def test_list_and_show_know_a_bundle(store, command):
    (listed,) = command("list", "--store", store, "--json").json["bundles"]
    assert (listed["names"], listed["engines"]) == (["net"], 1)
    assert "Bundle" in command("list", "--store", store).stdout
    assert "batch 1 to 4" in command("show", "net", "--store", store).stdout
    (shown,) = command("show", listed["id"], "--store", store, "--json").json["bundles"]
    assert command("verify", *shown["entries"], "--max-slowdown", "100000%").returncode == 0


def test_an_archive_carries_a_bundle_to_another_store(optimize, store, command, tmp_path):
    command("export", "net", "--store", store, "-o", "net.zip")
    for expected in ("added", "unchanged"):
        imported = command("import", "net.zip", "--store", "other", "--json").json["entries"]
        assert [each["status"] for each in imported] == [expected] * 2
    module = optimize(Net(), name="net", store=tmp_path / "other")
    assert_close(module(rows(2)).scores, Net()(rows(2)).scores)
    assert calls(module) == (1, 0)

    with zipfile.ZipFile("net.zip") as whole, zipfile.ZipFile("cut.zip", "w") as cut:
        index = {**json.loads(whole.read("archive.json")), "entries": []}
        del index["checksum"]
        cut.writestr("archive.json", json.dumps({**index, "checksum": digest_json(index)}))
    assert "lacks an engine" in command("import", "cut.zip", "--store", "third", status=2).stderr


def test_a_name_is_rolled_back_and_pruned_as_one(optimize, store, command):
    assert "no earlier bundle" in command("rollback", "net", "--store", store, status=1).stderr
    optimize(Net(seed=1), [rows(2), rows(4)], name="net")
    everything = ("prune", "--store", store, "--max-size", "1B")
    command(*everything)
    optimize(Net(seed=1), name="net")
    command("rollback", "net", "--store", store)
    with pytest.raises(NoMatchingEntryError, match="other weights"):
        optimize(Net(seed=1), name="net")
    command(*everything)
    assert len(command("list", "--store", store, "--json").json["bundles"]) == 1
    assert tacticopt.status(optimize(Net(), name="net")).engine_calls == {"Net": 0}
    command(*everything, "--include-named")
    assert list(store.glob("bundles/**/*.json")) == []
