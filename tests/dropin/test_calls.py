"""An optimized module answers as it did, whether or not an engine takes the call."""

import copy
import inspect
import io
import math
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import tacticopt
from tacticopt import BackendError
from tests.dropin.conftest import calls, roles
from tests.dropin.models import Centred, Net, Pair, Result, rows, with_forward
from tests.dropin.on_device import on_device
from tests.fakes import tensorrt
from tests.fakes.driver import HostDriver, HostStream


def test_the_result_keeps_its_classes_constants_and_identities(net):
    x = rows(3, seed=1)
    found, expected = net(x), Net()(x)
    assert (type(net), type(found), found.label) == (Net, Result, "net")
    pair = found.more["pair"]
    assert type(pair) is Pair
    assert pair.rest[0] is x
    assert pair.rest[1] is found.scores
    assert pair.rest[2] is None
    assert_close((found.scores, pair.first), (expected.scores, expected.more["pair"].first))
    assert inspect.signature(net.forward) == inspect.signature(Net().forward)
    assert calls(net) == (1, 0)


def test_keywords_strides_and_inference_mode_reach_the_engine(net):
    x = rows(4).T
    with torch.inference_mode():
        assert_close(net(x=x).scores, Net()(x).scores)
    assert calls(net) == (1, 0)


def test_a_module_that_is_made_in_inference_mode_gets_its_engine(optimize):
    with torch.inference_mode():
        assert_close((net := optimize(Net(), rows(2)))(rows(2)).scores, Net()(rows(2)).scores)
        net.body[0].weight.mul_(2)
        net(rows(2))
    assert (roles(net), calls(net)) == ({"Net"}, (1, 1))


def test_results_outlive_later_calls_on_any_thread(net):
    batches, plain = [rows(1 + seed % 4, seed) for seed in range(40)], Net()
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(torch.no_grad()(net), batches))
    assert_close([each.scores for each in results], [plain(x).scores for x in batches])
    assert calls(net)[1] == 0


def test_a_larger_batch_is_cut_into_pieces(net):
    x = rows(11)
    found = net(x)
    assert_close(found.scores, Net()(x).scores)
    assert found.more["pair"].first.shape == (11,)
    assert calls(net) == (1, 0)


def test_rows_that_depend_on_each_other_are_not_cut(optimize):
    plain = Centred(4, 3).eval()
    module = optimize(copy.deepcopy(plain), rows(4))
    for count in (3, 9):
        assert_close(module(rows(count)), plain(rows(count)))
    assert calls(module) == (1, 1)


@pytest.mark.parametrize(
    "forward",
    [
        lambda self, x: self.linear(x)[:10],
        lambda self, x: self.linear(x) * (2 if x.shape[0] > 10 else 1),
        lambda self, x: self.linear(x) * (2 if x.shape[0] % 11 == 0 else 1),
    ],
)
def test_a_batch_is_not_cut_where_the_module_treats_its_size_in_another_way(optimize, forward):
    module = optimize(with_forward(forward), rows(4))
    for count in (10, 11):
        assert_close(module(rows(count)), with_forward(forward)(rows(count)))
    assert calls(module) == (1, 1)


def test_a_result_keeps_the_order_of_its_axes_in_memory(optimize):
    plain = with_forward(lambda self, x: self.linear(x).view(-1, 2, 2).permute(2, 0, 1))
    module = optimize(copy.deepcopy(plain), rows(4))
    for count in (3, 9):
        assert_close(module(rows(count)), plain(rows(count)), check_stride=True)
    assert calls(module) == (2, 0)


def test_pictures_in_another_layout_get_their_own_layout_back(optimize):
    plain, pictures = torch.nn.Conv2d(3, 4, 1).eval(), torch.randn(2, 3, 4, 4)
    channels_last = pictures.to(memory_format=torch.channels_last)
    module = optimize(copy.deepcopy(plain), channels_last)
    for given in (channels_last, pictures):
        assert_close(module(given), plain(given), check_stride=True)
    assert calls(module) == (1, 1)


def test_rows_under_one_floor_are_not_cut_though_no_example_reaches_it(optimize):
    def forward(self, x):
        levels = x.clamp(min=1e-10).log10()
        return self.linear(torch.maximum(levels, levels.max() - 8))

    module = optimize(with_forward(forward), [rows(count).abs() + 0.1 for count in (2, 4)])
    given = torch.cat([rows(4).abs() + 0.1, torch.zeros(4, 4)])
    assert_close(module(given), with_forward(forward)(given))
    assert (roles(module), calls(module)) == ({"Custom"}, (0, 1))


def test_a_tensor_given_twice_and_a_zeros_sign_make_another_call(optimize):
    def forward(self, x, y, zero=0.0, fill=math.nan):
        return self.linear(x) + (0 if x is y else y) + math.copysign(1, zero)

    module, x, y = with_forward(forward), rows(2), rows(2, seed=1)
    optimize(module, [(x, y, 0.0, float("nan")) for _ in range(2)])
    for given in ((x, y, 0.0), (x, y, -0.0), (x, x, 0.0)):
        assert_close(module(*given, float("nan")), with_forward(forward)(*given))
    assert (roles(module), calls(module)) == ({"Custom"}, (1, 2))


def test_no_call_on_device_arrays_waits(optimize, rtx, tmp_path, monkeypatch):
    net = optimize(Net().half(), [rows(2).half(), rows(8).half()], knobs="buckets=on")
    batches = [rows(count, seed).half() for seed, count in enumerate((3, 8, 1, 3, 21, 8))]
    waits, make_relay = [], HostDriver.relay

    def relay(driver):
        made = make_relay(driver)
        made.drain = lambda: waits.append("drain")
        return made

    monkeypatch.setattr(HostDriver, "relay", relay)
    # As from TensorRT 10 on. Else the stand-in narrows `argmax`, which the host must widen.
    monkeypatch.setitem(tensorrt._TYPES, "int64", "INT64")
    monkeypatch.delitem(tensorrt._NARROWED, "int64")
    with on_device(net, rtx, tmp_path, monkeypatch) as driver:
        monkeypatch.setattr(HostStream, "synchronize", lambda _: waits.append("synchronize"))
        launches, results = driver.graph_launches, [net(x).scores for x in batches]
        assert (waits, driver.graph_launches - launches, calls(net)) == ([], 8, (6, 0))
    assert_close(results, [Net().half()(x).scores for x in batches], atol=0.02, rtol=0.01)


def under_autocast(module):
    with torch.autocast("cpu"):
        return module(rows(2))


@pytest.mark.parametrize(
    "call",
    [
        lambda module: module(rows(2), power=2),
        lambda module: module(rows(2), torch.zeros(2, 6)),
        lambda module: module(rows(0)),
        lambda module: module(rows(2).to_sparse()),
        under_autocast,
    ],
)
def test_another_call_runs_in_pytorch_and_is_logged_once(net, call, caplog):
    for _ in range(2):
        assert_close(call(net).scores, call(Net()).scores)
    assert calls(net) == (0, 2)
    assert caplog.text.count("A call of Net ran in PyTorch") == 1


def test_a_wrong_call_raises_the_modules_own_error(net):
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        net(torch.zeros(2, 5))
    with pytest.raises(TypeError, match="multiple values"):
        net(rows(2), x=rows(2))


def test_gradients_flow_where_they_are_needed(net):
    with torch.enable_grad():
        net(rows(2)).scores.sum().backward()
        assert net.body[0].weight.grad.any()
        net.requires_grad_(False)
        assert net(rows(2).requires_grad_()).scores.requires_grad
        assert calls(net) == (0, 2)
        net(rows(2))
    assert calls(net) == (1, 2)


def test_an_engine_that_fails_leaves_the_call_to_pytorch(net):
    def fail(arrays):
        raise BackendError("Out of memory.")

    net.forward.runners[0].engine = fail
    assert_close(net(rows(2)).scores, Net()(rows(2)).scores)
    assert tacticopt.status(net).fallbacks == {"its engine failed": 1}


def saved_and_loaded(module):
    torch.save(module, file := io.BytesIO())
    assert b"tacticopt" not in pickle.dumps(module)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, saved_and_loaded])
def test_a_copy_is_a_plain_module_with_its_own_weights(net, duplicate):
    other = duplicate(net)
    other.load_state_dict(Net(seed=1).state_dict())
    assert_close(other(rows(2)).scores, Net(seed=1)(rows(2)).scores)
    assert_close(net(rows(2)).scores, Net()(rows(2)).scores)
    assert calls(net) == (1, 0)
    with pytest.raises(tacticopt.InputError, match="has not been optimized"):
        tacticopt.status(other)


def test_tracers_see_the_modules_operators(net):
    outer = with_forward(lambda self, x: self.net(x).scores)
    outer.net = net
    traced = torch.jit.trace(outer, rows(2), check_trace=False)
    exported = torch.export.export(outer, (rows(2),)).module()
    for each in (traced, exported, torch.compile(outer, backend="eager", fullgraph=True)):
        assert_close(each(rows(2, seed=1)), Net()(rows(2, seed=1)).scores)
    assert calls(net) == (0, 0)


def test_restore_leaves_the_module_as_it_was(net):
    assert vars(tacticopt.restore(net)).keys() == vars(Net()).keys()


def test_changes_to_a_dict_among_the_arguments_are_repeated(optimize):
    def forward(self, features, log):
        features["y"] = self.linear(features.pop("x"))
        log.append(features["y"] + 1)
        return features

    module = optimize(with_forward(forward), ({"x": rows(2), "kind": "text"}, []))
    features, log = {"x": rows(2, seed=1), "kind": "text"}, []
    assert module(features, log) is features
    expected = module.linear(rows(2, seed=1))
    assert list(features) == ["kind", "y"]
    assert_close([features["y"], *log], [expected, expected + 1])
    assert calls(module) == (1, 0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, "autocast"])
def test_a_module_in_half_precision_keeps_its_types(optimize, dtype):
    own = torch.float32 if dtype == "autocast" else dtype
    plain = with_forward(lambda self, x: self.linear(x).relu()).to(own)
    module, x = copy.deepcopy(plain), rows(3).to(own)
    with torch.autocast("cpu", enabled=dtype == "autocast"):
        optimize(module, x)
        assert_close(module(x), plain(x), atol=0.01, rtol=0.01)
    assert (roles(module), calls(module), module.linear.weight.dtype) == ({"Custom"}, (1, 0), own)
    engine = module.forward.runners[0].engine
    crossing = {spec.dtype for spec in (*engine.inputs, *engine.outputs)}
    assert crossing == {"float16" if dtype == torch.float16 else "float32"}
