"""Reading a node's attributes and a model's opset."""

from typing import TYPE_CHECKING, Any

from onnx import ModelProto, NodeProto, helper

if TYPE_CHECKING:
    import onnx_ir as ir

DEFAULT_DOMAINS = ("", "ai.onnx")


def attributes(node: "NodeProto | ir.Node") -> dict[str, Any]:
    if not isinstance(node, NodeProto):
        return {name: each.value for name, each in node.attributes.items()}
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def opset_of(model: ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), default=0)
