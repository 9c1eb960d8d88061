"""Reading a node's attributes and a model's opset."""

from typing import Any

from onnx import ModelProto, NodeProto, helper

DEFAULT_DOMAINS = ("", "ai.onnx")


def attributes(node: NodeProto) -> dict[str, Any]:
    return {each.name: helper.get_attribute_value(each) for each in node.attribute}


def opset_of(model: ModelProto) -> int:
    return max((o.version for o in model.opset_import if o.domain in DEFAULT_DOMAINS), default=0)
