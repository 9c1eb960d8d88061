"""Small modules for `optimize`. Importing this needs PyTorch."""

from dataclasses import dataclass
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn

from tests.hub.checkpoints import TINY


class Pair(NamedTuple):
    first: torch.Tensor
    rest: list


@dataclass
class Result:
    scores: torch.Tensor
    more: dict
    label: str | None = None


class Net(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout())
        self.gain, self.settings, self.offsets = 2.0, SimpleNamespace(shift=0.5), [1.0]
        self.eval()

    def forward(self, x, mask=None, *, power=1):
        y = self.body(x) ** power * self.gain + self.settings.shift + self.offsets[0]
        y = y if mask is None else y * mask
        return Result(y, {"pair": Pair(y.argmax(1), [x, y, None])}, "net")


@torch.library.custom_op("tests::halved", mutates_args=())
def halved(x: torch.Tensor) -> torch.Tensor:
    return x / 2


halved.register_fake(torch.empty_like)


class Odd(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = nn.Linear(4, 4)

    def forward(self, x):
        y = self.inner(x)
        return halved(y)  # has no translation


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.taken, self.other, self.odd = nn.Linear(4, 4), nn.Linear(4, 4), Odd()
        self.eval()

    def forward(self, x):
        if x.sum() > 0:  # branches on its data
            return self.odd(self.taken(x))
        return self.other(x)


class Centred(nn.Linear):
    """Its rows depend on each other."""

    def forward(self, x):
        return super().forward(x - x.mean(0))


def with_forward(forward):
    torch.manual_seed(0)
    module = type("Custom", (nn.Module,), {"forward": forward})()
    module.linear = nn.Linear(4, 4)
    return module.eval()


def rows(count, seed=0):
    return torch.rand(count, 4, generator=torch.Generator().manual_seed(seed))


def gpt2():
    import transformers

    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": None, "pad_token_id": 0}
    sizes = {"vocab_size": 40, "n_positions": 24, "n_embd": 16, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(initializer_range=0.5, **sizes, **tokens)
    return transformers.GPT2LMHeadModel(config).eval()


def whisper():
    import transformers

    torch.manual_seed(0)
    both = {"layers": 1, "attention_heads": 2, "ffn_dim": 16}
    config = transformers.WhisperConfig(
        **{
            f"{side}_{name}": size for side in ("encoder", "decoder") for name, size in both.items()
        },
        **dict.fromkeys(("pad_token_id", "bos_token_id", "decoder_start_token_id"), 1),
        eos_token_id=2,
        vocab_size=40,
        d_model=16,
        num_mel_bins=4,
        max_source_positions=6,
        max_target_positions=16,
        begin_suppress_tokens=None,
        init_std=0.5,
    )
    return transformers.WhisperForConditionalGeneration(config).eval()


def with_a_sliding_window():
    import transformers

    torch.manual_seed(0)
    config = transformers.MistralConfig(
        vocab_size=40, sliding_window=4, num_key_value_heads=2, **TINY
    )
    return transformers.MistralForCausalLM(config).eval()


def prompts(count, length, seed=0):
    ids = torch.randint(3, 40, (count, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
