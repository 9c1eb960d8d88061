"""Paths that can name no file, wherever one is taken."""

import click
import pytest

import tacticopt
from tacticopt.cli.running import LazyCommands

NOWHERE = "~nobody9/x"


def path_options():
    for name, each in LazyCommands().items():
        for parameter in each.params:
            if isinstance(parameter.type, click.Path):
                flag = [parameter.opts[0]] * isinstance(parameter, click.Option)
                yield pytest.param([name, *flag], id=f"{name} {parameter.name}")


@pytest.mark.parametrize("words", list(path_options()))
def test_an_unknown_users_home_is_refused_in_every_path(command, tmp_path, words):
    assert "no such user" in command(*words, NOWHERE, status=2).stderr
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["path", "show", "verify", "bench", "profile", "plan", "report"])
def test_and_in_the_place_of_an_entry(command, name):
    goal = ["--p99", "1ms"] * (name == "plan")
    assert "no such user" in command(name, NOWHERE, *goal, status=2).stderr


def test_and_in_a_manifest_and_the_environment(command, tmp_path, monkeypatch):
    (tmp_path / "tacticopt.toml").write_text(f'store = "{NOWHERE}"\n[[models]]\npath = "a.onnx"')
    assert "no such user" in command("rebuild", status=2).stderr
    monkeypatch.setenv("TACTICOPT_STORE", NOWHERE)
    assert "no such user" in command("list", status=2).stderr


@pytest.mark.parametrize("path", [NOWHERE, "a\0b", "x" * 300, "loop"], ids=range(4))
def test_python_gets_a_plain_error_too(tmp_path, monkeypatch, path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "loop").symlink_to("loop")
    for call in (tacticopt.search, tacticopt.load, lambda store: tacticopt.load("a", store)):
        with pytest.raises(tacticopt.InputError, match="Check the"):
            call(path)


def test_a_tilde_that_no_shell_expanded_is_the_home_folder(command, tuned, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    command("export", "demo", "--store=~/store", "--output=~/out")
    assert (tmp_path / "out" / "model.onnx").is_file()


def test_a_file_may_begin_with_a_tilde(command, tuned, tmp_path):
    tuned.store.root.rename(tmp_path / "~old")
    assert "demo" in command("list", "--store", "~old").stdout
