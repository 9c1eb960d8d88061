"""A checkpoint as a PyTorch module that takes tensors by name, and returns its task's results."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from tacticopt.core.errors import InputError
from tacticopt.core.extras import import_extra
from tacticopt.data.processor import TextRecipe
from tacticopt.data.texts.tokens import Encoder
from tacticopt.hub.checkpoint import Checkpoint
from tacticopt.hub.kinds import OWN_WAY, PIXELS, Kind
from tacticopt.hub.libraries import loading, own_code
from tacticopt.hub.recipes import FEEDS, PROBE_TEXTS

_EMBEDDING = "sentence_embedding"
# A configuration may name an attention kernel to be fetched and run, so one is always given.
_AS_EXPORTED = {"dtype": torch.float32, "attn_implementation": "eager"}

# From the model and its inputs to its results.
_Run = Callable[[Any, dict[str, Any]], Any]


class Network(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: Any, run: _Run, inputs: Sequence[str], outputs: Sequence[str]):
        super().__init__()
        self.model, self._run = model, run
        self.inputs, self._outputs = inputs, outputs
        self.original_name = type(model).__name__
        self.eval()

    def forward(self, **tensors: Any) -> dict[str, Any]:
        results = self._run(self.model, tensors)
        return {name: results[name] for name in self._outputs if results.get(name) is not None}


def load_network(checkpoint: Checkpoint, kind: Kind, text: TextRecipe | None) -> Network:
    library = import_extra(kind.library)
    folder = str(checkpoint.with_weights())
    with loading(checkpoint, "model"):
        if kind.library == "timm":
            model = library.create_model(f"local-dir:{folder}", pretrained=True, exportable=True)
            name = "logits" if model.num_classes else "features"
            return Network(model.float(), lambda m, x: {name: m(x[PIXELS])}, [PIXELS], [name])
        if kind.library == "sentence_transformers":
            return _embedder(library, checkpoint, folder, text)
        return _transformer(library, checkpoint, folder, kind, text)


def _transformer(
    library: Any, checkpoint: Checkpoint, folder: str, kind: Kind, text: TextRecipe | None
) -> Network:
    model, found = getattr(library, kind.loader).from_pretrained(
        folder,
        trust_remote_code=checkpoint.is_trusted,
        use_safetensors=None if checkpoint.is_trusted else True,
        output_loading_info=True,
        **_AS_EXPORTED,
    )
    # The library fills what is missing with random numbers.
    missing = sorted(found["missing_keys"])
    spare = [key for key in missing if "pooler" in key and "pooler_output" in kind.outputs]
    if lacking := [key for key in missing if key not in spare]:
        raise InputError(
            f"{checkpoint.label} has no weights for {lacking[0]}, so its answers would be random.",
            "Give a model that was trained for its task.",
        )
    if model.main_input_name != ("input_ids" if kind.takes_text else PIXELS):
        raise InputError(f"{checkpoint.label} takes {model.main_input_name}.", OWN_WAY)
    model.config.use_cache = False
    inputs = _token_inputs(model, text) if kind.takes_text else [PIXELS]
    outputs = [name for name in kind.outputs if not (spare and name == "pooler_output")]
    return Network(model, lambda m, tensors: m(**tensors, return_dict=True), inputs, outputs)


def _embedder(
    library: Any, checkpoint: Checkpoint, folder: str, text: TextRecipe | None
) -> Network:
    for module in () if checkpoint.is_trusted else checkpoint.json("modules.json"):
        # The library would take Tanh in the place of an activation that is not PyTorch's.
        own = checkpoint.json(f"{module['path']}/config.json") if "Dense" in module["type"] else {}
        is_known = own.get("activation_function", "torch.").startswith("torch.")
        if not (is_known and module["type"].startswith("sentence_transformers.")):
            raise own_code(checkpoint)
    model = library.SentenceTransformer(
        folder,
        device="cpu",
        trust_remote_code=checkpoint.is_trusted,
        local_files_only=not checkpoint.is_trusted,
        model_kwargs=dict(_AS_EXPORTED),
    )
    inner = model.transformers_model
    inner.config.use_cache = False
    network = Network(model, _embed, _token_inputs(inner, text), [_EMBEDDING])
    if not _embeds_alike(network, text):
        raise InputError(
            f"The `encode` of {checkpoint.label} does more than run its modules on the tokens.",
            OWN_WAY,
        )
    return network


def _embed(model: Any, tensors: dict[str, Any]) -> dict[str, Any]:
    embedding = model(dict(tensors))[_EMBEDDING]
    return {_EMBEDDING: embedding[:, : model.truncate_dim] if model.truncate_dim else embedding}


def _token_inputs(model: Any, text: TextRecipe | None) -> list[str]:
    """Those that both its tokenizer makes and the model takes."""
    taken = inspect.signature(model.forward).parameters
    has_types = (getattr(model.config, "type_vocab_size", None) or 0) > 1
    made = text.inputs if text else [name for name in FEEDS if has_types or "type" not in name]
    return [name for name in FEEDS if name in made and name in taken]


def _embeds_alike(network: Network, text: TextRecipe | None) -> bool:
    if text:
        encoder = Encoder(text)
        made = encoder.padded(encoder.encode([(each,) for each in PROBE_TEXTS], text.longest))
        tokens = {name: torch.from_numpy(made[feed]) for name, feed in FEEDS.items()}
    else:
        prompt = network.model.prompts.get(network.model.default_prompt_name)
        tokens = network.model.preprocess(list(PROBE_TEXTS), prompt=prompt)
    with torch.no_grad():
        found = network(**{n: tokens[n] for n in network.inputs if n in tokens})[_EMBEDDING]
    expected = network.model.encode(list(PROBE_TEXTS), show_progress_bar=False)
    return bool(found.shape == expected.shape and np.allclose(found.numpy(), expected, atol=1e-4))
