"""What the later stages of a search ask of real TensorRT, on a real GPU."""

import numpy as np
import pytest

import tacticopt as library
from tacticopt.backends.choice import BackendChoice
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.recipe import Recipe
from tacticopt.request.resolve import Options
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store
from tacticopt.tuning.budget import Budget, Limits
from tacticopt.tuning.lifecycle import Search, Task
from tacticopt.tuning.strategy.warm_start import WarmStart
from tacticopt.workers.executors import DevicePool, LocalExecutor
from tests import cases
from tests.gpu.reference import reference
from tests.networks import (
    attention_block,
    offset_chain,
    pictures,
    residual_network,
    save,
    tokens,
    wide_product,
)

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("operator", ["MatMul", "Gemm"])
def test_a_wide_int8_product_does_not_overflow(built, tmp_path, operator):
    proto, sets = wide_product(operator)
    _, accuracy, _ = built(save(proto, tmp_path), {"precision": "int8+fp16"}, Recipe(), sets)
    assert accuracy.passed, accuracy


def test_a_search_mends_an_overflow(model, tmp_path, runtime):
    if not runtime.library.strongly_typed:
        pytest.skip("for layers this small, a weakly typed TensorRT may choose FP32 by itself")
    record = library.search(
        model("fp16_overflow"), store=tmp_path, precision="fp16", trials=12
    ).record
    assert record.outcome.baselines["expert"].standing == "inaccurate"
    # RTX 1.4 cannot compile the kernels for just these two, so the repair keeps some more.
    kept = record.winner.recipe.fp32_nodes
    assert {"huge_node", "tamed_node"} <= set(kept)
    assert "stem_node" not in kept
    assert record.accuracy.passed


def test_one_trace_finds_the_block_that_fp16_spoils(tmp_path, runtime):
    if not runtime.library.strongly_typed:
        pytest.skip("for layers this small, a weakly typed TensorRT may choose FP32 by itself")
    path = save(offset_chain(), tmp_path)
    record = library.search(path, store=tmp_path / "store", precision="fp16", trials=7).record
    assert "traced" in [trial.status for trial in record.trials]
    assert "lowered_node" in record.winner.recipe.fp32_nodes
    assert "the block that ends at 't8_node'" in record.cause


def test_nodes_that_are_kept_in_fp32_run_so(built, model, runtime):
    if runtime.library.strongly_typed:
        pytest.skip("the graph says so")
    recipe = Recipe(("huge_node", "tamed_node"))
    _, accuracy, layers = built(model("fp16_overflow"), {"precision": "fp16"}, recipe)
    assert accuracy.passed, accuracy
    own = [each for each in layers if each.name.startswith(recipe.fp32_nodes)]
    assert {layer.precision for layer in own} in ({"fp32"}, {"tf32"}, {"fp32", "tf32"})


@pytest.mark.usefixtures("_classic")
def test_runners_up_are_found_and_forced(built, tmp_path):
    path, settings = save(residual_network(), tmp_path), {"precision": "fp16", "drop_aliases": True}
    surveyed, _, before = built(path, settings, Recipe(tactics={}))
    wanted = {layer: tactics[:2][-1] for layer, tactics in surveyed.survey.items()}
    forced, accuracy, after = built(path, settings, Recipe(tactics=wanted))
    print(f"The survey took {surveyed.seconds:.1f} s, and the forced build {forced.seconds:.1f} s")
    assert accuracy.passed, accuracy
    assert forced.unheeded == ()
    tactics = {layer.name: layer.tactic for layer in before}
    assert sum(tactics.get(layer.name, layer.tactic) != layer.tactic for layer in after) >= 4


@pytest.mark.usefixtures("_classic")
def test_a_search_forces_tactics_and_a_replay_keeps_them_for_new_weights(tmp_path, sources):
    def search(seed, warm_start):
        path = save(residual_network(seed=seed), tmp_path, f"weights-{seed}")
        task = Task.of(path, Options(precision="fp16", tactic_sources=sources, knobs=knobs), *where)
        budget = Budget(Limits(trials=5))
        return Search(task, *where, budget, Progress(), warm_start=warm_start).run()

    knobs = ["drop_aliases=false", "fold_constants=false", "fold_stem=false"]
    where = DevicePool([LocalExecutor(BackendChoice("tensorrt"))]), Store(tmp_path / "store")
    first = search(0, WarmStart())
    survey, probe, *_ = first.record.trials[2:]
    assert (survey.origin, probe.origin) == ("survey", "runners-up")
    assert survey.recipe.tactics != probe.recipe.tactics
    earlier = WarmStart(probe.settings, True, Entry.read(first.entry).cache, recipe=probe.recipe)
    (replay,) = search(1, earlier).record.trials
    assert (replay.status, replay.recipe, replay.unheeded) == ("passed", probe.recipe, ())


@pytest.mark.usefixtures("_classic")
def test_int8_convolutions_fuse_with_their_residuals(built, tmp_path):
    path, sets = save(residual_network(), tmp_path), [{"image": pictures(4, n)} for n in range(4)]
    recipe = Recipe(unquantized=("logits_node",))
    _, accuracy, layers = built(path, {"precision": "int8+fp16"}, recipe, sets)
    assert accuracy.worst.error < 0.02
    assert [each.precision for each in layers if "down0" in each.name and "sum0" in each.name] == [
        "int8"
    ]


def test_load_runs_each_shape_on_its_profile(model, tmp_path, sources):
    path, serve = model("open_batch"), ["batch=1", "batch=4", "batch=8"]
    options = {"knobs": ["profiles=exact"], "precision": "fp16", "tactic_sources": sources}
    library.search(path, store=tmp_path, serve=serve, trials=1, max_memory="1GiB", **options)
    with library.load(path, tmp_path) as engine:
        for batch in (4, 1, 3, 8) * 3:
            x = {"x": np.random.default_rng(batch).normal(size=(batch, 16)).astype("f")}
            np.testing.assert_allclose(engine(x)["y"], reference(path, x)["y"], atol=2e-2)


@pytest.mark.parametrize("precision", ["int8+fp16", "fp8+fp16"])
@pytest.mark.parametrize("knobs", [{}, {"quantize_attention": True}])
def test_each_qdq_form_is_near_the_model(built, runtime, tmp_path, precision, knobs):
    if precision[:-5] not in runtime.library.quantizable(runtime.driver.device.compute_capability):
        pytest.skip("this TensorRT or GPU lacks the type")
    path, sets = save(attention_block(), tmp_path), [{"x": tokens(4, seed)} for seed in range(4)]
    _, accuracy, _ = built(path, {"precision": precision, **knobs}, Recipe(), sets)
    assert accuracy.worst.error < (0.05 if precision == "int8+fp16" else 0.15)


@pytest.mark.parametrize(("operator", "gates"), [("LSTM", 4), ("GRU", 3), ("RNN", 1)])
def test_a_recurrent_layer_in_fp16_is_near_the_model(built, tmp_path, operator, gates):
    rng = np.random.default_rng(0)
    shapes = {"w": (1, 16 * gates, 32), "r": (1, 16 * gates, 16), "state": (1, 4, 16)}
    weights = [cases.weight(rng, name, shape, std=0.2) for name, shape in shapes.items()]
    nodes = [cases.node(operator, ["x", "w", "r", "", "", "state"], "y", hidden_size=16)]
    ends = [cases.value("x", [20, 4, 32])], [cases.value("y", [20, 1, 4, 16])]
    path = save(cases.model(nodes, *ends, weights), tmp_path)
    _, accuracy, _ = built(path, {"precision": "fp16"}, Recipe())
    assert accuracy.passed, accuracy
