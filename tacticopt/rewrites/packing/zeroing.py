"""`--ignore-padding`: a last step that zeroes each output wherever the mask hides its token."""

from pathlib import Path

import onnx_ir as ir

from tacticopt.core.records.tensors import TokenMask
from tacticopt.model.ir_model import read_ir, save_like
from tacticopt.rewrites.match.editing import Replacement, tidy


def zero_padding(path: Path, destination: Path, mask: TokenMask) -> None:
    model = read_ir(path)
    graph = model.graph
    values = next(value for value in graph.inputs if value.name == mask.name)
    graph.append(anchor := ir.node("Identity", [values], name="ignore_padding"))
    new = Replacement(anchor)
    # As floats, which hold any token's number, and which every comparison takes.
    floats = new.add("Cast", values, to=ir.DataType.FLOAT)
    fill = new.number(mask.fill, ir.DataType.FLOAT)
    if mask.fill < 0:
        shown = new.add("Greater", floats, fill)
    else:
        shown = new.add("Not", new.add("Equal", floats, fill))
    for position, output in enumerate(graph.outputs):
        if (name := output.name) and name in mask.outputs and output.dtype:
            ones = [1] * (mask.outputs[name] - 2)
            spread = new.add("Reshape", shown, new.integers([0, 0, *ones]))
            if output.dtype == ir.DataType.BOOL:
                blanked = new.add("And", spread, output)
            else:
                blanked = new.add("Where", spread, output, new.number(0, output.dtype))
            blanked.type, blanked.shape = output.type, output.shape
            output.name, blanked.name = blanked.name, name
            graph.outputs[position] = blanked
    tidy(model)
    save_like(model, path, destination)
