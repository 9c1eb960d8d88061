"""The batch and sequence that a text model gets where no option sizes them."""

from collections.abc import Mapping

from tacticopt.core.records.commands import Sizes, dim_options
from tacticopt.core.records.tensors import ModelInfo
from tacticopt.data.dataset import Inputs
from tacticopt.data.processor import Processor
from tacticopt.data.shapes.dimensions import Symbol, symbols_of
from tacticopt.data.texts.dataset import Texts
from tacticopt.data.texts.tokens import feeds_of

_BATCH = (1, 8, 32)
# Attention's memory grows with the square of the length, so more must be asked for.
_LONGEST = 512
_USUAL_LENGTH = 64
# A score for each word of the vocabulary, at each token, is gigabytes at the usual batch.
_VOCABULARY, _BATCH_FOR_VOCABULARY = 10_000, (1, 2, 4)


def usual_sizes(
    model: ModelInfo, processor: Processor, stated: Mapping[Symbol, Sizes], inputs: Inputs | None
) -> tuple[dict[Symbol, Sizes], list[str]]:
    """Sizes for the dimensions that `stated` lacks, and a notice. Arrays bring their own."""
    texts = inputs if isinstance(inputs, Texts) else None
    if inputs is not texts or not (recipe := processor.recipes.text):
        return {}, []
    feeds_of(model.inputs)
    batches, sequences = (
        list(dict.fromkeys(filter(None, (symbols_of(spec)[axis] for spec in model.inputs))))
        for axis in (0, 1)
    )
    widths = (spec.dims[-1] for spec in model.outputs if len(spec.dims) > 2)
    is_wide = any(isinstance(width, int) and width >= _VOCABULARY for width in widths)
    batch = _BATCH_FOR_VOCABULARY if is_wide else _BATCH
    if isinstance(fixed := model.inputs[0].dims[0], int):
        batch = (fixed, fixed, fixed)
    batch = next((stated[symbol] for symbol in batches if symbol in stated), batch)
    longest = min(recipe.longest or _LONGEST, _LONGEST)
    typical = texts.typical_length(max(1, batch[1])) if texts else _USUAL_LENGTH
    usual = (1, max(1, min(typical, longest)), longest)
    sequence = next((stated[symbol] for symbol in sequences if symbol in stated), usual)
    sizes = dict.fromkeys(batches, batch) | dict.fromkeys(sequences, sequence)
    assumed = {
        what: (symbols, sizes[symbols[0]])
        for what, symbols in (("batches", batches), ("sequences", sequences))
        if symbols and stated.keys().isdisjoint(symbols)
    }
    if not assumed:
        return sizes, []
    ranges = " and ".join(f"{what} of {own[0]} to {own[2]}" for what, (_, own) in assumed.items())
    named = {s: own for symbols, own in assumed.values() for s in symbols if isinstance(s, str)}
    return sizes, [
        f"The engine takes {ranges}, and refuses others. "
        + (
            f"To change that, add these with your own MIN:OPT:MAX: {dim_options(named)}"
            if named
            else "To change that, give --min-shapes, --opt-shapes and --max-shapes."
        )
    ]
