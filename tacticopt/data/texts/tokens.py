"""From texts to a model's padded inputs, with the `tokenizers` library alone."""

from collections.abc import Sequence

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.extras import import_extra
from tacticopt.core.records.tensors import Array, Arrays, TensorSpec, format_shape
from tacticopt.data.processor import TextRecipe

# What an input gets, by a part of its name. The one that has none of these gets the tokens.
_FEEDS = {"mask": "mask", "type": "types", "segment": "types", "position": "positions"}
_CHUNK = 1024


def feeds_of(specs: Sequence[TensorSpec]) -> dict[str, str]:
    feeds = {
        spec.name: next((feed for part, feed in _FEEDS.items() if part in spec.name.lower()), "ids")
        for spec in specs
    }
    ids = [spec for spec in specs if feeds[spec.name] == "ids"]
    if len(ids) != 1 or "int" not in ids[0].dtype or any(len(spec.dims) != 2 for spec in specs):
        takes = ", ".join(f"{spec.name} ({format_shape(spec.dims)})" for spec in specs)
        raise InputError(
            "A tokenizer makes ids, a mask, token types and positions, each as batch x sequence, "
            f"but the model takes {takes}.",
            "Give the inputs that it takes as arrays, without --preprocess.",
        )
    return feeds


class Encoder:
    def __init__(self, recipe: TextRecipe) -> None:
        self._recipe = recipe
        self._tokenizer = import_extra("tokenizers").Tokenizer.from_str(recipe.tokenizer)
        self._tokenizer.no_padding()

    def added_tokens(self, is_pair: bool) -> int:
        return int(self._tokenizer.num_special_tokens_to_add(is_pair))

    def encode(self, samples: Sequence[tuple[str, ...]], longest: int | None) -> list[Array]:
        """For each text or pair, a row of ids and a row of their types."""
        recipe, tokenizer = self._recipe, self._tokenizer
        tokenizer.no_truncation()
        if longest:
            tokenizer.enable_truncation(longest, direction="left" if recipe.cuts_left else "right")
        tokens = []
        for start in range(0, len(samples), _CHUNK):
            encoded = tokenizer.encode_batch(
                list(map(self._given, samples[start : start + _CHUNK]))
            )
            tokens += [np.array([each.ids, each.type_ids], np.int32) for each in encoded]
        return tokens

    def padded(self, tokens: Sequence[Array], shortest: int = 1) -> Arrays:
        """One batch, as long as its longest text, under the names of the feeds."""
        recipe, length = self._recipe, max(shortest, *(each.shape[1] for each in tokens))
        ids, types, mask = (
            np.full((len(tokens), length), fill, np.int64)
            for fill in (recipe.pad_id, recipe.pad_type_id, 0)
        )
        for row, each in enumerate(tokens):
            own = slice(length - each.shape[1], None) if recipe.pads_left else slice(each.shape[1])
            ids[row, own], types[row, own], mask[row, own] = *each, 1
        positions = np.maximum(mask.cumsum(axis=1) - 1, 0)
        return {"ids": ids, "types": types, "mask": mask, "positions": positions}

    def _given(self, sample: tuple[str, ...]) -> str | tuple[str, ...]:
        texts = (self._recipe.prompt + sample[0], *sample[1:])
        texts = tuple(map(str.lower, texts)) if self._recipe.lowercases else texts
        return texts if texts[1:] else texts[0]
