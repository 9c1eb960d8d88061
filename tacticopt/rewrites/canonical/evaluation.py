"""Computing one node's results with ONNX Runtime: now, or only as they are saved."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import onnx_ir as ir
from onnx import NodeProto, ValueInfoProto, defs, helper

from tacticopt.core.errors import BackendError
from tacticopt.core.ort_import import import_onnxruntime
from tacticopt.core.records.tensors import Array

_OLDEST_OPSET, _OLDEST_IR, _FATAL_ONLY = 7, 4, 4


def anonymous(node: ir.Node) -> NodeProto:
    """The node with its tensors named by their positions, so that like nodes are equal."""
    return NodeProto(
        op_type=node.op_type,
        input=[f"in{at}" if value else "" for at, value in enumerate(node.inputs)],
        output=[f"out{at}" if value.name else "" for at, value in enumerate(node.outputs)],
        attribute=map(ir.serde.serialize_attribute, node.attributes.values()),
    )


class Kernel:
    """Runs a node on any arrays of its inputs' types."""

    def __init__(self, node: ir.Node, opset: int) -> None:
        types = tuple(value.dtype for value in node.inputs if value)
        self._name = node.name
        self._session = _session(anonymous(node).SerializeToString(), types, opset)

    @property
    def exists(self) -> bool:
        return self._session is not None

    def run(self, arrays: Sequence[Array]) -> list[Array] | None:
        """None if it fails. A malformed node is for the back end to refuse, by name."""
        try:
            names = (each.name for each in self._session.get_inputs())
            return list(self._session.run(None, dict(zip(names, arrays, strict=True))))
        except Exception:  # ONNX Runtime's errors share no base class
            return None

    def later(self, tensors: Sequence[ir.TensorProtocol], like: ir.Value, at: int) -> ir.LazyTensor:
        """One result, of which nothing is read or kept in memory until it is asked for."""

        def compute() -> ir.TensorProtocol:
            if (results := self.run([tensor.numpy() for tensor in tensors])) is None:
                raise BackendError(
                    f"The constant result of node {self._name!r} cannot be computed."
                )
            return ir.Tensor(results[at])

        assert like.dtype is not None
        assert like.shape is not None
        return ir.LazyTensor(compute, like.dtype, like.shape.copy())


@lru_cache(maxsize=256)
def _session(serialized: bytes, types: tuple[ir.DataType, ...], opset: int) -> Any:
    onnxruntime = import_onnxruntime()
    # Many of these are alive at once, so none has threads or an arena of its own.
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.enable_cpu_mem_arena = 1, False
    options.log_severity_level = _FATAL_ONLY
    node = NodeProto.FromString(serialized)
    try:
        given = zip(filter(None, node.input), types, strict=True)
        inputs = [helper.make_tensor_value_info(name, dtype, None) for name, dtype in given]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        # ONNX Runtime may not know the model's opset yet.
        version = max(defs.get_schema(node.op_type, opset).since_version, min(opset, _OLDEST_OPSET))
        model = helper.make_model(
            helper.make_graph([node], "constant", inputs, outputs),
            opset_imports=[helper.make_opsetid("", version)],
            ir_version=_OLDEST_IR,
        )
        providers = ["CPUExecutionProvider"]
        return onnxruntime.InferenceSession(model.SerializeToString(), options, providers)
    except Exception:  # it has no kernel for these types
        return None
