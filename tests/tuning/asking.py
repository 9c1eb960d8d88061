"""A search's questions to the reference, without its trials."""

from tacticopt.backends.cpu.builder import CpuBuilder
from tacticopt.cli.commands.search import search
from tacticopt.core.arrays.saved_sets import SavedSets
from tacticopt.core.records.build_input import BuildInput
from tacticopt.data.validation_sets import ValidationSets
from tacticopt.model.reading import read_model
from tacticopt.reference.outputs import write_reference
from tacticopt.request.resolve import Options, resolve
from tacticopt.tuning.validation.host_checks import ask_host, check_range


def ask(path, words="", inputs=None):
    """The answer for each dimension, by its name, and the notices."""
    typed = search.make_context("search", [str(path), *words.split()]).params | {"inputs": inputs}
    options = Options.from_keywords({k: v for k, v in typed.items() if v is not None})
    model, folder = read_model(path), path.parent
    resolved = resolve(options, model, CpuBuilder(1))
    source = BuildInput(path, model, resolved.request, (), folder)
    sets = ValidationSets(folder / "in.npz", resolved.dataset, model.inputs, resolved.request)
    notices = check_range(source, sets)
    assert write_reference(path, sets.all.path, folder / "out.npz", inputs is None)
    found = ask_host(source, sets, SavedSets(folder / "out.npz"), ())
    return {each.name: each for each in found.dimensions}, [*notices, *found.notices]
