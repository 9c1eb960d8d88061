"""What kind of model a checkpoint holds, by its configuration alone, or why it is refused."""

from dataclasses import dataclass
from typing import Literal

from tacticopt.core.errors import InputError
from tacticopt.hub.checkpoint import Checkpoint

PIXELS = "pixel_values"
OWN_WAY = (
    "Load it in Python, and give tacticopt.search the module that you want tuned, with example "
    "inputs. Or export it to ONNX, and give that file."
)


@dataclass(frozen=True)
class Kind:
    library: Literal["transformers", "sentence_transformers", "timm"]
    takes_text: bool
    # For transformers: the class that loads it.
    loader: str = ""
    # The results that the engine keeps, of those that the model has.
    outputs: tuple[str, ...] = ()


# By the end of the architecture's name.
_TASKS = {
    "ForSequenceClassification": ("logits",),
    "ForTokenClassification": ("logits",),
    "ForQuestionAnswering": ("start_logits", "end_logits"),
    "ForMaskedLM": ("logits",),
    "ForImageClassification": ("logits",),
    "ForObjectDetection": ("logits", "pred_boxes"),
    "ForSemanticSegmentation": ("logits",),
    "ForDepthEstimation": ("predicted_depth",),
}
_ENCODER_OUTPUTS = ("last_hidden_state", "pooler_output")
_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration", "EncoderDecoderModel")


def library_of(checkpoint: Checkpoint) -> Literal["transformers", "sentence_transformers", "timm"]:
    if "architecture" in checkpoint.config and "model_type" not in checkpoint.config:
        return "timm"
    saved_as = checkpoint.json("config_sentence_transformers.json").get("model_type")
    is_embedder = checkpoint.json("modules.json") and saved_as in (None, "SentenceTransformer")
    return "sentence_transformers" if is_embedder else "transformers"


def architecture_of(checkpoint: Checkpoint) -> str:
    return str((checkpoint.config.get("architectures") or [""])[0])


def kind_of(checkpoint: Checkpoint) -> Kind:
    config, label, library = checkpoint.config, checkpoint.label, library_of(checkpoint)
    if library == "timm":
        return Kind(library, takes_text=False)
    if checkpoint.json("adapter_config.json"):
        raise InputError(
            f"{label} is an adapter for another model.",
            "Merge the two with PEFT's merge_and_unload, save the result, and give its folder.",
        )
    if "model_type" not in config:
        raise InputError(
            f"{label} has no config.json of transformers, sentence-transformers or timm.", OWN_WAY
        )
    if config.get("quantization_config"):
        raise InputError(
            f"{label} is quantized for another runtime.",
            "Give the float model, with --precision fp16,int8 for 8 bits.",
        )
    if "sampling_rate" in checkpoint.json("preprocessor_config.json"):
        raise _unsupported(checkpoint, "takes sound")
    if config.keys() & {"vision_config", "text_config"}:
        raise _unsupported(checkpoint, "takes both texts and pictures")
    takes_text, architecture = "vocab_size" in config, architecture_of(checkpoint)
    if library == "sentence_transformers":
        return Kind(library, takes_text=True)
    if len(checkpoint.json("modules.json")) > 1:
        raise _unsupported(
            checkpoint, "has modules of sentence-transformers that give no embedding"
        )
    if task := next(filter(architecture.endswith, _TASKS), None):
        return Kind(library, takes_text, f"AutoModel{task}", _TASKS[task])
    if architecture.endswith(_GENERATORS) or config.get("is_encoder_decoder"):
        raise _unsupported(checkpoint, "generates, which takes a loop around the model")
    if architecture and not architecture.endswith("Model"):
        raise _unsupported(checkpoint, "has a task that is not loaded by name")
    return Kind(library, takes_text, "AutoModel", _ENCODER_OUTPUTS)


def _unsupported(checkpoint: Checkpoint, why: str) -> InputError:
    architecture = architecture_of(checkpoint) or checkpoint.config["model_type"]
    return InputError(f"{checkpoint.label} ({architecture}) {why}.", OWN_WAY)
