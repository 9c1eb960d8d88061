"""The README's example, from a trained PyTorch module to a loaded engine, on real TensorRT."""

import re
from functools import partial

import pytest

import tacticopt
from tests.conftest import ROOT

pytestmark = [pytest.mark.gpu, pytest.mark.downloads]


def test_the_readmes_module_becomes_an_engine(tmp_path, monkeypatch, sources):
    torch, timm = pytest.importorskip("torch"), pytest.importorskip("timm")
    data = pytest.importorskip("skimage.data")
    blocks = re.findall(r"(?ms)^```python\n(.*?)^```", (ROOT / "README.md").read_text("utf-8"))
    (example,) = (block for block in blocks if "search(module" in block)
    monkeypatch.chdir(tmp_path)
    shortened = partial(tacticopt.search, trials=3, tactic_sources=sources)
    monkeypatch.setattr(tacticopt, "search", shortened)
    photos = [each()[:224, :224] for each in (data.chelsea, data.coffee, data.astronaut)]
    images = (torch.stack(list(map(torch.tensor, photos))).permute(0, 3, 1, 2) / 255 - 0.45) / 0.23
    module = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    names = {"tacticopt": tacticopt, "module": module, "images": images.contiguous()}
    exec(example, names)
    with names["engine"] as engine, torch.no_grad():
        expected = module(images)
        found = torch.as_tensor(engine({"x": names["images"].numpy()})["output"])
        assert (found - expected).norm() < 0.01 * expected.norm()
    exec(example, names)
    names["engine"].close()
    assert names["result"].status == "cached"


def test_a_recurrent_layers_sequence_stays_open(tmp_path, sources):
    torch = pytest.importorskip("torch")
    module, x = torch.nn.GRU(4, 3, batch_first=True), torch.randn(2, 9, 4)
    options = {"inputs": x[:, :5], "dims": "sequence=2:5:9", "trials": 2, "tactic_sources": sources}
    with tacticopt.load(module, tmp_path, build=options) as engine, torch.no_grad():
        assert engine.outputs[0].dims == (2, "sequence", 3)
        found = torch.as_tensor(engine({"input": x.numpy()})["output_0"])
        torch.testing.assert_close(found, module(x)[0], atol=0.02, rtol=0)
    assert tacticopt.search(module, store=tmp_path, **options).status == "cached"
