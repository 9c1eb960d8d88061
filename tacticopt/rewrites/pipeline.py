"""The ONNX file that a candidate is built from: rewrites, forms, decomposition, precision, Q/DQ.

Each step writes a variant of the graph into one folder, where the variants share their weights.
onnx is imported only when a variant is written, which a cached search never does.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from filelock import FileLock

from tacticopt.core.records.build_input import BuildInput
from tacticopt.core.records.knobs import PRECISION, Settings
from tacticopt.core.records.recipe import (
    PLAIN_QDQ,
    SPLIT_TF32,
    Calibration,
    QdqForm,
    Recipe,
    float_type,
    quantized_type,
)
from tacticopt.core.serial import digest
from tacticopt.rewrites.registry import rewrites_in

# No parser has the gated activations. Attention builds only at some types and head sizes, and a
# Gemm with factors only in FP32. The parser refuses capitals in an Einsum, and biases in int32.
# RTX 1.4 takes zeros that are added to a Conv1d of dynamic length for a bias, and fails to build.
ALWAYS_DECOMPOSED = frozenset(
    {
        "Attention",
        "ConstantOfShape",
        "DequantizeLinear",
        "Einsum",
        "Gemm",
        "GeGLU",
        "SwiGLU",
        "Swish",
    }
)
_HALVES = ("fp16", "bf16")
_HAVE_BOUNDS = frozenset({"Clip", "Pad"})


def rewritten_graph(source: BuildInput, settings: Settings) -> Path:
    """The model with the settings' graph rewrites, in its own precision."""
    if not (specs := rewrites_in(settings)):
        return source.path
    from tacticopt.rewrites.applying import apply_rewrites

    step = partial(apply_rewrites, specs=specs, request=source.request)
    return _variant(source, source.path, step, "rewritten", [spec.knob for spec in specs])


def canonical_graph(source: BuildInput, path: Path) -> Path:
    """The graph at `path` with its constants folded, for a parser that refuses it as it is."""
    from tacticopt.rewrites.applying import apply_rewrites

    specs = rewrites_in({"fold_constants": True})
    step = partial(apply_rewrites, specs=specs, request=source.request)
    return _variant(source, path, step, "canonical", [])


def traced_graph(source: BuildInput, settings: Settings, tensors: Sequence[str]) -> Path:
    """The rewritten graph, with these of its tensors as outputs too."""
    path = rewritten_graph(source, settings)
    if not tensors:
        return path
    from tacticopt.rewrites.unfusing import expose

    return _variant(source, path, partial(expose, tensors=tensors), "traced", tensors)


def formed_graph(source: BuildInput, path: Path, forms: Mapping[str, str]) -> Path:
    """The graph at `path`, with these nodes written in these forms."""
    if not forms:
        return path
    from tacticopt.rewrites.forms.applying import apply_forms

    step = partial(apply_forms, forms=forms, request=source.request)
    return _variant(source, path, step, "formed", sorted(forms.items()))


def decomposed_graph(source: BuildInput, path: Path, unparsed: Collection[str]) -> Path:
    """The graph at `path`, with what TensorRT cannot parse or build in simpler operators."""
    operators = ALWAYS_DECOMPOSED.union(unparsed)
    if path == source.path and operators.isdisjoint(source.model.operators):
        return path
    from tacticopt.rewrites.decompose import decompose

    step = partial(decompose, operators=operators, request=source.request)
    return _variant(source, path, step, "spelled", sorted(operators))


def model_for(
    source: BuildInput,
    settings: Settings,
    recipe: Recipe,
    strongly_typed: bool,
    quantizable: Mapping[str, Collection[str]],
    *,
    unparsed: Collection[str] = (),
    plain_flag: bool = False,
    qdq_form: QdqForm = PLAIN_QDQ,
) -> Path:
    """`unparsed` are the operators that an older parser lacks.

    A weakly typed build gets its masks clamped and its guards marked, unless `plain_flag` is set.
    """
    from tacticopt.model.compatibility import with_bounds_as_inputs
    from tacticopt.quantization.qdq import quantize_model
    from tacticopt.rewrites.precision.convert import convert_model
    from tacticopt.rewrites.precision.guards import mark_guards
    from tacticopt.rewrites.precision.split_products import split_products
    from tacticopt.rewrites.unfusing import add_barriers

    model, precision = source.model, settings[PRECISION]
    path = formed_graph(source, traced_graph(source, settings, recipe.traced), recipe.forms)
    path = decomposed_graph(source, path, unparsed)
    floats, required = str(float_type(precision)), _required_types(source, path)
    # Casts between a model's own Q/DQ pair and its layer would undo the quantization.
    is_lowerable = model.precision == "fp32" and not model.quantized
    if is_lowerable and floats in _HALVES:
        if strongly_typed:
            if quantized_type(precision) and not _HAVE_BOUNDS.isdisjoint(model.operators):
                path = _variant(source, path, with_bounds_as_inputs, "raised", [])
            kept = [node for node in recipe.fp32_nodes if node not in required]
            kept += [node for node, wanted in required.items() if wanted != floats]
            lower = partial(convert_model, precision=floats, fp32_nodes=kept)
            path = _variant(source, path, lower, floats, kept)
        elif not plain_flag:
            path = _variant(source, path, partial(mark_guards, precision=floats), "guarded", floats)
    if precision == SPLIT_TF32:
        path = _variant(source, path, with_bounds_as_inputs, "raised", [])
        path = _variant(source, path, split_products, "split", [])
    for other in (half for half in _HALVES if strongly_typed and half != floats):
        if nodes := [node for node, wanted in required.items() if wanted == other]:
            lower = partial(convert_model, precision=other, only_nodes=nodes)
            path = _variant(source, path, lower, f"some-{other}", nodes)
    if (kind := quantized_type(precision)) and not model.quantized:
        assert source.calibration, "a build that quantizes is given its calibration"
        calibration = Calibration.read(source.calibration).of_kinds(quantizable[kind])
        choices: dict[str, Any] = {
            "calibration": calibration.under(settings),
            "left_out": (*recipe.unquantized, *recipe.fp32_nodes, *required),
            "form": qdq_form,
        }
        path = _variant(source, path, partial(quantize_model, kind=kind, **choices), kind, choices)
    if recipe.barriers:
        step = partial(add_barriers, nodes=recipe.barriers)
        path = _variant(source, path, step, "unfused", recipe.barriers)
    return with_interface(source, path, casts_outputs=strongly_typed)


def with_interface(source: BuildInput, path: Path, casts_outputs: bool = True) -> Path:
    """The graph at `path` with the request's input and output types, and `--ignore-padding`.

    This step is the last, so that rewrites and calibration see the model's own inputs.
    """
    if mask := source.interface.ignored_padding:
        from tacticopt.rewrites.packing.zeroing import zero_padding

        path = _variant(source, path, partial(zero_padding, mask=mask), "blanked", mask)
    inputs, outputs = source.request.input_types, source.request.output_types
    if not (inputs or outputs):
        return path
    from tacticopt.rewrites.io_types import retype

    step = partial(retype, inputs=inputs, outputs=outputs, casts_outputs=casts_outputs)
    return _variant(source, path, step, "interface", [inputs, outputs, casts_outputs])


def packed_graph(source: BuildInput, path: Path, is_probe: bool = False) -> Path:
    """The graph at `path`, with several texts in a row. Nothing comes after this step.

    A probe has one more input, whose value it puts into the padding as it unpacks.
    """
    from tacticopt.rewrites.packing.packed_graph import pack

    assert source.model.mask
    step = partial(pack, mask=source.model.mask, request=source.request, is_probe=is_probe)
    return _variant(source, path, step, "packed", is_probe)


def _required_types(source: BuildInput, path: Path) -> dict[str, str]:
    from tacticopt.model.node_names import read_with_node_names, required_types

    rules = source.request.features.layer_precisions
    return required_types(read_with_node_names(path).graph, rules) if rules else {}


def _variant(
    source: BuildInput,
    parent: Path,
    step: Callable[[Path, Path], bool | None],
    label: str,
    details: object,
) -> Path:
    """The result of one step on `parent`, written once however many workers ask.

    A step that finds nothing to do returns False, and its result is `parent`.
    """
    folder = source.scratch / "graphs"
    folder.mkdir(exist_ok=True)
    path = folder / f"{label}-{digest([parent.name, details])[:16]}.onnx"
    unchanged = path.with_suffix(".unchanged")
    with FileLock(path.with_suffix(".lock")):
        if not (path.exists() or unchanged.exists()):
            if step(parent, draft := path.with_suffix(".draft")) is False:
                unchanged.touch()
            else:
                draft.replace(path)
    return path if path.exists() else parent
