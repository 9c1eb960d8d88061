"""`optimize` for modules on a GPU: streams, FP16, changed weights, caches and `torch.compile`."""

import copy

import pytest

import tacticopt

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def _inference():
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def options(tmp_path_factory, sources):
    store = tmp_path_factory.mktemp("drop-in")
    return {"store": store, "trials": 2, "min_speedup": 0, "tactic_sources": sources}


def half_net(seed=0):
    from tests.dropin.models import Net

    return Net(seed).half().cuda()


def batch(count, seed=0):
    return torch.rand(count, 4, generator=torch.Generator().manual_seed(seed)).half().cuda()


def calls(module):
    found = tacticopt.status(module)
    return sum(found.engine_calls.values()), sum(found.fallbacks.values())


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=0.02, rtol=0.01)


@pytest.fixture
def net(options):
    return tacticopt.optimize(half_net(), [batch(2), batch(8)], knobs="buckets=on", **options)


def test_results_are_new_tensors_and_no_call_waits(net):
    batches = [batch(count, seed) for seed, count in enumerate((3, 8, 1, 3, 21, 8))]
    # CUDA may wait for the stream as it loads a kernel, such as the one that joins the pieces.
    net(batch(9))
    torch.cuda.synchronize()
    torch.cuda._sleep(2_000_000_000)
    results = [net(x).scores for x in batches]
    assert not torch.cuda.current_stream().query()
    assert_close(results, [half_net()(x).scores for x in batches])
    assert calls(net) == (7, 0)


def test_a_call_follows_the_current_stream(net):
    x, late, stream = batch(4), batch(4, seed=1), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        found = net(x.copy_(late)).scores.cpu()
    assert_close(found, half_net()(late).scores.cpu())


def test_weights_on_a_gpu_are_marked_and_a_write_is_noticed(net):
    assert net.forward.watch.compared == []
    net.body[0].weight.data.mul_(3)
    assert_close(net(batch(2)).scores, copy.deepcopy(net)(batch(2)).scores)
    net.load_state_dict(half_net().state_dict())
    assert_close(net.cpu().cuda()(batch(2)).scores, half_net()(batch(2)).scores)
    assert calls(net) == (1, 1)


def test_a_cuda_graph_captures_the_modules_own_kernels(net):
    x, graph = batch(2), torch.cuda.CUDAGraph()
    half_net()(x)
    with torch.cuda.graph(graph):
        found = net(x).scores
    x.copy_(batch(2, seed=1))
    graph.replay()
    assert_close(found, half_net()(x).scores)


def test_generate_keeps_its_cache_on_the_device(options, needs_attention):
    pytest.importorskip("transformers")
    needs_attention()
    from tests.dropin.models import gpt2, prompts

    def generate(model, count, length, **more):
        given = {name: each.cuda() for name, each in prompts(count, length, length).items()}
        return model.generate(**given, max_new_tokens=8, return_dict_in_generate=True, **more)

    model, plain = gpt2().cuda(), gpt2().cuda()
    run = lambda: [generate(model, count, 3 + count) for count in (1, 4)]  # noqa: E731
    tacticopt.optimize(model, run=run, precision="fp32", **options)
    found, expected = (generate(each, 2, 5, num_beams=2).sequences for each in (model, plain))
    assert (found == expected).float().mean() > 0.8
    assert calls(model) == (8, 0)


def test_the_back_end_runs_a_graph_on_an_engine(options, monkeypatch):
    from tacticopt.dropin.backend import backend

    fast, made, call = (
        torch.compile(half_net(), backend=backend, options=options),
        [],
        tacticopt.Engine.__call__,
    )
    fast(batch(4))
    monkeypatch.setattr(tacticopt.Engine, "__call__", lambda *given: made.append(1) or call(*given))
    assert_close(fast(batch(4, seed=1)).scores, half_net()(batch(4, seed=1)).scores)
    assert made == [1]
