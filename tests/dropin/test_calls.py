"""An optimized module answers as it did, whether or not an engine takes the call."""

import copy
import inspect
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close

import tacticopt
from tacticopt import BackendError
from tests.dropin.conftest import calls, roles
from tests.dropin.models import Centred, Net, Pair, Result, rows, with_forward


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
