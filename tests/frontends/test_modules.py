"""PyTorch modules, with the real exporter. Only the process that runs these imports torch."""

from dataclasses import dataclass

import numpy as np
import onnxruntime
import pytest

import tacticopt
from tests.searching import Recorder

pytestmark = pytest.mark.xdist_group("torch")

SETTINGS = {"scale": 2.0}


def scaled(self, x):
    return self.drop(self.linear(x)) * SETTINGS["scale"]


def test_a_module_is_tuned_once_and_loaded(torch, module_of, tmp_path):
    module, where = module_of(scaled), {"store": tmp_path / "store", "backend": "cpu"}
    loader = torch.utils.data.DataLoader([(torch.randn(4), 1) for _ in range(6)], batch_size=4)
    options = {"inputs": loader, "dims": {"batch": (1, 4, 8)}, "trials": 1}
    with tacticopt.load(module, build=options, **where) as engine:
        assert engine.outputs[0].dims == ("batch", 3)
    assert module.drop.training
    progress = Recorder()
    assert tacticopt.search(module, progress=progress, **options, **where).status == "cached"
    assert progress.stages == ["Tracing Net"]
    with tacticopt.load(module, **where) as engine, torch.no_grad():
        for x in (torch.randn(1, 4), torch.randn(8, 4)):
            found = engine({"x": x.numpy()})["output"]
            np.testing.assert_allclose(found, module.eval()(x), atol=1e-5)
        module.linear.bias[0] += 1
    with pytest.raises(tacticopt.NoMatchingEntryError, match="this Net"):
        tacticopt.load(module, **where)


def test_whatever_changes_the_graph_changes_the_key(torch, module_of, monkeypatch):
    from tacticopt.frontends.calls import Call, Input
    from tacticopt.frontends.tracing import ModuleTrace

    module, offset = module_of(scaled), torch.zeros(3)
    call = Call((Input("x", "float32", (2, 4)),), '[[{"tensor": "x"}], {}]')
    keys = [ModuleTrace(module, call).fingerprint]
    for change in (
        lambda: module.linear.weight.data[0].add_(1e-6),
        lambda: monkeypatch.setitem(SETTINGS, "scale", 3.0),
        lambda: module.linear.register_forward_hook(lambda _, x, y: y + offset),
        lambda: offset.add_(1),
        lambda: setattr(module, "forward", lambda x: module.linear(x).relu()),
    ):
        change()
        keys.append(ModuleTrace(module, call).fingerprint)
    assert len(set(keys)) == len(keys)
    assert ModuleTrace(module.eval(), call).fingerprint == keys[-1]


def test_keywords_constants_and_nested_results(torch, module_of, export):
    @dataclass
    class Result:
        logits: object
        parts: object
        loss: object = None

    def forward(self, x, mask=None, flip=False):
        y = self.linear(x) * mask[..., None]
        return Result(-y if flip else y, {"x": x, "sums": [y.sum(1)]})

    module = module_of(forward)
    example = {"flip": True, "mask": torch.ones(1, 5), "x": np.zeros((1, 5, 4))}
    path = export(module, inputs=example, dims="batch=1:1:4,sequence=1:5:9")
    session = onnxruntime.InferenceSession(path)
    assert {each.name: each.shape for each in session.get_outputs()} == {
        "logits": ["batch", "sequence", 3],
        "parts_x": ["batch", "sequence", 4],
        "parts_sums_0": ["batch", 3],
    }
    x, mask = torch.randn(3, 9, 4), torch.rand(3, 9)
    (found,) = session.run(["logits"], {"x": x.numpy(), "mask": mask.numpy()})
    np.testing.assert_allclose(found, module(x, mask, True).logits.detach(), atol=1e-5)
    assert __file__.encode() not in path.read_bytes()


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_traced_module_needs_only_shapes(torch, module_of, export):
    x = torch.randn(2, 4)
    module = torch.jit.trace(module_of(scaled).eval(), x)
    path = export(module, min_shapes="x:1x4", max_shapes="x:8x4")
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, module(x).detach(), atol=1e-5)
    assert export(module, inputs=x, dims={"batch": 2}) == path


@pytest.mark.parametrize(
    ("forward", "keywords", "message"),
    [
        (scaled, {"inputs": None}, "needs an example"),
        (scaled, {"inputs": np.zeros((2, 5), "f")}, "cannot export Net"),
        (scaled, {"dims": "sequence=2:4:8"}, "Axis 1 of 'x' cannot be open: Net fixes it at 4"),
        (scaled, {"dims": "length=2:8:9"}, r"open axes are axis 1 of 'x' \(length\)"),
        (lambda self, x: None, {}, "returns no tensor"),
        (lambda self, x: x if x.sum() > 0 else -x, {}, r"(?s)data-dependent.*torch.cond"),
        (lambda self, x: x + 1 if x.shape[0] < 5 else -x, {"dims": "batch=1:2:8"}, "up to 4"),
    ],
)
def test_what_cannot_be_exported_is_explained(module_of, export, forward, keywords, message):
    module = module_of(forward)
    with pytest.raises(tacticopt.InputError, match=message):
        export(module, **{"inputs": np.zeros((2, 4), "f"), **keywords})
    assert module.training


def test_a_branch_that_no_bound_shows_is_refused(torch, module_of, export):
    module = module_of(lambda self, x: self.linear(x) * (2 if x.shape[1] % 4 else 1))
    with pytest.raises(tacticopt.InputError, match="wrong at x:2x5x4"):
        export(module, inputs=torch.randn(2, 8, 4), dims={"sequence": (4, 8, 16)})


def test_a_random_module_is_not_taken_for_one_that_branches(torch, module_of, export):
    module = module_of(lambda self, x: torch.randn_like(self.linear(x)))
    assert export(module, inputs=torch.randn(2, 4), dims={"batch": (1, 2, 4)}).is_file()


def test_a_module_whose_eval_merges_weights_is_left_as_it_was(torch, module_of, export):
    def train(self, mode=True):
        if mode != self.training:
            self.linear.weight.data += -0.1 if mode else 0.1
        return torch.nn.Module.train(self, mode)

    module = module_of(scaled)
    type(module).train = train
    x, weight = torch.randn(2, 4), module.linear.weight.clone()
    path = export(module, inputs=x)
    assert module.training
    assert torch.equal(module.linear.weight, weight)
    (found,) = onnxruntime.InferenceSession(path).run(None, {"x": x.numpy()})
    np.testing.assert_allclose(found, module.eval()(x).detach(), atol=1e-5)
