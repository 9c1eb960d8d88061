"""`tacticopt.optimize` in a PyTorch program, against eager FP16 and `torch.compile`.

The timed calls are made of texts or speech that the search did not see, and each ends when the GPU
has. The rivals are warmed up on those very calls. On the CPU everything is FP32.

  minilm, distilbert   `forward` on batches of 1 to 32 texts, padded to the longest
  encode               `SentenceTransformer.encode`, from texts to an array
  distilgpt2, whisper  greedy `generate`, and the share of equal tokens
  overhead             the wrapper's own time for a call of MiniLM
  partial              MiniLM in a module with an operator that cannot be exported
"""

import argparse
import copy
import random
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile
from operator import eq
from pathlib import Path
from statistics import mean, median
from typing import Any

import torch
import torch._dynamo
import transformers

import tacticopt
from benchmarks.common.racing import device_turn
from benchmarks.zoo.sentences import paragraphs
from benchmarks.zoo.speech import clips
from tacticopt.backends.choice import BackendChoice, choose_backend

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "distilbert": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "distilgpt2": "distilbert/distilgpt2",
    "whisper": "openai/whisper-tiny",
}
EAGER, OURS = "eager", "optimize"
COMPILE_MODES = ("default", "reduce-overhead")
SEARCHED_CALLS, ROUNDS, LONGEST, NEW_TOKENS, PROMPTS = 24, 3, 128, 48, 4
# Uses a model on one item, and returns a tensor to compare.
Use = Callable[[Any, Any], torch.Tensor]


class Bench:
    def __init__(self, arguments: argparse.Namespace) -> None:
        self.arguments, backend = arguments, choose_backend(arguments.backend)
        self.device, self.dtype = ("cpu", torch.float) if backend == "cpu" else ("cuda", torch.half)
        self._device_id = BackendChoice(backend).runtime().device_id
        texts = paragraphs(384)
        self.seen, self.unseen = texts[::2], texts[1::2]

    def source(self, name: str) -> str:
        return str(self.arguments.models / name) if self.arguments.models else MODELS[name]

    def load(self, kind: Any, name: str) -> Any:
        return kind.from_pretrained(self.source(name), dtype=self.dtype).to(self.device).eval()

    def batches(self, name: str, texts: Sequence[str], count: int) -> list[dict]:
        tokenizer, chance = (
            transformers.AutoTokenizer.from_pretrained(self.source(name)),
            random.Random(0),
        )
        options = {"padding": True, "truncation": True, "max_length": LONGEST}
        drawn = (chance.sample(texts, chance.randint(1, 32)) for _ in range(count))
        return [dict(tokenizer(t, return_tensors="pt", **options).to(self.device)) for t in drawn]

    def optimize(self, model: Any, use: Use, items: Sequence[Any]) -> None:
        given, started = self.arguments, time.perf_counter()
        options = {"backend": given.backend, "trials": given.trials, "budget": given.budget}
        options |= {"store": given.store, "progress": Stages(), "min_speedup": 0}
        tacticopt.optimize(model, run=lambda: [use(model, each) for each in items], **options)
        print(f"  optimize took {time.perf_counter() - started:.0f} s")

    def turn(self) -> Any:
        return device_turn(self._device_id)

    def finish(self) -> float:
        if self.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    def ms(self, call: Callable[[], object]) -> float:
        started = self.finish()
        call()
        return 1000 * (self.finish() - started)

    def compiled(self, model: Any, part: Callable[[Any], Any] = lambda own: own) -> dict[str, Any]:
        rivals = {}
        for mode in self.arguments.compile:
            rivals[f"torch.compile, {mode}"] = rival = copy.deepcopy(model)
            part(rival).forward = torch.compile(part(rival).forward, mode=mode, dynamic=True)
        return rivals

    def race(
        self, model: Any, use: Use, seen: Sequence, unseen: Sequence, rivals: dict[str, Any]
    ) -> list[tuple[torch.Tensor, torch.Tensor]]:
        """Returns the eager module's answer and ours, for each unseen item."""
        lanes = {EAGER: copy.deepcopy(model), OURS: model}
        self.optimize(model, use, seen)
        with self.turn():
            first = mean(self.ms(partial(use, model, each)) for each in unseen)
            pairs = [(use(lanes[EAGER], each), use(model, each)) for each in unseen]
            times = self._times(lanes, use, unseen)
        print(tacticopt.status(model))
        print(f"  {OURS}, at first sight of each call: {first:.3f} ms")
        _show(times)
        # Afterwards, so that a slow or failing compiler costs none of the figures above.
        for name, rival in rivals.items():
            started = time.perf_counter()
            try:
                for each in [*unseen] * ROUNDS:
                    use(rival, each)
            except Exception as error:
                print(f"  {name} fails: {error!s:.300}")
                continue
            print(f"  {name} took {time.perf_counter() - started:.0f} s to warm up")
            with self.turn():
                _show(self._times({OURS: model, name: rival}, use, unseen))
        return pairs

    def _times(self, lanes: dict[str, Any], use: Use, items: Sequence) -> dict[str, float]:
        """The lanes take turns. Each has the median of its rounds' mean times."""
        rounds: dict[str, list[float]] = {name: [] for name in lanes}
        for _ in range(ROUNDS):
            for name, lane in lanes.items():
                rounds[name].append(mean(self.ms(partial(use, lane, each)) for each in items))
        return {name: median(own) for name, own in rounds.items()}


class Stages(tacticopt.Progress):
    def __init__(self) -> None:
        self._began = time.perf_counter()

    def stage(self, message: str, spent_s: float = 0.0, budget_s: float | None = None) -> None:
        print(f"  {time.perf_counter() - self._began:5.0f} s  {message}")


def _show(times: dict[str, float]) -> None:
    for name, ms in times.items():
        if name != OURS:
            print(f"  {OURS} {times[OURS]:.3f} ms, {name} {ms:.3f} ms: {ms / times[OURS]:.2f}x")


def _show_error(pairs: Sequence[tuple[torch.Tensor, torch.Tensor]]) -> None:
    theirs, ours = (
        torch.cat([t.flatten() for t in side]).float() for side in zip(*pairs, strict=True)
    )
    print(f"  the relative L2 error against eager is {(ours - theirs).norm() / theirs.norm():.2g}")


def _first_output(model: Any, batch: dict) -> torch.Tensor:
    return model(**batch)[0]


def forward(name: str, kind: Any, bench: Bench) -> None:
    model = bench.load(kind, name)
    seen = bench.batches(name, bench.seen, SEARCHED_CALLS)
    unseen = bench.batches(name, bench.unseen, bench.arguments.calls)
    _show_error(bench.race(model, _first_output, seen, unseen, bench.compiled(model)))


def encode(bench: Bench) -> None:
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(bench.source("minilm"), device=bench.device).to(bench.dtype)
    model.max_seq_length = LONGEST

    def use(own: Any, texts: list[str]) -> torch.Tensor:
        return torch.from_numpy(own.encode(texts))

    rivals = bench.compiled(model, lambda own: own[0].auto_model)
    ((theirs, ours),) = bench.race(model, use, [bench.seen], [bench.unseen], rivals)
    cosines = torch.cosine_similarity(theirs.float(), ours.float())
    print(f"  a call has {len(cosines)} texts, and their least cosine is {cosines.min():.5f}")


def _generation(bench: Bench, model: Any, use: Use, seen: Sequence, unseen: Sequence) -> None:
    rivals = {}
    if bench.arguments.compile and bench.device == "cuda":
        # With this cache, `generate` compiles its step by itself, with CUDA graphs.
        rivals["torch.compile, static cache"] = rival = copy.deepcopy(model)
        rival.generation_config.cache_implementation = "static"
    pairs = [
        (a[0].tolist(), b[0].tolist()) for a, b in bench.race(model, use, seen, unseen, rivals)
    ]
    equal = sum(x == y for a, b in pairs for x, y in zip(a, b, strict=False))
    total, whole = sum(max(map(len, pair)) for pair in pairs), sum(a == b for a, b in pairs)
    print(f"  {equal / total:.1%} of {total} tokens are equal, and {whole} of {len(pairs)} texts")
    shared = sum(sum(takewhile(bool, map(eq, *pair))) for pair in pairs)
    flips = len(pairs) - whole
    print(f"  after the same tokens, the next one is equal in {shared / (shared + flips):.1%}")


def distilgpt2(bench: Bench) -> None:
    model = bench.load(transformers.AutoModelForCausalLM, "distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(bench.source("distilgpt2"))
    options = {"max_new_tokens": NEW_TOKENS, "min_new_tokens": NEW_TOKENS, "do_sample": False}

    def prompts(texts: Sequence[str]) -> list[Any]:
        cut = (" ".join(text.split()[: 8 + 5 * (at % 5)]) for at, text in enumerate(texts))
        return [tokenizer(text, return_tensors="pt").to(bench.device) for text in cut]

    def use(own: Any, prompt: Any) -> torch.Tensor:
        tokens = own.generate(**prompt, pad_token_id=tokenizer.eos_token_id, **options)
        return tokens[:, -NEW_TOKENS:]

    count = max(1, bench.arguments.calls // 6)
    _generation(bench, model, use, prompts(bench.seen[:PROMPTS]), prompts(bench.unseen[:count]))


def whisper(bench: Bench) -> None:
    model = bench.load(transformers.WhisperForConditionalGeneration, "whisper")
    extractor = transformers.AutoFeatureExtractor.from_pretrained(bench.source("whisper"))
    folder = bench.arguments.models
    signals, rate = clips(4 * PROMPTS, folder and folder / "speech.wav")
    features = extractor(signals[: 3 * PROMPTS], sampling_rate=rate, return_tensors="pt")
    each = features.input_features.to(bench.device, bench.dtype).split(1)

    def use(own: Any, clip: torch.Tensor) -> torch.Tensor:
        return own.generate(clip, language="en", task="transcribe", max_new_tokens=NEW_TOKENS)

    unseen = [clip for at, clip in enumerate(each) if at % 3]
    _generation(bench, model, use, each[::3], unseen[: max(1, bench.arguments.calls // 6)])


def overhead(bench: Bench) -> None:
    model = bench.load(transformers.AutoModel, "minilm")
    bench.optimize(model, _first_output, bench.batches("minilm", bench.seen, SEARCHED_CALLS))
    batches = bench.batches("minilm", bench.unseen, bench.arguments.calls) * ROUNDS
    (runner,) = model.forward.runners
    engine, inside, own = runner.engine, [], []

    def timed(arrays: dict) -> dict:
        started = time.perf_counter()
        outputs = engine(arrays)
        inside.append(time.perf_counter() - started)
        return outputs

    with bench.turn():
        added = [bench.ms(partial(model, **b)) - bench.ms(partial(engine, b)) for b in batches]
        runner.engine = timed
        for batch in batches:
            started = bench.finish()
            model(**batch)
            own.append(time.perf_counter() - started - inside[-1])
        runner.engine = engine
    print(f"  the host spends {1e6 * median(own):.0f} µs of a call outside the engine's own call")
    print(f"  a call ends {1000 * median(added):.0f} µs later than the engine's alone")


@torch.library.custom_op("benchmarks::unit_length", mutates_args=())
def unit_length(rows: torch.Tensor) -> torch.Tensor:
    return rows / rows.norm(dim=-1, keepdim=True)


unit_length.register_fake(torch.empty_like)


class Embedder(torch.nn.Module):
    def __init__(self, encoder: Any) -> None:
        super().__init__()
        self.encoder = encoder

    def forward(self, **batch: torch.Tensor) -> tuple[torch.Tensor]:
        return (unit_length(self.encoder(**batch).last_hidden_state[:, 0]),)


def in_part(bench: Bench) -> None:
    model = Embedder(bench.load(transformers.AutoModel, "minilm")).eval()
    seen = bench.batches("minilm", bench.seen, SEARCHED_CALLS)
    unseen = bench.batches("minilm", bench.unseen, bench.arguments.calls)
    _show_error(bench.race(model, _first_output, seen, unseen, {}))


CASES = {
    "minilm": partial(forward, "minilm", transformers.AutoModel),
    "distilbert": partial(forward, "distilbert", transformers.AutoModelForSequenceClassification),
    "encode": encode,
    "distilgpt2": distilgpt2,
    "whisper": whisper,
    "overhead": overhead,
    "partial": in_part,
}


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("cases", nargs="+", choices=CASES)
    parser.add_argument(
        "--models",
        type=Path,
        help=f"a folder with speech.wav and the saved models {', '.join(MODELS)}; default: the Hub",
    )
    parser.add_argument("--backend", default="auto")
    parser.add_argument("--store", type=Path)
    parser.add_argument("--trials", type=int, help="for each engine")
    parser.add_argument("--budget", help="for all of a case's engines")
    parser.add_argument("--calls", type=int, default=48, help="timed batches, or 6 times the texts")
    parser.add_argument("--compile", nargs="*", default=COMPILE_MODES, help="the rivals' modes")
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    # Beyond its limit, a rival would fall back to eager.
    torch._dynamo.config.recompile_limit = 64
    bench = Bench(arguments)
    for name in arguments.cases:
        print(f"\n{name}")
        with torch.no_grad():
            CASES[name](bench)
