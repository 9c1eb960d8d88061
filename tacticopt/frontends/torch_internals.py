"""The private parts of PyTorch's exporter that are used. Each is done without if it is gone."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch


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


def size_conditions(program: Any) -> list[Any]:
    """The SymPy conditions on sizes under which a trace was made. The conversion drops them."""
    with suppress(AttributeError, KeyError, StopIteration):
        values = (node.meta["val"] for node in program.graph.nodes if node.op == "placeholder")
        sizes = (size for value in values for size in value.shape)
        known = next(size for size in sizes if isinstance(size, torch.SymInt)).node.shape_env
        deferred = (each for some in known.deferred_runtime_asserts.values() for each in some)
        return list(dict.fromkeys(each.expr for each in (*known.guards, *deferred)))
    return []


@contextmanager
def open_sequences() -> Iterator[None]:
    """Keep the sequence of an LSTM or a GRU open, in the conversion as in the trace.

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
