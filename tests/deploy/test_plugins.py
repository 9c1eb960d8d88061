"""An engine runs only with the plugins that it was checked with."""

from dataclasses import replace

import pytest

import tacticopt
from tacticopt.backends.cpu import runtime
from tacticopt.backends.matching import plugins_to_build_with, stored_plan
from tacticopt.core.files import sha256_file
from tacticopt.core.records.request import Features
from tacticopt.export.triton import export_triton
from tacticopt.store.entry import Entry
from tests.fakes.noisy import NoisyRuntime


@pytest.fixture
def loaded(monkeypatch):
    """The plugins that reach the back end."""
    seen, open_model = [], runtime.open_model

    def recording(path, options, plugins):
        seen.extend(plugins)
        return open_model(path, options, ())

    monkeypatch.setattr(runtime, "open_model", recording)
    return seen


def tune_with(tuned, plugin, **features):
    plugin.write_text("as searched")
    request = replace(
        tuned.record.request, plugins_sha256=(sha256_file(plugin),), features=Features(**features)
    )
    tuned.add("demo", request=request, plugins=(str(plugin),))
    return plugin


@pytest.mark.parametrize("name", ["libops.so", "ops.py"])
def test_a_replaced_plugin_is_refused_by_name(tuned, tmp_path, loaded, command, name):
    plugin = tune_with(tuned, tmp_path / name)
    tacticopt.load("demo", "store").close()
    assert loaded.pop() == str(plugin)
    plugin.write_text("replaced")
    for given in (None, [name]):
        with pytest.raises(tacticopt.InputError, match=f"{name} is not the file"):
            tacticopt.load("demo", "store", plugins=given)
    for words in (["verify"], ["bench"], ["profile"], ["plan", "--p99", "1ms"]):
        said = command(*words, "demo", "--store", "store", status=2).stderr
        assert f"{plugin} is not the file" in said
    assert loaded == []


def test_a_moved_plugin_is_asked_for_and_may_bring_others(tuned, tmp_path, loaded, command):
    moved = tune_with(tuned, tmp_path / "libops.so").rename(tmp_path / "moved.so")
    with pytest.raises(tacticopt.InputError, match=r"libops\.so, which is not there"):
        tacticopt.load("demo", "store")
    # An export loads nothing.
    command("export", "demo", "--store", "store", "--format", "triton", "--output", "models")
    (other := tmp_path / "other.so").write_text("more")
    tacticopt.load("demo", "store", plugins=[moved, other]).close()
    assert loaded == [str(moved), str(other)]


def test_an_embedded_library_need_not_exist(tuned, tmp_path, loaded):
    tune_with(tuned, tmp_path / "libops.so", embed_plugins=True).unlink()
    tacticopt.load("demo", tuned.store.root).close()
    assert loaded == []


@pytest.mark.parametrize("is_ahead_of_time", [True, False])
def test_a_python_plugin_is_needed_only_if_the_engine_fails_without_it(
    noisy, search, tmp_path, monkeypatch, is_ahead_of_time
):
    (plugin := tmp_path / "ops.py").write_text("")
    load = NoisyRuntime.open

    def open_if_registered(runtime, plan):
        # A process keeps what it has imported.
        runtime.has_plugin = getattr(runtime, "has_plugin", False) or bool(plan.plugins)
        if not (runtime.has_plugin or is_ahead_of_time):
            raise tacticopt.BackendError("Cannot find plugin")
        return load(runtime, plan)

    monkeypatch.setattr(NoisyRuntime, "open", open_if_registered)
    entry = Entry.read(search(noisy(version="10.16"), trials=1, plugins=[plugin]).entry)
    plan = stored_plan(entry.folder, entry.record)
    assert plan.plugins == (() if is_ahead_of_time else (str(plugin),))
    assert plugins_to_build_with(entry.record, plan) == (str(plugin),)
    if is_ahead_of_time:
        plugin.unlink()
        export_triton([entry], tmp_path / "models", "demo", print)
        assert (tmp_path / "models/demo/config.pbtxt").exists()
    else:
        with pytest.raises(tacticopt.InputError, match="aot_impl"):
            export_triton([entry], tmp_path / "models", "demo", print)
