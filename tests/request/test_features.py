"""Builder features as typed: their spellings, their refusals, and their place in the key."""

import shlex
from dataclasses import replace
from pathlib import Path

import pytest

from tacticopt import InputError
from tacticopt.backends.matching import _compatible
from tacticopt.cli.main import cli, main
from tacticopt.core.records.commands import spell_features
from tacticopt.core.records.interface import Interface
from tacticopt.core.records.request import Features, Request, Target
from tacticopt.model.reading import read_model
from tacticopt.request.features import find_python_plugins, parse_features
from tacticopt.request.resolve import Options
from tacticopt.store.entry import Entry
from tests.networks import residual_network, save

H100 = Target("tensorrt", "10.3.0.26", "NVIDIA H100", 132, "Linux", "x86_64", "9.0")


@pytest.fixture
def parsed(tmp_path):
    path = save(residual_network(), tmp_path)

    def parse(line):
        given = (
            cli.commands["search"].make_context("search", [str(path), *shlex.split(line)]).params
        )
        plugins = [tmp_path / name for name in given["plugins"]]
        interface = Interface(read_model(path), Request())
        return parse_features(Options.from_keywords(given).features, interface, plugins)

    return parse


@pytest.mark.parametrize(
    "line",
    [
        "--sparsity --refit --strip-weights --weight-streaming --weight-budget 1GiB",
        "--version-compatible --exclude-lean-runtime --hardware-compatibility ampere+",
        "--input-format image=hwc --layer-precision '*=fp16' --layer-precision 'a b=fp32'",
        "--dla-core 0 --gpu-fallback --preview=-one,+two",
    ],
)
def test_features_are_spelled_as_they_are_typed(parsed, line):
    assert sorted(spell_features(parsed(line))) == sorted(shlex.split(line))
    assert set(Request(features=parsed(line)).canonical()) == {"features"}


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ("", "--hardware-compatibility none --input-format chw --output-format logits=CHW"),
        ("--weight-budget 1024", "--weight-streaming --weight-budget 1GiB"),
        ("--input-format hwc", "--input-format image=HWC --input-format chw32"),
        ("--preview +profileSharing0806", "--preview PROFILE_SHARING_0806"),
        (
            "--hardware-compatibility sameComputeCapability",
            "--hardware-compatibility same-compute-capability",
        ),
    ],
)
def test_two_spellings_have_one_key(parsed, one, other):
    assert parsed(one) == parsed(other)


def test_only_the_features_that_are_asked_for_are_in_the_key():
    assert Request(features=Features(refit=True)).canonical() == {"features": {"refit": True}}
    assert Request().canonical() == {}


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("--exclude-lean-runtime", "needs --version-compatible"),
        ("--gpu-fallback", "needs --dla-core"),
        ("--embed-plugins --plugin ops.py", "needs a library"),
        ("--dla-core -1", "numbered from 0"),
        ("--dla-core 0 --weight-streaming", "neither stream"),
        ("--hardware-compatibility hopper", r"ampere\+"),
        ("--weight-budget 120%", "0% to 100%"),
        ("--weight-budget lots", "not a size"),
        ("--input-format nhwc", "hwc"),
        ("--input-format imag=hwc", "image"),
        ("--input-format hwc8", "--input-type image=fp16"),
        ("--output-format hwc", "3 or more axes"),
        ("--layer-precision stem:fp16", "like '/head"),
        ("--layer-precision stem=int8", "fp32, fp16 or bf16"),
        ("--preview 'a b'", "profileSharing"),
    ],
)
def test_a_bad_feature_is_refused_with_its_cure(parsed, line, message):
    with pytest.raises(InputError, match=message):
        parsed(line)


@pytest.mark.parametrize("name", ["no_such_module", "json.nothing", "sys", "a b", "gone.py"])
def test_a_python_plugin_must_be_a_file(tmp_path, name):
    with pytest.raises(InputError, match=name):
        find_python_plugins(name, tmp_path)


@pytest.mark.parametrize("words", [["--refit"], ["--python-plugin", "json"]], ids=str)
def test_the_processor_refuses_tensorrts_features(model, tmp_path, capsys, words):
    where = ["--backend", "cpu", "--store", str(tmp_path / "store")]
    with pytest.raises(SystemExit, match="2"):
        main(["search", str(model("plain")), *where, *words])
    assert "TensorRT" in capsys.readouterr().err


def test_help_puts_every_option_under_a_heading(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["search", "--help"])
    page = capsys.readouterr().out
    assert page.index("Effort:") < page.index("  --trials") < page.index("  --refit")
    assert all(f" {each.opts[0]}" in page for each in cli.commands["search"].params[1:])
    assert "--allow-host-code" in [each.opts[0] for each in cli.commands["bench"].params]


@pytest.mark.parametrize(
    ("features", "here", "fits"),
    [
        ({}, {"version": "10.4.0.1"}, False),
        ({"version_compatible": True}, {"version": "10.16.1.11"}, True),
        ({"version_compatible": True}, {"version": "10.0.1.6"}, False),
        ({"version_compatible": True}, {"device": "NVIDIA H200"}, False),
        ({"version_compatible": True, "exclude_lean_runtime": True}, {"version": "10.4"}, False),
        ({"hardware_compatibility": "ampere+"}, {"compute_capability": "12.0", "cores": 9}, True),
        ({"hardware_compatibility": "ampere+"}, {"compute_capability": "7.5"}, False),
        ({"hardware_compatibility": "ampere+"}, {"os": "Windows"}, False),
        ({"hardware_compatibility": "same-compute-capability"}, {"device": "NVIDIA H200"}, True),
        (
            {"hardware_compatibility": "same-compute-capability"},
            {"compute_capability": "8.9"},
            False,
        ),
    ],
    ids=str,
)
def test_a_compatible_engine_is_found_where_it_was_built_to_run(tuned, features, here, fits):
    request = replace(tuned.record.request, features=Features(**features))
    entries = [
        Entry(Path(), replace(tuned.record, request=request, target=target))
        for target in (H100, replace(H100, version="10.2.0.1", cores=1))
    ]
    assert _compatible(entries, replace(H100, **here)) == entries[:fits]
