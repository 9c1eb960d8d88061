"""transformers and sentence-transformers take an optimized model as they took the plain one."""

import copy
import inspect

import numpy as np
import pytest
import torch
import transformers
from torch.testing import assert_close

import tacticopt
from tacticopt.dropin import judging
from tacticopt.dropin.optimizing import _record
from tacticopt.dropin.options import Options
from tests.dropin import models
from tests.dropin.conftest import QUICK, calls, left, roles
from tests.dropin.on_device import on_device
from tests.fakes.inline import search_in_process
from tests.hub.checkpoints import save_bert, sentences

pytestmark = pytest.mark.xdist_group("hub")
TEXTS = sentences(24)
NEW = {"max_new_tokens": 6, "min_new_tokens": 6}


def test_a_pipeline_runs_on_engines(optimize, tmp_path):
    pipe = transformers.pipeline(
        "text-classification", str(save_bert(tmp_path / "bert")), device="cpu"
    )
    model, expected = pipe.model, pipe(TEXTS[12:], batch_size=3)
    assert optimize(model, run=lambda: pipe(TEXTS[:12], batch_size=4), gates="top1") is model
    # Neither saving nor the hooks that this leaves behind make it another model.
    batch = pipe.tokenizer(TEXTS[:2], padding=True, return_tensors="pt")
    assert len(model(**batch, output_hidden_states=True).hidden_states) == 2
    model.save_pretrained(tmp_path / "saved")
    pipe = transformers.pipeline(
        "text-classification", model, tokenizer=pipe.tokenizer, device="cpu"
    )
    found = pipe(TEXTS[12:], batch_size=3)
    assert [each["label"] for each in found] == [each["label"] for each in expected]
    assert [e["score"] for e in found] == pytest.approx([e["score"] for e in expected], abs=1e-4)
    saved = type(model).from_pretrained(tmp_path / "saved")
    assert type(model(**batch)) is type(saved(**batch))
    assert calls(model) == (5, 1)
    model.config.output_hidden_states = True
    assert model(**batch).hidden_states


def test_encode_runs_on_engines(optimize, tmp_path):
    from sentence_transformers import SentenceTransformer

    folder = str(save_bert(tmp_path / "bert", "BertModel"))
    model = SentenceTransformer(folder, device="cpu")
    expected = model.encode(TEXTS[12:])
    optimize(model, run=lambda: model.encode(TEXTS[:12], batch_size=4), name="texts")
    for each in (model, optimize(SentenceTransformer(folder, device="cpu"), name="texts")):
        np.testing.assert_allclose(each.encode(TEXTS[12:]), expected, atol=1e-4)
        assert (roles(each), calls(each)) == ({"SentenceTransformer"}, (1, 0))


def generating(model):
    batches = [models.prompts(n, 3 + n) for n in (1, 4)]
    # As a tokenizer pads them. The ranges must not suffer.
    batches[0]["attention_mask"][0, :3] = 0
    return lambda: [model.generate(**each, **NEW) for each in batches]


@pytest.fixture(scope="module")
def gpt2_options(tmp_path_factory):
    options = {**QUICK, "store": tmp_path_factory.mktemp("gpt2"), "knobs": {"buckets": True}}
    with pytest.MonkeyPatch.context() as patch:
        search_in_process(patch)
        patch.setenv("TACTICOPT_LOCK_DIR", str(options["store"] / ".device"))
        model = models.gpt2()
        tacticopt.optimize(model, run=generating(model), name="gpt2", **options)
    return options


@pytest.fixture
def gpt2(gpt2_options):
    return tacticopt.optimize(models.gpt2(), name="gpt2", **gpt2_options)


@pytest.mark.parametrize(
    "way",
    [
        {},
        {"num_beams": 3},
        {"do_sample": True},
        {"repetition_penalty": 2.0, "no_repeat_ngram_size": 2},
    ],
)
def test_generate_gives_the_same_tokens(gpt2, way):
    prompts, found = models.prompts(2, 5, seed=1), []
    prompts["attention_mask"][0, :2] = 0
    for model in (gpt2, models.gpt2()):
        torch.manual_seed(0)
        found.append(model.generate(**prompts, **NEW, **way))
    assert torch.equal(*found)
    assert tacticopt.status(gpt2).engine_calls == {
        "GPT2LMHeadModel prompt": 1,
        "GPT2LMHeadModel step": 5,
    }


def test_a_model_that_was_saved_and_loaded_gets_its_bundle(gpt2, gpt2_options, tmp_path):
    gpt2.save_pretrained(tmp_path)
    loaded = tacticopt.optimize(type(gpt2).from_pretrained(tmp_path), name="gpt2", **gpt2_options)
    assert roles(loaded) == roles(gpt2)


def test_the_cache_is_padded_in_front_and_the_tokens_are_judged(gpt2):
    buckets = (each.engine.record.outcome.buckets for each in gpt2.forward.runners)
    paddings = {each.name: each for own in buckets for each in own.paddings}
    assert paddings["past"].is_in_front
    assert paddings["sequence"].is_in_front
    assert paddings["past"].sizes[-1] == gpt2.config.n_positions - 1
    assert tacticopt.status(gpt2).bundle.tokens == "100.0% of 30 generated tokens are equal"


def test_a_cache_goes_back_and_forth_between_engines_and_pytorch(gpt2):
    found = []
    for model in (gpt2, models.gpt2()):
        cache = transformers.DynamicCache(config=model.config)
        is_new = "cache" in inspect.signature(model.forward).parameters
        given = {"cache" if is_new else "past_key_values": cache}
        tokens = model.generate(**models.prompts(1, 4), **NEW, **given)
        # Two new tokens at once, for which there is no engine.
        tokens = torch.cat([tokens, tokens[:, :1]], 1)
        tokens = model.generate(tokens, attention_mask=torch.ones_like(tokens), **NEW, **given)
        found.append((tokens, cache.layers[0].keys))
    assert_close(*found, atol=1e-4, rtol=1e-4)
    assert calls(gpt2) == (11, 1)


def test_engines_whose_tokens_differ_do_not_pass(gpt2_options, monkeypatch):
    model = tacticopt.optimize(models.gpt2(), name="gpt2", **gpt2_options)
    runners, plain = model.forward.runners, models.gpt2()
    judge = judging.Judge(
        plain, _record(plain, None, generating(plain)), Options({"backend": "cpu"}, 0, None)
    )
    assert not judge.verdict(runners).fault
    # In GPT-2, a large offset hides the differences between logits from a relative error.
    monkeypatch.setattr(judge, "_accuracies", lambda *_: ())
    for runner in runners:
        own = runner.outputs
        monkeypatch.setattr(runner, "outputs", lambda call, own=own: [-t for t in own(call)])
    assert "generated tokens are equal" in judge.verdict(runners).fault


def test_an_encoder_and_its_decoder_run_on_engines(optimize):
    model = models.whisper()
    plain, features = copy.deepcopy(model), torch.randn(2, 1, 4, 12)
    optimize(model, run=lambda: model.generate(features[0], **NEW), knobs="buckets=on")
    # The model is given no mask and no positions, without which its cache could not be padded.
    buckets = [each.engine.record.outcome.buckets for each in model.forward.runners]
    assert [list(each.sizes) for each in buckets if each] == [["past"]]
    assert torch.equal(model.generate(features[1], **NEW), plain.generate(features[1], **NEW))
    stages = {f"WhisperForConditionalGeneration {stage}" for stage in ("prompt", "step")}
    assert (roles(model), calls(model)) == ({"model.encoder", *stages}, (7, 0))


def test_an_attention_whose_fused_form_has_no_export_is_exported_plainly(optimize):
    sizes = {"d_model": 16, "d_kv": 8, "d_ff": 16, "num_layers": 1, "num_heads": 2}
    model = transformers.T5EncoderModel(transformers.T5Config(vocab_size=40, **sizes)).eval()
    attention, expected = model.config._attn_implementation, model(**models.prompts(2, 6))
    optimize(model, [models.prompts(2, 4), models.prompts(3, 7)])
    assert_close(model(**models.prompts(2, 6)), expected, atol=1e-4, rtol=1e-4)
    assert (roles(model), model.config._attn_implementation) == ({"T5EncoderModel"}, attention)


def test_a_cache_of_another_kind_keeps_the_decoder_in_pytorch(optimize):
    model = models.with_a_sliding_window()
    expected = model.generate(**models.prompts(1, 3), **NEW)
    optimize(model, run=generating(model))
    assert "SlidingWindowLayer cannot cross" in left(model)["MistralForCausalLM"].reason
    assert roles(model) == set()
    assert torch.equal(model.generate(**models.prompts(1, 3), **NEW), expected)


def test_the_cache_survives_the_path_of_device_arrays(gpt2, rtx, tmp_path, monkeypatch):
    with on_device(gpt2, rtx, tmp_path, monkeypatch) as driver:
        launches, way = (
            driver.graph_launches,
            {"output_logits": True, "return_dict_in_generate": True},
        )
        for length in (6, 3):
            prompts = models.prompts(2, length, seed=2)
            found, expected = (
                each.generate(**prompts, **NEW, **way, num_beams=2)
                for each in (gpt2, models.gpt2())
            )
            assert_close(found.logits, expected.logits, atol=1e-3, rtol=1e-3)
    assert (calls(gpt2), driver.graph_launches - launches) == ((12, 0), 12)
