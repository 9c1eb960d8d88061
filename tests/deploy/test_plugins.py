"""An engine runs only with the plugins that it was checked with."""

from dataclasses import replace

import pytest

import tacticopt
from tacticopt.backends.cpu import runtime
from tacticopt.core.files import sha256_file
from tacticopt.core.records.request import Features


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
