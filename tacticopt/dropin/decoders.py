"""The calls that transformers' `generate` makes of a decoder.

A cache grows with every step, and an engine is quick only on a few shapes. It can pad the cache up
to one of those if a mask hides the padding, and if the positions are not counted from the cache's
length. So a call that comes without them is given those that the model would assume.
"""

from collections.abc import Collection, Iterable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch

from tacticopt.dropin.containers import CHANGED, CROSS_CACHE, is_from

PROMPT, STEP = "prompt", "step"
POSITIONS, _MASK = "position_ids", "attention_mask"


@cache
def is_cache(kind: type) -> bool:
    return is_from(kind, "transformers", "Cache")


def cache_among(values: Iterable[Any]) -> Any:
    for value in values:
        kind: type = type(value)
        if is_cache(kind):
            return value
    return None


def without_hidden(outputs: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """A prompt's outputs, with zeros in its cache at the positions that the mask hides.

    Nothing reads those. But the first of them see no token, and so attend to all positions alike.
    Their values would depend on the padding, which would then be ruled out.
    """
    mask = arguments.get("decoder_attention_mask", arguments.get("attention_mask"))
    is_own = "decoder_attention_mask" in arguments or "decoder_input_ids" not in arguments
    if not (is_own and isinstance(mask, torch.Tensor) and mask.ndim == 2):
        return outputs
    shown = mask[:, None, :, None] != 0
    grown = (name for name in outputs if name.startswith(CHANGED) and is_own_cache(name))
    return outputs | {name: torch.where(shown, outputs[name], 0) for name in grown}


def unpadded(names: Sequence[str], tensors: Sequence[Any]) -> list[list[Any]]:
    """A copy of a call whose masks hide nothing, if its texts are padded in front.

    A search cuts its first input set to other sizes. That would leave only padding, on which an
    attention and its export disagree.
    """
    named = list(zip(names, tensors, strict=True))
    masks = {n for n, t in named if n.endswith(_MASK) and t.ndim == 2 and not t[:, :1].all()}
    return [[torch.ones_like(t) if n in masks else t for n, t in named]] if masks else []


def is_own_cache(name: str) -> bool:
    """Whether a tensor's name is that of a cache of the decoder's own tokens."""
    return name.endswith(("_keys", "_values")) and f"_{CROSS_CACHE}_" not in name


class Decoder(NamedTuple):
    """The names of its arguments."""

    tokens: str
    mask: str | None
    positions: str | None

    @classmethod
    def of(cls, module: Any, parameters: Collection[str]) -> "Decoder | None":
        if not is_from(type(module), "transformers", "PreTrainedModel"):
            return None
        prefix = "decoder_" if "decoder_input_ids" in parameters else ""
        tokens, mask, positions = (
            name if (name := prefix + each) in parameters else None
            for each in ("input_ids", _MASK, POSITIONS)
        )
        return cls(tokens, mask, positions) if tokens else None

    def complete(self, arguments: dict[str, Any]) -> tuple[str, tuple[str, ...]]:
        """Add what is missing. Returns the stage of the call, and the names that were added."""
        tokens, held = arguments.get(self.tokens), cache_among(arguments.values())
        if held is None or not isinstance(tokens, torch.Tensor) or tokens.ndim != 2:
            return "", ()
        # A static cache holds its length in a tensor, which the host would have to wait for.
        if held.is_compileable:
            return "", ()
        (rows, count), past = tokens.shape, held.get_seq_length()
        stage = STEP if past and count == 1 else PROMPT
        if not self.mask or arguments.get(self.mask) is not None:
            return stage, ()
        arguments[self.mask] = tokens.new_ones((rows, past + count), dtype=torch.int64)
        if not self.positions or arguments.get(self.positions) is not None:
            return stage, (self.mask,)
        if stage == STEP:
            arguments[self.positions] = tokens.new_full((rows, 1), past, dtype=torch.int64)
        else:
            counted = torch.arange(past, past + count, device=tokens.device)
            arguments[self.positions] = counted.repeat(rows, 1)
        return stage, (self.mask, POSITIONS)
