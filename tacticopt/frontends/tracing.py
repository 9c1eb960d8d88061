"""PyTorch's ONNX export in its two steps: the trace, which gives the key, and the conversion.

Each private part of the exporter that is used is done without if it is gone.

The file is made from the very trace that was hashed. So whatever changes the graph changes the
key, be it a weight, an attribute, a hook or a global that `forward` reads.
"""

import hashlib
import io
import logging
import re
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch

from tacticopt.core.errors import InputError, TacticoptError
from tacticopt.core.records.tensors import Shape
from tacticopt.core.serial import digest
from tacticopt.frontends.assumptions import Assumption, assumptions_of, is_open
from tacticopt.frontends.calls import Call, DynamicAxis, Input, is_tensor, named_results, unique
from tacticopt.frontends.state import Snapshot, named_weights, parts_of, sha256_tensors
from tacticopt.frontends.translations import translations_for

# The oldest that each exporter writes well. TensorRT 8 gets what it lacks of 18 decomposed.
_OPSET, _SCRIPT_OPSET = 18, 17
# 2.7 traces with `is_in_onnx_export()` false, and so takes the other branch without a word.
_OLDEST_TORCH = "2.8"
_FIXED_AXIS = r"static shape of (\d+) for dimension inputs\S*\[(\d+)\]\.shape\[(\d+)\]"
_ON_VALUES = re.compile(r"(?i)data.dependent")
_SCRIPT, _TRACE = "torch.jit.script(module.eval())", "torch.jit.trace(module.eval(), example)"


class ExportError(InputError):
    def __init__(self, cause: str, cure: str, places: Sequence[tuple[str, int]] = ()) -> None:
        super().__init__(cause, cure)
        # Files and lines that no traceback shows, the innermost last.
        self.places = places


@contextmanager
def evaluating(module: Any) -> Iterator[None]:
    """Evaluation mode, for this block alone."""
    modes = [(each, each.training) for each in module.modules() if hasattr(each, "training")]
    try:
        module.eval()
        yield
    finally:
        for each, was_training in modes:
            each.training = was_training


class Flat(torch.nn.Module):  # type: ignore[misc]
    """Takes and returns plain tensors, whatever the module's arguments and result are."""

    def __init__(self, module: Any, call: Call) -> None:
        super().__init__()
        self.module = module
        self.training = False

        # PyTorch undoes changes to attributes after a trace, so these are kept out of its sight.
        findings: tuple[list[str], dict[str, bool]] = [], {}
        # The outputs' names, and for each result that is left out, whether it holds tensors.
        self.findings: Callable[[], tuple[list[str], dict[str, bool]]] = lambda: findings
        self.describe: Callable[[], Call] = lambda: call

    def forward(self, *tensors: Any) -> tuple[Any, ...]:
        call, (outputs, left_out) = self.describe(), self.findings()
        positional, keywords = call.arguments(tensors)
        leaves = list(named_results(self.module(*positional, **keywords)))
        taken = [each.name for each in call.inputs]
        for name in (name for name, leaf in leaves if torch.is_tensor(leaf)):
            taken.append(unique(name, taken.__contains__))
        outputs[:] = taken[len(call.inputs) :]
        for name, leaf in leaves:
            if leaf is not None and not torch.is_tensor(leaf):
                left_out[name] = any(is_tensor(part) for _, part in parts_of(leaf))
        if not outputs:
            raise InputError("The module returns no tensor.", "Return one, or a dict of them.")
        return tuple(leaf for _, leaf in leaves if torch.is_tensor(leaf))


class ModuleTrace:
    def __init__(self, module: Any, call: Call) -> None:
        self._flat, self._call = Flat(module, call), call
        self.name = name_of(module)
        self.outputs, self.left_out = self._flat.findings()
        self._program: Any = None
        self._script = b""
        with self._exporting():
            if isinstance(module, torch.jit.ScriptModule):
                # It has no cheaper step to hash than the export itself.
                self._script = self._export_script()
                self.fingerprint = hashlib.sha256(self._script).hexdigest()
            else:
                self._program = self._capture()
                self._check_ranges()
                self.fingerprint = self._hash_program()

    def assumptions(self, shapes: Mapping[str, Shape] | None = None) -> list[Assumption]:
        """Those of this trace, or of another at these shapes."""
        if self._program is None:
            return []
        program = self._program
        if shapes:
            flat = Flat(self._flat.module, self._call)
            with self._exporting(), _quiet_unless_it_ends():
                axes = self._open_axes(torch.export.Dim.AUTO)
                program = capture(flat, self._tensors(shapes), axes)
        sizes = {(each.name, axis.axis): size for each, axis, size in self._open_sizes(program)}
        return assumptions_of(program, sizes)

    def write(self, path: Path, metadata: Mapping[str, str] | None = None) -> None:
        if self._program is None:
            path.write_bytes(self._script)
            return
        from onnx_ir.passes.common import ClearMetadataAndDocStringPass

        with self._exporting():
            converted = torch.onnx.export(
                self._program,
                input_names=[each.name for each in self._call.inputs],
                output_names=self.outputs,
                opset_version=_OPSET,
                dynamo=True,
                verbose=False,
                custom_translation_table=translations_for(self._program),
            )
        # Up to PyTorch 2.10, an input that is also returned loses its name.
        for each, value in zip(self._call.inputs, converted.model.graph.inputs, strict=True):
            value.name = each.name
        self._name_axes(converted.model)
        # Stack traces would put this machine's paths into the file, and so into the entry's key.
        ClearMetadataAndDocStringPass()(converted.model)
        converted.model.metadata_props.update(metadata or {})
        converted.save(path)

    @contextmanager
    def _exporting(self) -> Iterator[None]:
        """Export in evaluation mode, and leave the module as it was."""
        given = Snapshot(self._flat.module)
        try:
            # Without gradients, PyTorch's transformer layers take a fused path that has no export.
            with (
                evaluating(self._flat),
                warnings.catch_warnings(),
                torch.inference_mode(False),
                torch.enable_grad(),
                dynamic_sequences(),
                _without_remarks_on_torchvision(),
            ):
                warnings.simplefilter("ignore", FutureWarning)
                warnings.simplefilter("ignore", DeprecationWarning)
                # Folding constants may take a logarithm of 0 that the graph then masks, as in T5.
                warnings.filterwarnings("ignore", category=RuntimeWarning, module="onnx.reference")
                warnings.filterwarnings("ignore", "no signature found|The tensor attributes.*_flat")
                yield
        except (TacticoptError, MemoryError):
            raise
        except Exception as error:
            reason = _reason(error)
            # `torch.jit.trace` would keep only the side of a branch that the example takes.
            cure = (
                f"Write the branch with torch.where or torch.cond, or give {_SCRIPT}."
                if _ON_VALUES.search(reason)
                else f"Mend that, or give {_SCRIPT} or {_TRACE}."
            )
            raise ExportError(
                f"PyTorch cannot export {self.name}: {reason}",
                cure + self._on_dynamic_axes(),
                self._places_of(reason),
            ) from error
        finally:
            given.restore()

    def _places_of(self, reason: str) -> list[tuple[str, int]]:
        """The lines that led to an operator for which the exporter has no translation."""
        named = re.search(r"op='(\w+\.\w+)'", reason)
        for node in self._program.graph.nodes if named and self._program else ():
            if named and str(node.target).startswith(f"{named[1]}."):
                lines = re.findall(r'File "(.+?)", line (\d+)', node.meta.get("stack_trace") or "")
                return [(file, int(number)) for file, number in lines]
        return []

    def _on_dynamic_axes(self) -> str:
        """A name's usual place may be the wrong one, as `length` is for a Conv1d."""
        opened = [
            f"axis {axis.axis} of {each.name!r} ({axis.name})"
            for each in self._call.inputs
            for axis in each.dynamic_axes
        ]
        if not opened:
            return ""
        return (
            f" The open axes are {', '.join(opened)}. To open others, give min_shapes, opt_shapes "
            "and max_shapes."
        )

    def _tensors(self, shapes: Mapping[str, Shape] = {}) -> tuple[Any, ...]:
        device = next((t.device for _, t in named_weights(self._flat)), "cpu")
        return tuple(
            torch.zeros(
                shapes.get(each.name, each.shape), dtype=getattr(torch, each.dtype), device=device
            )
            for each in self._call.inputs
        )

    def _export_script(self) -> bytes:
        file, tensors = io.BytesIO(), self._tensors()
        traced = torch.jit.trace(self._flat, tensors, check_trace=False)
        inputs = self._call.inputs
        torch.onnx.export(
            traced,
            tensors,
            file,
            input_names=[each.name for each in inputs],
            output_names=list(self.outputs),
            dynamic_axes={
                each.name: {a.axis: a.name for a in each.dynamic_axes} for each in inputs
            },
            opset_version=_SCRIPT_OPSET,
            **({"dynamo": False} if torch.__version__ >= "2.5" else {}),
        )
        return _numbered(file.getvalue())

    def _capture(self) -> Any:
        if torch.__version__ < _OLDEST_TORCH:
            raise InputError(
                f"A module is exported with PyTorch {_OLDEST_TORCH} or later, and this is "
                f"{torch.__version__}.",
                f"Upgrade it, or give {_SCRIPT} or {_TRACE}.",
            )
        try:
            with _quiet_unless_it_ends():
                return capture(
                    self._flat, self._tensors(), self._open_axes(torch.export.Dim.DYNAMIC)
                )
        except ValueError as error:
            if not (fixed := re.search(_FIXED_AXIS, str(error))):
                raise
            size, place, axis = map(int, fixed.groups())
            raise InputError(
                f"Axis {axis} of {self._call.inputs[place].name!r} cannot be open: {self.name} "
                f"fixes it at {size}.",
                "Leave that axis as in the example, or open it in every input that shares it."
                + self._on_dynamic_axes(),
            ) from error

    def _open_axes(self, kind: Any) -> Any:
        axes = tuple({a.axis: kind for a in each.dynamic_axes} for each in self._call.inputs)
        return (axes,) if any(axes) else None

    def _check_ranges(self) -> None:
        """A branch on a size makes the trace hold on one side of it only."""
        for each, axis, size in self._open_sizes(self._program):
            held = self._program.range_constraints.get(size.node.expr) if is_open(size) else None
            if held and (held.upper < axis.high or held.lower > max(axis.low, 2)):
                limit = f"up to {held.upper}" if held.upper < axis.high else f"from {held.lower}"
                raise InputError(
                    f"The export of {self.name} holds only for sizes {limit} on axis "
                    f"{axis.axis} of {each.name!r}, and not from {axis.low} to {axis.high}.",
                    "Narrow that range, or make forward independent of the size.",
                )

    def _open_sizes(self, program: Any) -> Iterator[tuple[Input, DynamicAxis, Any]]:
        """Each dynamic axis, with its size in the trace."""
        nodes = {node.name: node for node in program.graph.nodes}
        for each, name in zip(self._call.inputs, program.graph_signature.user_inputs, strict=True):
            for axis in each.dynamic_axes:
                yield each, axis, nodes[name].meta["val"].shape[axis.axis]

    def _hash_program(self) -> str:
        program = self._program
        graphs = [each.code for each in program.graph_module.modules() if hasattr(each, "code")]
        weights = sha256_tensors([*program.state_dict.items(), *program.constants.items()])
        inputs = [
            (each.name, each.dtype, dict(enumerate(each.shape)) | {a.axis: a.name for a in axes})
            for each in self._call.inputs
            for axes in [each.dynamic_axes]
        ]
        slots = [(spec.arg.name, spec.target) for spec in program.graph_signature.input_specs]
        translated = map(str, translations_for(program))
        exporter = str(torch.__version__), version("onnxscript"), _OPSET, *translated
        return digest(repr([graphs, weights, slots, inputs, self.outputs, exporter]))

    def _name_axes(self, model: Any) -> None:
        """Put the user's names in the place of PyTorch's symbols, also inside formulas."""
        import onnx_ir as ir

        names: dict[str, str] = {}
        for each, value in zip(self._call.inputs, model.graph.inputs, strict=True):
            for axis in each.dynamic_axes:
                names.setdefault(str(value.shape[axis.axis]), axis.name)

        def renamed(dim: Any) -> Any:
            if isinstance(dim, int) or dim.value is None:
                return dim
            text = dim.value
            return names.get(text) or re.sub(r"\b[su]\d+\b", lambda m: names.get(m[0], m[0]), text)

        made = (value for node in model.graph.all_nodes() for value in node.outputs)
        for value in (*model.graph.inputs, *made):
            if value.shape is not None:
                value.shape = ir.Shape(map(renamed, value.shape))
        # Two names that PyTorch found to be equal must both be there for `dims` to find.
        for each, value in zip(self._call.inputs, model.graph.inputs, strict=True):
            for axis in each.dynamic_axes:
                if axis.name != f"{each.name}_{axis.axis}":
                    value.shape[axis.axis] = axis.name


@contextmanager
def _quiet_unless_it_ends() -> Iterator[None]:
    """At a branch on values, PyTorch prints all of the graph so far. The error says enough."""
    with redirect_stderr(io.StringIO()) as held:
        yield
    if held.getvalue():
        print(held.getvalue(), end="", file=sys.stderr)


@contextmanager
def _without_remarks_on_torchvision() -> Iterator[None]:
    """The exporter warns of each of that library's operators if it is not installed."""

    def is_other(record: logging.LogRecord) -> bool:
        return "torchvision is not installed" not in str(record.msg)

    log = logging.getLogger("torch.onnx._internal.exporter._registration")
    log.addFilter(is_other)
    try:
        yield
    finally:
        log.removeFilter(is_other)


def _numbered(data: bytes) -> bytes:
    """Name nodes and tensors by their place, as TorchScript's names vary from export to export."""
    import onnx
    import onnx_ir as ir

    model = ir.from_proto(onnx.load_model_from_string(data))
    kept = {*model.graph.inputs, *model.graph.outputs}
    for number, node in enumerate(model.graph.all_nodes()):
        node.name = f"{node.op_type}_{number}"
        for place, value in enumerate(node.outputs):
            if value not in kept:
                value.name = f"{node.name}_output_{place}"
    numbered: bytes = ir.to_proto(model).SerializeToString()
    return numbered


def name_of(module: Any) -> str:
    return getattr(module, "original_name", type(module).__name__)


def _reason(error: BaseException) -> str:
    """The first lines of the innermost error. The outer ones are pages of advice."""
    while error.__cause__:
        error = error.__cause__
    lines = [line.strip() for line in str(error).strip().split("\n\n")[0].splitlines()]
    return f"{type(error).__name__}: {' '.join(lines[:3])[:600]}"


def capture(module: Any, tensors: tuple[Any, ...], dynamic_shapes: Any) -> Any:
    """The ONNX exporter's own first step.

    It differs from `torch.export` for sizes of 1, and for code that asks
    `torch.onnx.is_in_onnx_export`.
    """
    try:
        from torch.onnx._internal.exporter._capture_strategies import TorchExportNonStrictStrategy
        from torch.onnx._internal.exporter._flags import set_onnx_exporting_flag
    except ImportError:
        return torch.export.export(module, tensors, dynamic_shapes=dynamic_shapes, strict=False)
    strategy = set_onnx_exporting_flag(TorchExportNonStrictStrategy())
    result = strategy(module, tensors, {}, dynamic_shapes)
    if result.exported_program is None:
        raise result.exception
    return result.exported_program


@contextmanager
def dynamic_sequences() -> Iterator[None]:
    """Keep the sequence of an LSTM or a GRU dynamic, in the conversion as in the trace.

    PyTorch does so for the trace alone. Its conversion then declares the example's length, and
    leaves a cached kernel behind that fixes the length in every later trace.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, ImportError):
            from torch.export import _patches

            stack.enter_context(_patches.register_lstm_while_loop_decomposition())
            stack.enter_context(_patches.register_gru_while_loop_decomposition())
            for operator in (torch.ops.aten.lstm.input, torch.ops.aten.gru.input):
                operator._dispatch_cache.clear()
                stack.callback(operator._dispatch_cache.clear)
        yield
