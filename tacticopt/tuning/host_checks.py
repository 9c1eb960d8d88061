"""The refusals of a search that need only ONNX Runtime, so that `convert` can make them too."""

from tacticopt.accuracy.gate import Gate
from tacticopt.core.errors import InputError
from tacticopt.core.record import Accuracy
from tacticopt.core.saved_sets import SavedSets, save_sets
from tacticopt.core.source import Source
from tacticopt.core.tensors import ModelInfo
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.reference.outputs import check_reference, write_reference

_RANDOM_OPERATORS = ("Bernoulli", "Multinomial", "Random")
_MOST_CHECKED = 64


def check_on_host(source: Source, sets: ValidationSets) -> list[str]:
    """Refuse a model that does not run on these shapes and inputs. Otherwise return notices."""
    model, request = source.model, source.request
    # A search drops the other resized sets if they do not run.
    needed = sorted({*range(min(sets.own_count, _MOST_CHECKED)), *sets.timed})
    drawing = random_operators(model)
    inputs, outputs = (source.scratch / f"checked-{side}.npz" for side in ("in", "out"))
    save_sets(inputs, (sets.all[index] for index in needed * (2 if drawing else 1)))
    if not write_reference(source.path, inputs, outputs, sets.is_synthetic):
        return ["ONNX Runtime cannot run this model, so its shapes are not checked."]
    first, second = SavedSets(outputs)[: len(needed)], SavedSets(outputs)[len(needed) :]
    notices = check_reference(first)
    gate = Gate(model.outputs, request.gates, request.tolerance)
    if drawing and not (accuracy := gate.judge(first, second)).passed:
        raise unrepeatable(model, accuracy, keeps_seeds=False)
    return notices


def random_operators(model: ModelInfo) -> list[str]:
    return [name for name in model.operators if name.startswith(_RANDOM_OPERATORS)]


def unrepeatable(model: ModelInfo, accuracy: Accuracy, keeps_seeds: bool) -> InputError:
    return InputError(
        f"{model.file_name} draws random numbers ({', '.join(random_operators(model))}), and a "
        f"second run fails the accuracy gate against the first: {accuracy}."
        + ("" if keeps_seeds else " TensorRT ignores a seed in the model."),
        "Export it with the noise as an input, give --inputs that turn the noise off, "
        "or search with a --gate module:function that allows for the noise.",
    )
