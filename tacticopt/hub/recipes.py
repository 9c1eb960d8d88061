"""Reading a checkpoint's tokenizer, image processor and class names through its own library."""

import json
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from tacticopt.core.errors import InputError
from tacticopt.core.extras import import_extra
from tacticopt.core.hub_names import files_in
from tacticopt.data.processor import Recipes, TextRecipe
from tacticopt.data.texts.tokens import Encoder
from tacticopt.hub.checkpoint import Checkpoint
from tacticopt.hub.image_processors import read_timm_transform, read_transformers_processor
from tacticopt.hub.kinds import architecture_of, library_of
from tacticopt.hub.libraries import loading
from tacticopt.hub.sentence_settings import GIVE_ARRAYS, with_saved_settings

PROBE_TEXTS = ("A Naïve question, at 3 o'clock: why?", "No")
# The library's name for each of an `Encoder`'s feeds.
FEEDS = {"input_ids": "ids", "attention_mask": "mask", "token_type_ids": "types"}
# Without one of these, transformers makes up a tokenizer that knows no word.
_VOCABULARIES = ("tokenizer.json", "vocab*", "*.model")
# A tokenizer without a limit states a huge one.
_NO_LIMIT = 1_000_000
# These count positions from after the padding's id, so that RoBERTa has 514 for 512 tokens.
_LATE_POSITIONS = (
    *("roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl", "camembert", "xmod"),
    *("data2vec-text", "esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm"),
    "mpnet",
)


def read_recipes(checkpoint: Checkpoint) -> Recipes:
    library = library_of(checkpoint)
    marks_tokens = architecture_of(checkpoint).endswith(("TokenClassification", "Answering"))
    recipes = Recipes(
        classes=_ids_by_name(_class_names(checkpoint)),
        classifies_texts=library != "sentence_transformers" and not marks_tokens,
    )
    try:
        if library == "timm":
            return replace(recipes, picture=read_timm_transform(checkpoint))
        if checkpoint.json("preprocessor_config.json") or checkpoint.json("processor_config.json"):
            recipes = replace(recipes, picture=read_transformers_processor(checkpoint))
        if files_in(checkpoint.folder, *_VOCABULARIES):
            recipes = replace(recipes, text=_read_tokenizer(checkpoint))
    except InputError as error:
        # Arrays, or a function of the user's, need none of this.
        return replace(recipes, refusal=(error.cause, error.cure))
    return recipes


def _read_tokenizer(checkpoint: Checkpoint) -> TextRecipe:
    transformers = import_extra("transformers")
    with loading(checkpoint, "tokenizer"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(
            checkpoint.folder, trust_remote_code=checkpoint.is_trusted
        )
        if tokenizer.pad_token_id is None:
            tokenizer.pad_token_id = checkpoint.config.get("pad_token_id")
        if tokenizer.pad_token_id is None:
            raise InputError(
                f"The tokenizer of {checkpoint.label} has no token to pad a batch with.",
                "Set its pad_token, save it, and give --preprocess hf:./FOLDER.",
            )
        recipe = hasattr(tokenizer, "backend_tokenizer") and TextRecipe(
            _serialized(tokenizer),
            tuple(tokenizer.model_input_names),
            tokenizer.pad_token_id,
            _longest(checkpoint, tokenizer.model_max_length),
            tokenizer.padding_side == "left",
            tokenizer.truncation_side == "left",
            tokenizer.pad_token_type_id,
        )
        if not (recipe and _agrees(recipe, tokenizer)):
            raise InputError(
                f"The tokenizer of {checkpoint.label} does more than the `tokenizers` library can.",
                GIVE_ARRAYS,
            )
        return with_saved_settings(recipe, checkpoint)


def _serialized(tokenizer: Any) -> str:
    text = str(tokenizer.backend_tokenizer.to_str())
    if not getattr(tokenizer, "split_special_tokens", False):
        return text
    # The format has no such setting, but a token that it does not list is not looked for in a text.
    content = json.loads(text)
    added = [token for token in content["added_tokens"] if not token["special"]]
    return json.dumps(content | {"added_tokens": added})


def _longest(checkpoint: Checkpoint, stated: float) -> int | None:
    config = checkpoint.config
    positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
    if config.get("model_type") in _LATE_POSITIONS:
        padding = config.get("pad_token_id")
        positions -= 2 if padding is None or config["model_type"] == "mpnet" else padding + 1
    longest = int(min(stated, positions if positions > 0 else _NO_LIMIT))
    return longest if 0 < longest < _NO_LIMIT else None


def _agrees(recipe: TextRecipe, tokenizer: Any) -> bool:
    encoder = Encoder(recipe)
    texts = (*PROBE_TEXTS, " ".join(("Added:", *tokenizer.get_added_vocab())))
    for columns in ([texts], [texts, texts[::-1]]):
        expected = tokenizer(*map(list, columns), padding=True)
        found = encoder.padded(encoder.encode(list(zip(*columns, strict=True)), None))
        if not all(np.array_equal(found.get(FEEDS.get(n, ""), ()), a) for n, a in expected.items()):
            return False
    return True


def _class_names(checkpoint: Checkpoint) -> Mapping[int, Sequence[str]]:
    """ImageNet's names list their synonyms, as in `tabby, tabby cat`."""
    config = checkpoint.config
    names = config.get("id2label") or config.get("label_names") or {}
    if not names and library_of(checkpoint) == "timm":
        data = import_extra("timm").data
        if subset := data.infer_imagenet_subset(config):
            info = data.ImageNetInfo(subset)
            words = map(info.index_to_description, range(info.num_classes()))
            described = enumerate(zip(info.label_names(), words, strict=True))
            return {at: [name, *name.split(", "), synset] for at, (synset, name) in described}
    items = names.items() if isinstance(names, dict) else enumerate(names)
    known = {int(at): str(name) for at, name in items if str(at).isdecimal()}
    if not known and architecture_of(checkpoint).endswith("Classification"):
        # transformers does not save its default.
        known = {0: "LABEL_0", 1: "LABEL_1"}
    return {at: [name, *name.split(", ")] for at, name in known.items()}


def _ids_by_name(names: Mapping[int, Sequence[str]]) -> dict[str, int]:
    """Without the names that several classes share, like the bird and the machine `crane`."""
    counts = Counter(name for own in names.values() for name in set(own))
    return {name: at for at, own in names.items() for name in own if counts[name] == 1}
