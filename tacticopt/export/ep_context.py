"""A model of one `EPContext` node, which has ONNX Runtime run the engine that lies beside it."""

from pathlib import Path

import numpy as np
from onnx import ValueInfoProto, helper

from tacticopt.core.errors import InputError
from tacticopt.core.records.record import Record
from tacticopt.core.version import __version__
from tacticopt.export.description import Json, describe_tensors
from tacticopt.export.obstacles import Obstacles, other_backend, refused_options
from tacticopt.export.plain import cache_beside
from tacticopt.store.entry import Entry
from tacticopt.store.store import Store

_DOMAIN = "com.microsoft"
# Old enough for every ONNX Runtime that has the provider, and new enough for every type.
_IR_VERSION, _OPSET = 9, 19


def context_model(entry: Entry, store: Store, engine: Path) -> bytes:
    """The model for an engine that is exported to that path."""
    record = entry.record
    for cause, cure in _obstacles(record, engine):
        raise InputError(f"ONNX Runtime cannot run this engine: {cause}.", cure)
    tensors = describe_tensors(entry, store)
    inputs, outputs = (list(map(_declared, tensors[side])) for side in ("inputs", "outputs"))
    node = helper.make_node(
        "EPContext",
        [each.name for each in inputs],
        [each.name for each in outputs],
        name="engine",
        domain=_DOMAIN,
        embed_mode=0,
        main_context=0,
        ep_cache_context=engine.name,
        ep_sdk_version=record.target.version,
        hardware_architecture=(record.target.compute_capability or "").replace(".", ""),
        onnx_model_filename=record.model.given.file_name,
        # The provider looks for a runtime cache of this name.
        partition_name=cache_beside(engine, record.cache_file or "").name,
    )
    model = helper.make_model(
        helper.make_graph([node], engine.stem, inputs, outputs),
        ir_version=_IR_VERSION,
        opset_imports=[helper.make_opsetid("", _OPSET), helper.make_opsetid(_DOMAIN, 1)],
        producer_name="tacticopt",
        producer_version=__version__,
    )
    return bytes(model.SerializeToString(deterministic=True))


def provider_notice(record: Record) -> str:
    return (
        "Open it with NVIDIA's provider for TensorRT-RTX, in a release that brings "
        f"TensorRT-RTX {record.target.version}."
    )


def _declared(tensor: Json) -> ValueInfoProto:
    """Dynamic axes get no names, since ONNX Runtime takes two of one name to be of one size."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(tensor["dtype"]))
    shape = [None if size < 0 else size for size in tensor["shape"]]
    return helper.make_tensor_value_info(tensor["name"], kind, shape)


def _obstacles(record: Record, engine: Path) -> Obstacles:
    yield from other_backend(record, "tensorrt-rtx")
    if ".." in engine.name:
        yield "its provider opens no file with '..' in its name", "Change --output."
    if "TensorScatter" in record.model.operators:
        yield "it writes a cache in place", "Run it with tacticopt.load."
    yield from refused_options(
        record, "--input-format", "--output-format", "--strip-weights", "--plugin"
    )
