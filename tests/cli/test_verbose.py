"""`--verbose`: the library's own log, on stderr, from this process and from workers."""

import json
import os

import pytest

from tacticopt.cli.main import cli, main
from tacticopt.core.verbose import VARIABLE


@pytest.fixture
def run(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)

    def once(*words):
        with pytest.raises(SystemExit, match="0"):
            main([*map(str, words), "--json"])
        assert VARIABLE not in os.environ
        printed = capfd.readouterr()
        assert json.loads(printed.out)
        return printed.err

    return once


def test_every_command_with_a_back_end_takes_it():
    flags = ({flag for p in each.params for flag in p.opts} for each in cli.commands.values())
    assert all("--verbose" in own for own in flags if "--backend" in own)


@pytest.mark.usefixtures("rtx")
def test_tensorrts_log_is_printed_only_on_request(run, model):
    words = ("convert", model("plain"), "--backend", "tensorrt-rtx", "--force", "-o", "out.onnx")
    assert "[TensorRT verbose]" in run(*words, "--verbose")
    assert "[TensorRT" not in run(*words)


def test_a_workers_log_reaches_the_terminal(run, model):
    logged = run("search", model("plain"), "--backend", "cpu", "--trials", 1, "-v")
    assert "[I:onnxruntime" in logged
    assert "x1b" not in logged
