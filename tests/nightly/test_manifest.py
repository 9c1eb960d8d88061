import inspect
from dataclasses import replace

import pytest

import tacticopt
from tacticopt import InputError
from tacticopt.data.shapes.grammar import parse_dims, parse_shapes
from tacticopt.nightly.manifest import SHARED_KEYS, read_manifest, store_of
from tests.conftest import ROOT

MANIFEST = """
store = "my engines"
budget = "1h30m"

[defaults]
precision = ["fp16", "tf32"]
budget = 600

[[models]]
path = "modèles/a b.onnx"
name = "a"
dims = { batch = [1, 8, 32] }
shapes = { "x:0" = [1, 3] }
min_gain = "5%"

[[models]]
path = "b.onnx"
budget = "2m"
"""


@pytest.fixture
def read(tmp_path):
    def run(text, encoding="utf-8", **overrides):
        (tmp_path / "tacticopt.toml").write_bytes(text.encode(encoding))
        return read_manifest(tmp_path / "tacticopt.toml", overrides)

    return run


def test_defaults_own_options_and_the_command_line_in_that_order(read, tmp_path):
    manifest = read(MANIFEST, device="0,1")
    a, b = manifest.configs
    assert (store_of(manifest.path), manifest.budget_s) == (tmp_path / "my engines", 5400)
    assert (a.path, a.limits.budget_s, a.min_gain) == (tmp_path / "modèles/a b.onnx", 600, 0.05)
    assert parse_dims(a.options.shapes.dims) == {"batch": (1, 8, 32)}
    assert parse_shapes(a.options.shapes.shapes) == {"x:0": (1, 3)}
    assert (b.name, b.limits.budget_s, b.min_gain) == ("b", 120, 0.03)
    assert (b.options.precision, b.machines.devices) == ("fp16,tf32", (0, 1))


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_as_windows_saves_it(read, encoding):
    spelled = MANIFEST.replace("min_gain", "Min-Gain").replace("[[models]]", "[[Model]]")
    spelled = spelled.replace('"modèles/a b.onnx"', r"'modèles\a b.onnx'")
    assert read(spelled.replace("\n", "\r\n"), encoding) == read(MANIFEST)


def test_models_may_be_tables_by_name(read):
    by_name = read('[models.b]\npath = "x.onnx"\nno-cuda-graph = true').configs
    assert by_name == read('[[models]]\npath = "x.onnx"\nname = "b"\ncuda_graph = false').configs
    assert by_name[0].options == replace(by_name[0].options, cuda_graph=False)


def test_numbers_may_be_text_as_on_the_command_line(read):
    spelled = read('[[models]]\npath = "x.onnx"\ntrials = "3"\ntolerance = "1e-3"')
    assert spelled == read('[[models]]\npath = "x.onnx"\ntrials = 3\ntolerance = 0.001')


def test_every_option_of_a_search_has_a_key():
    own = {"model", "store", "name", "progress"}
    arguments = set(inspect.signature(tacticopt.search).parameters) - own
    assert {key for key in arguments if not {key, f"{key}s"} & set(SHARED_KEYS)} == set()


def test_the_example_reads():
    assert len(read_manifest(ROOT / "examples/tacticopt.toml", {}).configs) == 1


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "lists no models"),
        ("[[models]]\npath = a.onnx", "not valid TOML.*line 2"),
        ('[[models]]\rpath\xa0= "a"', r"line 2.*path\\xa0="),
        ('[[models]]\npath = "a"\ninputs = " "', "inputs: it is empty"),
        ('precision = "fp16"', r"under \[defaults\]"),
        ('[[models]]\nname = "a"', "model 1: it has no path"),
        ('[[models]]\npath = "a"\ntolerence = 1', "Did you mean 'tolerance'"),
        ('[[models]]\npath = "a"\ntrials = "x"', "model 1, trials: 'x' is not a whole number"),
        ('[[models]]\npath = "a"\ntrials = 0', "cannot have 0 trials"),
        ('[[models]]\npath = "a"\nmin_gain = 3', '"3%"'),
        ('[[models]]\npath = "a"\nrequire_tensorrt = 10.10', "in quotes"),
        ('[[models]]\npath = "a"\nset = { threads = [1.5] }', "whole number"),
        ('[[models]]\npath = "a"\ndim = "b=1"\ndims = "b=2"', "twice"),
        ('[[models]]\npath = "x/a.onnx"\n[[models]]\npath = "y/A.onnx"', "is taken"),
        ('[[models]]\npath = "a b.onnx"', 'cannot be an entry\'s name.*name = "a-b"'),
        ('models = ["a.onnx"]', "table"),
    ],
)
def test_a_mistake_is_named_with_its_place(read, text, words):
    with pytest.raises(InputError, match=f"(?s){words}"):
        read(text)
