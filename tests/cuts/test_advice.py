"""A refusal ends in the options for a part, and those work as they are printed."""

import re
import shlex

import numpy as np
import pytest

import tacticopt
from tacticopt.backends.preparation import prepare_and_build
from tacticopt.backends.tensorrt.build.builder import TensorRTBuilder
from tacticopt.backends.tensorrt.library import import_library
from tacticopt.core.errors import BackendError
from tacticopt.data.shapes.resolve import ShapeOptions
from tests.backends.sources import source_of
from tests.cuts import models
from tests.fakes.tensorrt import StandInBackend

CONVERT = ("--backend", "tensorrt-rtx", "--precision", "tf32", "--output", "part.onnx")
SEARCH = ("--backend", "cpu", "--trials", 1)
PARTS = [
    (models.detector, [], "--outputs scores,boxes"),
    (models.padded_with_zeros, ["--dim", "length=8:40:64"], "--outputs y"),
    (models.thresholded, [], "--outputs y"),
    (models.voice, ["--dim", "tokens=8:40:64"], "--from latents"),
    (models.with_plugin, [], "--outputs d,y,side"),
]


@pytest.fixture
def rtx(rtx, reference_in_process):
    return rtx


def cure(done):
    return shlex.split(done.stderr.splitlines()[-1])


@pytest.mark.parametrize(("case", "given", "options"), PARTS)
def test_the_part_that_is_offered_builds(rtx, saved, command, tmp_path, case, given, options):
    words = ["convert", saved(case), *given, *CONVERT]
    refused = command(*words, status=2)
    assert cure(refused) == options.split()
    assert "build of it failed" not in refused.stderr
    assert int(re.search(r"(\d+)% of the model's work", refused.stderr)[1]) > 90
    shapes = command(*words, *cure(refused), "--json").json["shapes"]
    builder = TensorRTBuilder(rtx, None)
    ranges = {
        f"{end}_shapes": {n: s[end] for n, s in shapes.items()} for end in ("min", "opt", "max")
    }
    source = source_of(tmp_path / "part.onnx", builder, tmp_path, shapes=ShapeOptions(**ranges))
    prepare_and_build(builder, source, {"precision": "tf32"}, tmp_path)
    assert (tmp_path / "model.engine").stat().st_size


class RealBuilds(StandInBackend):
    def builder(self, runtime):
        return TensorRTBuilder(import_library("tensorrt-rtx", "tensorrt_rtx"), None)


@pytest.mark.parametrize(("case", "given", "options"), PARTS)
def test_a_search_on_tensorrt_offers_the_same_part(rtx, saved, search, case, given, options):
    with pytest.raises(tacticopt.InputError) as refused:
        search(RealBuilds(), path=saved(case), shapes=ShapeOptions(dims=given[1:]), trials=1)
    assert shlex.split(refused.value.cure.splitlines()[-1]) == options.split()
    assert "build of it failed" not in refused.value.cure


def test_a_part_that_parses_and_does_not_build_is_said_to(rtx, saved, command, monkeypatch):
    def fail(*arguments):
        raise BackendError("no tactic")

    monkeypatch.setattr(TensorRTBuilder, "build_engine", fail)
    refused = command("convert", saved(models.detector), *CONVERT, status=2)
    assert "A first build of it failed, as others may: no tactic" in refused.stderr


def test_options_that_the_part_cannot_keep_are_named(rtx, saved, command):
    refused = command("convert", saved(models.detector), "--gate", "abs", *CONVERT, status=2)
    assert "Leave out --gate, and add this" in refused.stderr


def test_a_cut_that_still_holds_the_operator_gets_a_narrower_one(rtx, saved, command):
    refused = command("convert", saved(models.detector), "--from", "map", *CONVERT, status=2)
    assert "in the place of yours" in refused.stderr
    assert cure(refused) == ["--from", "map", "--outputs", "scores,boxes"]


def test_a_model_that_is_nothing_but_the_operator_gets_no_options(rtx, command, saved):
    refused = command("convert", saved(models.only_nonzero), *CONVERT, status=2)
    assert "NonZero" in refused.stderr
    assert "--outputs" not in refused.stderr


def test_a_search_of_a_random_model_leads_to_an_engine_that_joins_up(saved, command, tmp_path):
    given = {"x": np.zeros(40, "f")}
    np.savez(tmp_path / "x.npz", **given)
    words = ["search", path := saved(models.voice), "--inputs", "x.npz", *SEARCH]
    command(*words, *cure(command(*words, status=2)))
    remainder = command("export", path, "--format", "onnx", "-o", "v.onnx", "--json").json[
        "remainder"
    ]
    with tacticopt.load(path, backend="cpu") as engine:
        found = models.joined(remainder, engine, given)["sound"]
    np.testing.assert_allclose(found, models.run(path, given)["sound"], atol=1e-4)


def test_python_is_given_keywords(saved, tmp_path):
    with pytest.raises(tacticopt.InputError, match=r'outputs="d,y,side"$'):
        tacticopt.search(saved(models.with_plugin), store=tmp_path / "s", backend="cpu", trials=1)
