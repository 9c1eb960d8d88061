"""An engine never answers for a module that has changed, and does again once it is as it was."""

import os
from collections import deque
from dataclasses import dataclass
from functools import partial
from types import ModuleType

import pytest
import torch
from torch import nn
from torch.testing import assert_close

import tacticopt
from tacticopt.dropin.state.watch import Watch
from tests.dropin.conftest import calls
from tests.dropin.models import Net, rows


def through_numpy(net):
    net.body[0].weight.detach().numpy()[0, 0] = 5


def with_other_strides(net):
    weight = net.body[0].weight
    weight.data = weight.data.view(4, 6).T


def by_an_optimizer(net):
    net.body[0].bias.grad = torch.ones(6)
    torch.optim.SGD(net.parameters(), lr=0.5).step()


CHANGES = {
    "in place": lambda net: net.body[0].weight.mul_(2),
    "through data": lambda net: net.body[0].weight.data[0].zero_(),
    "other data": lambda net: setattr(net.body[0].bias, "data", torch.ones(6)),
    "strides": with_other_strides,
    "numpy": through_numpy,
    "optimizer": by_an_optimizer,
    "state dict": lambda net: net.load_state_dict(Net(seed=1).state_dict()),
    "assigned": lambda net: net.load_state_dict(Net(seed=1).state_dict(), assign=True),
    "rounded": lambda net: net.bfloat16().float(),
    "buffer": lambda net: net.body[1].running_mean.data.add_(1),
    "no bias": lambda net: setattr(net.body[0], "bias", None),
    "layer": lambda net: net.body.__setitem__(2, nn.Tanh().eval()),
    "more layers": lambda net: net.body.append(nn.Tanh().eval()),
    "attribute": lambda net: setattr(net, "gain", 3.0),
    "inner attribute": lambda net: setattr(net.body[1], "eps", 1.0),
    "settings": lambda net: setattr(net.settings, "shift", 0.0),
    "list": lambda net: net.offsets.insert(0, 7.0),
    "method": lambda net: setattr(net.body[2], "forward", torch.neg),
    "hook": lambda net: net.body[0].register_forward_hook(lambda _, x, y: -y),
    "training": lambda net: net.train(),
    "one layer trains": lambda net: net.body[2].train(),
}


def answer(module):
    torch.manual_seed(0)
    return module(rows(3)).scores


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed_at_the_next_call(net, change):
    before, plain = answer(net), Net()
    for each in (net, plain):
        CHANGES[change](each)
    for _ in range(2):
        assert torch.equal(answer(net), answer(plain))
    assert not torch.allclose(answer(plain), before)
    assert calls(net) == (1, 2)


def test_the_engine_returns_with_the_old_weights_and_mode(net):
    net.load_state_dict(Net(seed=1).state_dict())
    hook = net.body[0].register_forward_pre_hook(lambda *_: None)
    answer(net.train())
    answer(net.eval())
    hook.remove()
    answer(net)
    assert list(tacticopt.status(net).fallbacks) == [
        "it is in training mode",
        "there is a hook on 'body.0'",
        "'body.0.weight' has changed",
    ]
    net.load_state_dict(Net().state_dict())
    assert_close(answer(net.double().float()), answer(Net()))
    assert calls(net) == (1, 3)


def test_the_modules_own_hooks_run_around_the_engine(net):
    net.register_forward_hook(lambda module, args, result: -result.scores)
    assert_close(net(rows(2)), -Net()(rows(2)).scores)
    assert calls(net) == (1, 0)


def test_a_hook_on_every_module_is_served(net):
    seen = []
    with nn.modules.module.register_module_forward_hook(lambda own, *_: seen.append(type(own))):
        answer(net)
    assert nn.Linear in seen


def test_one_watch_does_not_hide_a_write_from_another():
    layer = nn.Linear(2, 2).eval()
    first, second = Watch(layer), Watch(nn.Sequential(layer).eval())
    layer.weight.data.add_(1)
    assert (first.fault(), second.fault()) == ("'weight' has changed", "'0.weight' has changed")


def test_memory_that_pytorch_does_not_own_is_watched_too():
    layer, table = nn.Linear(2, 2).eval().share_memory(), torch.ones(3).numpy()
    layer.table, layer.view = table.copy(), torch.from_numpy(table)
    for write in (layer.weight.data, layer.table, table):
        watch = Watch(layer)
        assert watch.fault() is None
        write += 1
        assert "has changed" in watch.fault()
    assert layer.weight.is_shared()


class Scaler:
    def __init__(self, factor):
        self.factor = factor

    def __call__(self, x):
        return x * self.factor


@dataclass(slots=True)
class Slotted:
    factor: int


@pytest.mark.parametrize(
    "make",
    [
        Scaler,
        Slotted,
        slice,
        lambda n: Scaler(n).__call__,
        lambda n: partial(nn.functional.leaky_relu, negative_slope=n),
        lambda n: (torch.relu, torch.tanh)[n],
        lambda n: deque([n]),
        lambda n: dict.fromkeys(("ab", "ba")[n]),
        lambda n: nn.ModuleDict({name: nn.Tanh() for name in ("ab", "ba")[n]}).eval(),
        lambda n: (1, True)[n],
    ],
)
def test_modules_that_hold_other_things_are_told_apart(make):
    layer, hashes = nn.Linear(2, 2).eval(), []
    for n in (0, 0, 1):
        layer.held = make(n)
        hashes.append(Watch(layer).hashes())
    assert hashes[0] == hashes[1] != hashes[2]
    watch, layer.held = Watch(layer), make(0)
    assert "has changed" in watch.fault()


@pytest.mark.parametrize("kind", [Scaler, Slotted])
def test_a_change_inside_a_helper_is_noticed(kind):
    layer = nn.Linear(2, 2).eval()
    layer.held = kind(2)
    watch = Watch(layer)
    layer.held.factor = 3
    assert watch.fault() == "'held.factor' has changed"


SCALE = 2.0
SETTINGS = {"shift": 1.0}
UNREAD = 0


class Limits:
    highest = 100.0


def shifted(x):
    return (x + SETTINGS["shift"]).clamp(max=Limits.highest)


class Surrounded(nn.Module):
    power = 1

    def __init__(self):
        super().__init__()
        gain, offset = 1.0, torch.zeros(4)

        def set_gain(value):
            nonlocal gain
            gain = value

        self.layer, self.finish = nn.Linear(4, 4), lambda x: x * gain + offset
        self.set_gain, self.move = set_gain, lambda: offset.add_(1)

    @torch.no_grad()
    def forward(self, x):
        return self.finish(shifted(self.scaled(self.layer(x)))) ** self.power

    def scaled(self, x):
        return x * SCALE

    def training_step(self):
        return UNREAD


def test_changes_to_globals_closures_and_the_class_are_noticed(optimize, monkeypatch):
    x = torch.randn(2, 4)
    net = optimize(Surrounded().eval(), [x])
    monkeypatch.setitem(globals(), "UNREAD", 1)
    changes = [
        lambda patch: patch.setitem(globals(), "SCALE", 3.0),
        lambda patch: patch.setitem(SETTINGS, "shift", 5.0),
        lambda patch: patch.setitem(globals(), "shifted", torch.tanh),
        lambda patch: patch.setattr(Limits, "highest", 0.0),
        lambda patch: patch.setattr(Surrounded, "power", 2),
        lambda patch: patch.setattr(Surrounded, "scaled", lambda _, x: -x),
        lambda patch: net.set_gain(4.0),
        lambda patch: net.move(),
    ]
    for done, change in enumerate(changes):
        net(x)
        with monkeypatch.context() as patch:
            change(patch)
            assert_close(net(x), Surrounded.forward(net, x))
        net.set_gain(1.0)
        assert calls(net) == (done + 1, done + 1)


class Defaults:
    gain = 2.0


class Inherited(Defaults):
    @classmethod
    def boosted(cls, x):
        return x * cls.gain * SCALE


class Finisher:
    level = 1.0

    def finished(self, x):
        return x + SETTINGS["shift"] * self.level


ACTIVATION = nn.ReLU
settings = ModuleType("own_settings")
settings.scale = 2.0


class Reading(nn.Module):
    def forward(self, x):
        return ACTIVATION()(x) * Inherited.gain * float(os.environ.get("OWN_GAIN", "1"))


@pytest.mark.parametrize(
    ("held", "change"),
    [
        (Inherited, lambda patch: patch.setattr(Defaults, "gain", 5.0)),
        (Inherited, lambda patch: patch.setattr(Inherited, "gain", 5.0, raising=False)),
        (Inherited, lambda patch: patch.setitem(globals(), "SCALE", 5.0)),
        (Finisher(), lambda patch: patch.setattr(Finisher, "level", 5.0)),
        (Finisher(), lambda patch: patch.setitem(SETTINGS, "shift", 5.0)),
        (settings, lambda patch: patch.setattr(settings, "scale", 5.0)),
        (Reading().eval(), lambda patch: patch.setattr(Defaults, "gain", 5.0)),
        (Reading().eval(), lambda patch: patch.setitem(globals(), "ACTIVATION", nn.Tanh)),
        (Reading().eval(), lambda patch: patch.setenv("OWN_GAIN", "5")),
    ],
)
def test_settings_in_classes_python_modules_and_the_environment_count(monkeypatch, held, change):
    layer = nn.Linear(2, 2).eval()
    layer.held = held
    watch = Watch(layer)
    with monkeypatch.context() as patch:
        change(patch)
        assert "has changed" in watch.fault()
        assert Watch(layer).hashes() != watch.hashes()
    assert watch.fault() is None


def test_a_setting_that_transformers_keeps_under_a_private_name_counts():
    from transformers import BertConfig

    layer = nn.Linear(2, 2).eval()
    layer.config = BertConfig(attn_implementation="eager")
    watch = Watch(layer)
    layer.config.output_attentions = True
    assert "output_attentions" in watch.fault()


def test_an_unchanged_module_is_not_read_again(net, monkeypatch):
    answer(net)
    monkeypatch.setattr("tacticopt.dropin.state.watch.Contents", None)
    net(rows(2), power=2)
    net.eval().gain = float("2")
    answer(net)
    assert calls(net) == (2, 1)
