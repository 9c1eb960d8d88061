"""A model that draws random numbers is searched only if a candidate could match its reference."""

import numpy as np
import onnx
import pytest

import tacticopt
from tacticopt import InputError
from tests import cases
from tests.cases import node, value

REFUSAL = r"(?s)\(RandomNormalLike\).*l2 error.*turn the noise off"


def drawing(tmp_path, **seed):
    nodes = [
        node("RandomNormalLike", ["x"], "draws", **seed),
        node("Mul", ["draws", "strength"], "noise"),
        node("Add", ["x", "noise"], "y"),
    ]
    inputs = [value("x", [4, 16]), value("strength", [4, 16])]
    onnx.save(cases.model(nodes, inputs, [value("y", [4, 16])]), tmp_path / "m.onnx")
    return tmp_path / "m.onnx"


def search_on_cpu(path):
    return tacticopt.search(path, store=path.parent / "store", backend="cpu", trials=1)


def test_noise_that_fails_the_gate_is_refused(tmp_path):
    with pytest.raises(InputError, match=REFUSAL):
        search_on_cpu(drawing(tmp_path))


def test_a_seed_is_enough_on_the_cpu(tmp_path):
    assert search_on_cpu(drawing(tmp_path, seed=7.0)).record.accuracy.passed


def test_a_seed_is_not_enough_for_tensorrt(tmp_path, noisy, search):
    backend = noisy()
    with pytest.raises(InputError, match=REFUSAL) as refusal:
        search(backend, path=drawing(tmp_path, seed=7.0), trials=2)
    assert "TensorRT ignores a seed" in str(refusal.value)
    assert not backend.builds


def test_noise_that_is_turned_off_is_searched(tmp_path, noisy, search):
    np.savez(tmp_path / "quiet.npz", x=np.ones((4, 16)), strength=np.zeros((4, 16)))
    path = drawing(tmp_path, seed=7.0)
    result = search(noisy(), path=path, inputs=tmp_path / "quiet.npz", trials=1)
    assert result.record.accuracy.passed
