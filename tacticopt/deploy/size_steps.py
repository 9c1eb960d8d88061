"""Explaining an engine's failure on a size between those that its model runs."""

from collections.abc import Mapping

from tacticopt.core.errors import InputError
from tacticopt.core.records.interface import channels_last
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Array, DeviceView


def check_steps(record: Record, arrays: Mapping[str, Array | DeviceView]) -> None:
    """Call this only after a failure, since some of the sizes in between may run."""
    request = record.request
    shape_tensors = {spec.name for spec in record.model.inputs if spec.holds_shape}
    for dimension in record.dimensions or ():
        for name in dimension.inputs.keys() - shape_tensors:
            axis, shape, step = dimension.inputs[name], arrays[name].shape, dimension.step
            low = request.shapes[name].min[axis]
            if name in request.input_types and request.input_types[name].is_transposed:
                axis = channels_last(tuple(range(len(shape)))).index(axis)
            if short := (low - shape[axis]) % step:
                raise InputError(
                    f"Input {name!r} has {shape[axis]} on axis {axis}, but the model takes sizes "
                    f"from {low} in steps of {step} there.",
                    f"Pad or resize it to {shape[axis] + short}.",
                )
