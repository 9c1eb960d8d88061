"""Operators that PyTorch's exporter writes in a form that overflows where PyTorch does not.

`Log(Sigmoid(x))` is -inf from about -18 down, and `Log(Exp(a) + Exp(b))` from -104 down. Examples
seldom reach that far, so no comparison would show it.
"""

import math
from collections.abc import Callable
from typing import Any

import torch


def _operators() -> Any:
    # A search that the store answers needs no onnxscript, which is slow to import.
    from onnxscript import opset18

    return opset18


def _log_sigmoid(x: Any) -> Any:
    op = _operators()
    return op.Sub(op.Min(x, op.CastLike(0.0, x)), op.Softplus(op.Neg(op.Abs(x))))


def _log_add_exp(a: Any, b: Any) -> Any:
    op = _operators()
    # Two equal infinities have no difference.
    apart = op.Where(op.Equal(a, b), op.CastLike(0.0, a), op.Abs(op.Sub(a, b)))
    return op.Add(op.Max(a, b), op.Softplus(op.Neg(apart)))


def _log_add_exp2(a: Any, b: Any) -> Any:
    op = _operators()
    factor = op.CastLike(math.log(2), a)
    return op.Div(_log_add_exp(op.Mul(a, factor), op.Mul(b, factor)), factor)


def translations_for(program: Any) -> dict[Any, Callable[..., Any]]:
    """Only those of the operators that the program has."""
    aten = torch.ops.aten
    stable: dict[Any, Callable[..., Any]] = {
        aten.log_sigmoid.default: _log_sigmoid,
        aten.logaddexp.default: _log_add_exp,
        aten.logaddexp2.default: _log_add_exp2,
    }
    graphs = (each.graph for each in program.graph_module.modules() if hasattr(each, "graph"))
    used = {node.target for graph in graphs for node in graph.nodes}
    return {operator: each for operator, each in stable.items() if operator in used}
