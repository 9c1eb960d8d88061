"""From a PyTorch module to a loaded engine, on real TensorRT."""

import re
from functools import partial

import pytest

import tacticopt
from tests.conftest import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.downloads]


def test_the_readmes_module_becomes_an_engine(tmp_path, monkeypatch, sources):
    pytest.importorskip("torch")
    example = re.search(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))[1]
    monkeypatch.chdir(tmp_path)
    shortened = partial(tacticopt.optimize, trials=3, tactic_sources=sources, min_speedup=0)
    monkeypatch.setattr(tacticopt, "optimize", shortened)
    names = {}
    exec(example, names)
    assert tacticopt.status(names["model"]).engine_calls == {"Sequential": 1}
    expected = tacticopt.restore(names["model"])(names["images"]).detach()
    assert (names["features"] - expected).norm() < 0.01 * expected.norm()


def test_a_trained_module_becomes_an_engine(tmp_path, sources):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    data = pytest.importorskip("skimage.data")
    photos = [each()[:224, :224] for each in (data.chelsea, data.coffee, data.astronaut)]
    pixels = torch.stack(list(map(torch.tensor, photos))).permute(0, 3, 1, 2).contiguous()
    images = (pixels / 255 - 0.45) / 0.23
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    options = {"inputs": images, "dims": "batch=1:8:32", "trials": 3, "tactic_sources": sources}
    result = tacticopt.search(module, store=tmp_path, **options)
    with tacticopt.load(result.entry) as engine, torch.no_grad():
        expected = module(images)
        found = torch.as_tensor(engine({"x": images.numpy()})["output"])
        assert (found - expected).norm() < 0.01 * expected.norm()
    assert tacticopt.search(module, store=tmp_path, **options).status == "cached"


def test_a_recurrent_layers_sequence_stays_dynamic(tmp_path, sources):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.GRU(4, 3, batch_first=True), torch.randn(2, 9, 4)
    options = {"inputs": x[:, :5], "dims": "sequence=2:5:9", "trials": 2, "tactic_sources": sources}
    with tacticopt.load(module, tmp_path, build=options) as engine, torch.no_grad():
        assert engine.outputs[0].dims == (2, "sequence", 3)
        found = torch.as_tensor(engine({"input": x.numpy()})["output_0"])
        torch.testing.assert_close(found, module(x)[0], atol=0.02, rtol=0)
    assert tacticopt.search(module, store=tmp_path, **options).status == "cached"
