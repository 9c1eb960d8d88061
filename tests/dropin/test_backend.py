"""`torch.compile(module, backend="tacticopt")`."""

import copy
import re

import pytest
import torch
from torch.testing import assert_close

from tacticopt.deploy.engine import Engine
from tacticopt.dropin.backend import backend
from tests.conftest import ROOT
from tests.dropin.conftest import QUICK
from tests.dropin.models import Net, halved, rows, with_forward
from tests.searching import Recorder

AWKWARD = ("self", "graph", "class", "torch", "a b")


@pytest.fixture
def compiled(tmp_path):
    torch.compiler.reset()
    yield lambda module, options=(), **more: torch.compile(
        module,
        **{"backend": backend, **more},
        options={**QUICK, "store": tmp_path, **dict(options)},
    )
    torch.compiler.reset()


@pytest.fixture
def engine_calls(monkeypatch):
    made, call = [], Engine.__call__
    monkeypatch.setattr(Engine, "__call__", lambda *given: made.append(1) or call(*given))
    return made


def test_the_entry_point_gives_each_instance_its_own_engine(
    compiled, engine_calls, tmp_path, monkeypatch
):
    from torch._dynamo.backends import registry

    declared = re.search(r"entry-points\.(\w+\]\n.*)", (ROOT / "pyproject.toml").read_text())[1]
    (installed := tmp_path / "site/installed-1.dist-info").mkdir(parents=True)
    (installed / "METADATA").write_text("Name: installed\nVersion: 1\n")
    (installed / "entry_points.txt").write_text("[" + declared.replace('"', ""))
    monkeypatch.syspath_prepend(installed.parent)
    registry._discover_entrypoint_backends.cache_clear()
    registry._discover_entrypoint_backends()
    modules = [Net(), Net(seed=1)]
    fast = [compiled(each, backend="tacticopt") for each in modules]
    for each in fast:
        each(rows(3))
    engine_calls.clear()
    for seed, each in enumerate(fast):
        assert_close(each(rows(3, seed=1)).scores, Net(seed)(rows(3, seed=1)).scores)
    assert len(engine_calls) == 2
    modules[0].body[1].running_mean.data.add_(1)
    assert_close(fast[0](rows(3)).scores, copy.deepcopy(modules[0])(rows(3)).scores)


def test_dynamic_sizes_come_from_the_tensors(compiled, engine_calls):
    module = with_forward(lambda self, x: self.norm(self.linear(x)).reshape(x.shape[0] * 2, 2))
    # Dynamo passes its epsilon as a tensor.
    module.norm = torch.nn.LayerNorm(4).eval()
    module.half()
    fast = compiled(module, {"calls": 2, "dims": "batch=2:4:32"}, dynamic=True)
    fast(rows(3).half())
    assert not engine_calls
    fast(rows(5).half())
    engine_calls.clear()
    for count in (2, 29, 40):
        assert_close(fast(rows(count).half()), module(rows(count).half()), atol=2e-2, rtol=0)
    assert len(engine_calls) == 2


def test_a_view_stays_one_across_a_graph_break(compiled):
    def forward(self, x):
        y = self.linear(x)
        left = y[:, :2]
        torch._dynamo.graph_break()
        left.zero_()
        return y

    fast = compiled(module := with_forward(forward))
    for _ in range(2):
        assert_close(fast(rows(3)), module(rows(3)))


class Block(torch.nn.Module):
    def __init__(self, is_odd=False):
        super().__init__()
        self.first, self.second = torch.nn.Linear(4, 4), torch.nn.Linear(4, 4)
        self.is_odd = is_odd

    def forward(self, x, count):
        y = self.first(x).reshape(count, 2, 2).flip(1).flatten(1)
        return self.second(halved(y) if self.is_odd else y)  # may have no translation


@pytest.mark.parametrize(("dynamic", "dtype"), [(False, torch.float32), (True, torch.float16)])
def test_the_submodules_around_an_operator_without_an_export_get_engines(
    compiled, engine_calls, dynamic, dtype
):
    def forward(self, x):
        count = x.shape[0]
        return self.blocks[0](self.blocks[1](x, count), count) + x

    module, progress = with_forward(forward), Recorder()
    module.blocks = torch.nn.ModuleList([Block(), Block(is_odd=True)]).eval()
    fast = compiled(module.to(dtype), {"progress": progress}, dynamic=dynamic)
    fast(rows(3).to(dtype))
    assert {each.removeprefix("Tuning ") for each in progress.stages if "Tuning" in each} == {
        *("Graph", "blocks_0", "blocks_1", "blocks_1.first", "blocks_1.second")
    }
    assert any(
        re.match(r"blocks_1 stays .*test_backend.py:\d+.*halved", n) for n in progress.notices
    )
    engine_calls.clear()
    for count in (3, 7 if dynamic else 3):
        x = rows(count, seed=1).to(dtype)
        assert_close(fast(x), module(x), atol=5e-3, rtol=0)
    assert len(engine_calls) == 6
    module.blocks[0].first.weight.data.mul_(2)
    assert_close(fast(x), module(x), atol=5e-3, rtol=0)


def reshaped_in_place(self, x):
    y = self.block(z := x * 2, x.shape[0])
    return halved(y) + z.t_().sum()


def written_through_a_view(self, x):
    whole, part = self.views(x)
    part.zero_()
    return halved(whole)


def with_a_condition(self, x):
    y = torch.cond(x.sum() > 6, self.linear, torch.sin, (self.block(x, x.shape[0]),))
    return halved(y), self.linear.bias


def under_autocast(self, x):
    with torch.autocast("cpu", torch.bfloat16):
        y = self.linear(x)
    return halved(self.linear(x)), y.float() > 9


def with_awkward_names(self, x):
    for name in AWKWARD:
        x = getattr(self, name)(x)
    return torch.relu(x)


@pytest.mark.parametrize(
    "forward",
    [
        reshaped_in_place,
        written_through_a_view,
        with_a_condition,
        under_autocast,
        with_awkward_names,
    ],
)
def test_a_graph_in_parts_keeps_its_answers(compiled, forward):
    module = with_forward(forward)
    module.block = Block().eval()
    for name in AWKWARD:
        module.add_module(name, torch.nn.Linear(4, 4).eval())
    module.views = with_forward(lambda self, x: (y := self.linear(x), y[:, :2]))
    fast = compiled(module, dynamic=True)
    for count in (3, 2, 5):
        assert_close(fast(rows(count)), module(rows(count)))


def test_training_keeps_its_gradients_statistics_and_dropout(compiled):
    module, plain = Net().train(), Net().train()
    fast = compiled(module)
    for mode in (torch.enable_grad, torch.no_grad, torch.no_grad):
        with mode():
            found = []
            for each in (fast, plain):
                torch.manual_seed(0)
                found.append(each(rows(3)).scores)
            assert_close(*found, atol=1e-3, rtol=0)
            assert found[0].requires_grad == torch.is_grad_enabled()
    assert_close(module.state_dict(), plain.state_dict())


@pytest.mark.parametrize("options", [{"budgit": 1}, {"name": "net"}, {"calls": 0}])
def test_a_wrong_option_is_named(compiled, options):
    with pytest.raises(Exception, match=f"InputError: .*{next(iter(options))}"):
        compiled(Net(), options)(rows(2))
