"""`--inputs` for a stored engine of a part: the whole model's inputs, or else the part's own."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

from tacticopt.core.errors import InputError
from tacticopt.core.records.interface import with_pixels
from tacticopt.core.records.record import Record
from tacticopt.core.records.tensors import Arrays, ShapeRange, TensorSpec, Whole
from tacticopt.cuts.inner_inputs import InnerInputs
from tacticopt.data.dataset import Dataset, InputSets
from tacticopt.data.readers.registry import InputsOption, open_dataset
from tacticopt.data.reading import Reading


class ThroughTheModel:
    def __init__(
        self,
        source: InputsOption,
        specs: Sequence[TensorSpec],
        reading: Reading,
        record: Record,
        find_whole: Callable[[], Whole],
    ) -> None:
        self._source, self._specs, self._reading = source, specs, reading
        self._record, self._find_whole = record, find_whole
        self.notices: Sequence[str] = ()

    def examples(self) -> Iterable[Arrays]:
        return InputSets(self.fitted(self._record.request.shapes))

    def fitted(self, ranges: dict[str, ShapeRange]) -> Dataset:
        record, request = self._record, self._record.request
        specs = with_pixels(record.model.given.inputs, request.input_types)
        known = request.outer_shapes | ranges
        outer = {spec.name: known[spec.name] for spec in specs if spec.name in known}
        try:
            inputs = open_dataset(self._source, specs, replace(self._reading, ranges=outer))
            # Samples are checked as they are read.
            len(dataset := inputs.fitted(outer))
        except InputError as refusal:
            try:
                inputs = open_dataset(self._source, self._specs, self._reading)
                len(dataset := inputs.fitted(ranges))
            except InputError:
                raise refusal from None
        else:
            # Without `--from`, nothing is computed, and the model need not be here.
            part = (
                replace(record.model, whole=self._find_whole()) if request.starts else record.model
            )
            inner = InnerInputs(part, dataset, outer, record.plugins, self._reading.progress)
            dataset = inner.dataset(ranges)
        self.notices = inputs.notices
        return dataset
