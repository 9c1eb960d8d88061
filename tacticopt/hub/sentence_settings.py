"""What sentence-transformers does to a text beyond its tokenizer, by a model's saved settings."""

from dataclasses import replace
from typing import Any

from tacticopt.core.errors import InputError
from tacticopt.data.processor import TextRecipe
from tacticopt.hub.checkpoint import Checkpoint

GIVE_ARRAYS = "Save its batches as .npz files, and give their folder as --inputs."
# Early releases named the file after the architecture.
_FILES = "sentence_*_config.json"
# Arguments of the tokenizer's call, with the values that change no token of a text.
_USUAL = {
    "truncation": (True, "longest_first"),
    "padding": (True, "longest"),
    "add_special_tokens": (True,),
}


def with_saved_settings(recipe: TextRecipe, checkpoint: Checkpoint) -> TextRecipe:
    """For an embedder or a cross-encoder. A setting that a recipe cannot hold is refused."""
    if not checkpoint.json("modules.json"):
        return recipe
    files = (checkpoint.json(path.name) for path in sorted(checkpoint.folder.glob(_FILES)))
    own: dict[str, Any] = next(filter(None, files), {})
    shared = checkpoint.json("config_sentence_transformers.json")
    groups = own.get("processing_kwargs") or {}
    call = (groups.get("text") or {}) | (groups.get("common") or {})
    loaded = own.get("tokenizer_args") or own.get("processor_kwargs") or {}
    limits = call.pop("max_length", None), loaded.pop("model_max_length", None)
    unknown = [
        *(f"{name}={value!r}" for name, value in call.items() if value not in _USUAL.get(name, ())),
        *(f"{name}={value!r}" for name, value in loaded.items() if name != "trust_remote_code"),
        *(["a chat template"] if "message" in (own.get("modality_config") or {}) else []),
    ]
    if unknown:
        raise InputError(
            f"{checkpoint.label} tokenizes with {unknown[0]}, which is not repeated here.",
            GIVE_ARRAYS,
        )
    longest = next(filter(None, (*limits, own.get("max_seq_length"))), None)
    return replace(
        recipe,
        longest=int(longest) if longest else recipe.longest,
        prompt=(shared.get("prompts") or {}).get(shared.get("default_prompt_name")) or "",
        lowercases=bool(own.get("do_lower_case")),
    )
