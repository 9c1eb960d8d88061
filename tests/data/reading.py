from tacticopt.data.readers.registry import open_dataset
from tacticopt.data.reading import Reading


def read_inputs(source, specs, ranges=None):
    return list(open_dataset(source, specs, Reading(ranges or {})).examples())
