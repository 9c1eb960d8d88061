"""A model as onnx-ir, with its weights left on disk until a rewrite reads them.

onnx-ir's own reader refuses external data behind symbolic links, which model caches use.
"""

import logging
from pathlib import Path

import onnx_ir as ir
from onnx import ModelProto, TensorProto, numpy_helper

from tacticopt.core.tensors import Array
from tacticopt.model.graph import constants, is_small
from tacticopt.model.weights import WeightPool, is_external, read_array, read_bytes

# From this version on, weights need not be listed among the inputs.
_OLDEST_IR = 4

# onnx-ir's warnings are meant for the authors of exporters, not for our users.
logging.getLogger("onnx_ir").addHandler(logging.NullHandler())


class _ExternalTensor(ir.TensorProtoTensor):
    """An external data tensor that is read on demand, and serializes as its original reference."""

    def __init__(self, proto: TensorProto, folder: Path) -> None:
        super().__init__(proto)
        self._folder = folder

    def numpy(self) -> Array:
        return read_array(self.raw, self._folder)

    def tobytes(self) -> bytes:
        return read_bytes(self.raw, self._folder)


def to_ir(proto: ModelProto, folder: Path) -> ir.Model:
    """Every top-level constant becomes an initializer, and no initializer is an input."""
    model = ir.from_proto(proto)
    model.ir_version = max(model.ir_version, _OLDEST_IR)
    graph = model.graph
    stored = constants(proto.graph)
    given = [value for value in graph.inputs if not value.is_initializer()]
    graph.inputs.clear()
    graph.inputs.extend(given)
    for each in graph:
        if each.op_type == "Constant":
            _lift(each, graph)
    for name, value in graph.initializers.items():
        if name in stored and is_external(tensor := stored[name]):
            # Shape inference reads small constants, and only from the model itself.
            value.const_value = (
                ir.TensorProtoTensor(numpy_helper.from_array(read_array(tensor, folder), name))
                if is_small(tensor)
                else _ExternalTensor(tensor, folder)
            )
    return model


def save_ir(model: ir.Model, source_folder: Path, destination: Path) -> None:
    """Save into a `WeightPool`, one tensor at a time. `model` is unusable afterwards."""
    pool = WeightPool(destination.parent)
    for name, value in model.graph.initializers.items():
        tensor = value.const_value
        assert tensor is not None
        placed = TensorProto(name=name, data_type=tensor.dtype, dims=tensor.shape.numpy())
        is_plain = not isinstance(tensor, _ExternalTensor | ir.StringTensor)
        if is_plain and not is_small(placed):
            pool.place(placed, tensor.tobytes())
            value.const_value = ir.TensorProtoTensor(placed)
    pool.save(ir.to_proto(model), source_folder, destination)


def _lift(constant: ir.Node, graph: ir.Graph) -> None:
    (old,) = constant.outputs
    is_sparse = "sparse_value" in constant.attributes
    if old.is_graph_output() or is_sparse or not (tensor := ir.convenience.get_const_tensor(old)):
        return
    new = ir.val(old.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
    old.replace_all_uses_with(new)
    graph.remove(constant, safe=True)
    graph.register_initializer(new)
