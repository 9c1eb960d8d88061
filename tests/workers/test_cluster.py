import json
import socket
import tempfile
from importlib.util import find_spec
from ipaddress import ip_address

import numpy as np
import pytest

import tacticopt as library
from tests.conftest import run_python, skip_outside_ci


@pytest.fixture(autouse=True)
def _has_ray():
    if not find_spec("ray"):
        skip_outside_ci("needs Ray")


@pytest.mark.slow
def test_two_nodes_of_which_one_is_lost(tmp_path):
    # Not in tmp_path, since the paths of Ray's sockets must be short.
    with tempfile.TemporaryDirectory() as temp:
        run_python("-m", "tests.workers.on_a_cluster", tmp_path, cwd=tmp_path, TMPDIR=temp)
    report = json.loads((tmp_path / "report.json").read_text())
    addresses = [ip_address(text.removeprefix("::ffff:")) for text in report["listening"]]
    assert {address.is_loopback for address in addresses} == {True}

    nights = [report[title]["models"][0] for title in ("unasked", "first", "second")]
    assert [night["status"] for night in nights] == ["failed", "promoted", "unchanged"]
    assert "has no GPUs" in nights[0]["detail"]
    assert library.load("external_data", tmp_path / "store").record.model.weight_files

    assert report["rounds"] == [2, 2, 1, 1]
    assert ["was lost" in failure for failure in report["failures"] if failure] == [True]
    assert library.load(report["entry"])({"x": np.ones((4, 16))})["y"].shape == (4, 16)

    assert len(report["after_a_kill"]) == 4
    assert all("Ray says" in failure for failure in report["after_a_kill"] if failure)
    assert (report["keeps_handler"], report["left"]) == (True, [])


def test_a_cluster_that_is_not_there_is_named_at_once(tacticopt, model):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        done = tacticopt("search", model("plain"), "--cluster", address, status=3)
    assert "cannot be joined" in done.stderr
    assert "HOST:PORT" in tacticopt("search", model("plain"), "--cluster", "x", status=2).stderr
