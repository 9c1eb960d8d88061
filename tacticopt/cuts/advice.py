"""The cure for a refused operator: the options for the largest part that the back end takes."""

import re
import tempfile
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from onnx import TensorProto

from tacticopt.core.errors import BackendError, RefusedOperatorError, TacticoptError
from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.commands import cut_options
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import Features, Request
from tacticopt.core.records.tensors import Arrays, ModelInfo, Whole
from tacticopt.cuts.keeping import write_part
from tacticopt.cuts.largest import Choice, Survey
from tacticopt.cuts.probing import Probe
from tacticopt.cuts.resolving import describe_part, examples_of, inner_feed
from tacticopt.cuts.wiring import Wiring
from tacticopt.data.dataset import ArrayDataset, Batch
from tacticopt.request.io_types import IoTypes
from tacticopt.request.resolve import Feed, Options, Resolved

# Raises what a search of this source would before any build, and may then try one.
Inspect = Callable[[BuildInput], object]

_MOST_TRIES = 8
_LEAST_SHARE = 0.01
_FLOATS = (TensorProto.FLOAT, TensorProto.FLOAT16, TensorProto.DOUBLE)


def with_cut(
    refusal: RefusedOperatorError,
    source: BuildInput,
    resolved: Resolved,
    inspect: Inspect,
    progress: Progress,
) -> RefusedOperatorError:
    """The refusal as it is, if no part is found. Otherwise its cure ends in a line of options."""
    progress.stage("Looking for the largest part that can be built")
    choice = None
    # Whatever stops the advice, the refusal is the error to report.
    with suppress(TacticoptError):
        choice = _largest(refusal.cause, source, resolved, inspect)
    if choice is None:
        return refusal
    request = source.request
    place = "in the place of yours" if request.starts or request.ends else "to the same command"
    stale = " and ".join(_outdated(request, source.model, choice))
    share = "over 99%" if choice.share >= 0.995 else f"{choice.share:.0%}"
    doubt = choice.failure and f"A first build of it failed, as others may: {choice.failure}\n"
    return RefusedOperatorError(
        refusal.cause,
        f"{refusal.cure}\nOr tune the largest part without it, which has {share} of the model's "
        "work. `tacticopt export --format onnx` then writes the rest, to run around the engine. "
        f"{doubt}"
        f"{f'Leave out {stale}, and add' if stale else 'Add'} this {place}:\n"
        + cut_options(choice.starts, choice.ends),
    )


def _largest(cause: str, source: BuildInput, resolved: Resolved, inspect: Inspect) -> Choice | None:
    request = source.request
    whole = source.model.whole or Whole(str(source.path), source.model)
    outer = (
        resolved.outer if source.model.whole else Feed(IoTypes(), request.shapes, resolved.dataset)
    )
    if outer is None:
        return None
    wiring, examples = Wiring(Path(whole.path)), examples_of(whole.model, outer)()
    # A few sets show whether the part can be read, as well as all would.
    batches = list(map(Batch, examples))
    outer = replace(outer, dataset=outer.dataset and ArrayDataset(lambda: batches, ()))
    refused = _Refused(wiring, whole.model)
    if not refused.add(cause):
        return None
    survey, runs_whole = _survey(wiring, refused.places, examples[0], source)
    for _ in range(_MOST_TRIES):
        choice = survey.largest(refused.places, request.starts, request.ends, runs_whole)
        if not choice or choice.share < _LEAST_SHARE or not (choice.starts or choice.ends):
            return None
        with tempfile.TemporaryDirectory() as name:
            path, scratch = Path(name, source.path.name), Path(name, "work")
            scratch.mkdir()
            write_part(path, whole, choice.starts, choice.ends, (), examples, source.plugins)
            model = replace(describe_part(path), whole=whole)
            feed = inner_feed(Options(plugins=source.plugins), model, outer, scratch, Progress())
            features = Features(embed_plugins=request.features.embed_plugins)
            own = Request(shapes=feed.ranges, knobs=request.knobs, features=features)
            try:
                inspect(BuildInput(path, model, own, source.plugins, scratch))
            except RefusedOperatorError as error:
                if refused.add(error.cause):
                    continue
                return None
            except BackendError as error:
                return replace(choice, failure=error.cause)
        return choice
    return None


class _Refused:
    """The nodes to leave out. Random ones always are, since no gate could judge them."""

    def __init__(self, wiring: Wiring, model: ModelInfo) -> None:
        self._wiring, self._operators = wiring, model.operators
        self._by_values, self._seen = wiring.by_values(), set[str]()
        self.places = wiring.sized_by_values(model.inputs)
        self.places |= set(filter(wiring.is_random, range(len(wiring.nodes))))

    def add(self, cause: str) -> bool:
        """Whether the refusal names any node."""
        stated = re.search(r"node (.*?), operator (\w+)", cause)
        words = {stated[2]} if stated else set(re.findall(r"\w+", cause))
        operators = words.intersection(self._operators)
        nodes = {
            place: [node for node in self._wiring.within(place) if node.op_type in operators]
            for place in range(len(self._wiring.nodes))
        }
        alike = {place for place, own in nodes.items() if own}
        named = {p for p in alike if stated and any(repr(n.name) == stated[1] for n in nodes[p])}
        # One that reads shapes alone may be computed beforehand.
        with_data = {p for p in alike if not self._by_values.isdisjoint(self._wiring.makes[p])}
        # A parser may refuse one node's attributes, and take the others of its kind.
        is_alone = named and "cannot parse" in cause and self._seen.isdisjoint(operators)
        is_alone = is_alone and not any(nodes[place][0].domain for place in named)
        self.places |= named if is_alone else (named | with_data) or alike
        self._seen |= operators
        return bool(alike)


def _survey(
    wiring: Wiring, refused: set[int], example: Arrays, source: BuildInput
) -> tuple[Survey, bool]:
    """And whether ONNX Runtime runs the whole model, as it must to feed a later part."""
    probe = Probe(wiring, wiring.outputs, source.plugins)
    runs = probe.shapes([example])
    runs_whole, types = bool(runs), probe.types(runs[0] if runs else {})
    if not runs_whole:
        late = wiring.made_from(refused)
        feeding = {
            n for p, made in enumerate(wiring.makes) if late & {*made} for n in wiring.reads[p]
        }
        early = ((feeding | {*wiring.outputs}) & wiring.varying) - late
        runs = Probe(wiring, sorted(early), source.plugins).shapes([example]) if early else []
    kinds = {name: value.type.tensor_type for name, value in types.items()}
    # A size that nothing tells counts as 1.
    shapes = {
        name: tuple(dim.dim_value or 1 for dim in kind.shape.dim)
        for name, kind in kinds.items()
        if kind.HasField("shape")
    }
    floats = {name for name, kind in kinds.items() if kind.elem_type in _FLOATS}
    return Survey(wiring, shapes | (runs[0] if runs else {}), floats), runs_whole


def _outdated(request: Request, model: ModelInfo, choice: Choice) -> list[str]:
    """The options that speak of inputs or outputs which the part may not have."""
    features = request.features
    new_start = choice.starts != request.starts
    new_end = bool(choice.ends) and {*choice.ends} != {spec.name for spec in model.outputs}
    flags = {
        "--gate": new_end and request.gates,
        "--output-type": new_end and request.output_types,
        "--output-format": new_end and features.output_formats,
        "--input-type": new_start and request.input_types,
        "--input-format": new_start and features.input_formats,
        "--serve": new_start and request.served,
        "--ignore-padding": new_start and request.ignore_padding,
    }
    return [flag for flag, applies in flags.items() if applies]
