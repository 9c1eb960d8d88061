"""A loaded engine, as an application calls it."""

import threading
import weakref
from collections.abc import Mapping
from pathlib import Path

from numpy.typing import ArrayLike

from tacticopt.backends.protocol import Session
from tacticopt.core.arrays import check_shapes, conform
from tacticopt.core.errors import InputError
from tacticopt.core.record import Record
from tacticopt.core.tensors import Arrays, TensorSpec
from tacticopt.store.entry import Entry


class Engine:
    """Call it with a dict of arrays; it returns one. Calls from several threads take turns."""

    def __init__(self, entry: Entry, session: Session) -> None:
        self.record: Record = entry.record
        self.path: Path = entry.engine
        self._session = session
        self._turn = threading.Lock()
        self._release = weakref.finalize(self, session.close)

    @property
    def inputs(self) -> tuple[TensorSpec, ...]:
        return self.record.model.inputs

    @property
    def outputs(self) -> tuple[TensorSpec, ...]:
        return self.record.model.outputs

    def __call__(self, inputs: Mapping[str, ArrayLike]) -> Arrays:
        if not isinstance(inputs, Mapping):
            example = ", ".join(f"{spec.name!r}: array" for spec in self.inputs)
            raise InputError("An engine takes a dict of arrays.", f"Call engine({{{example}}}).")
        arrays = conform(inputs, self.inputs)
        check_shapes(arrays, self.inputs, self.record.request.shapes)
        with self._turn:
            if not self._release.alive:
                raise InputError("This engine is closed.", "Load it again.")
            return self._session.run(arrays)

    def close(self) -> None:
        """Free its memory now. Dropping the last reference does the same."""
        with self._turn:
            self._release()

    def __enter__(self) -> "Engine":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Engine {self.record.model.file_name} on {self.record.target}>"
