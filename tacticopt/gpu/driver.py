"""Protocols for the part of the CUDA driver API that tacticopt needs.

Everything but `device` and `activate` is used inside `with driver.activate():`.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Array


@dataclass(frozen=True)
class Device:
    name: str
    compute_capability: tuple[int, int]
    multiprocessors: int
    memory_bytes: int
    l2_bytes: int
    pci_bus_id: str
    uuid: str | None


class DeviceMemory(Protocol):
    address: int

    def close(self) -> None: ...


class PinnedMemory(Protocol):
    # Bytes; invalid once closed.
    array: Array

    def close(self) -> None: ...


class Graph(Protocol):
    def launch(self) -> None:
        """Enqueue the graph on the stream that captured it."""

    def close(self) -> None: ...


class Stream(Protocol):
    handle: int

    def upload(self, address: int, host: Array) -> None: ...

    def download(self, host: Array, address: int) -> None: ...

    def fill(self, address: int, size: int, byte: int) -> None: ...

    def capture(self, enqueue: Callable[[], bool], in_order: bool = False) -> Graph | None:
        """Capture `enqueue` as a CUDA graph, or return None if it fails or cannot be captured.

        Work that copies to the host cannot be captured: the graph would omit the host's use of the
        copy. What the work copies from the host is read once, now. With `in_order`, no kernel
        starts before those that it depends on have ended.
        """

    def synchronize(self) -> None: ...

    def close(self) -> None: ...


class Event(Protocol):
    def record(self) -> None:
        """Mark this point of the stream that the event was made for."""

    def synchronize(self) -> None: ...

    def ms_since(self, earlier: "Event") -> float: ...

    def close(self) -> None: ...


class CallerStream(NamedTuple):
    """A stream that belongs to the application."""

    handle: int
    # The library's own object for it, if there is one.
    native: object = None
    # The handles of other streams on which inputs of the call are being written.
    producers: tuple[int, ...] = ()

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.handle


class Relay(Protocol):
    """Enqueues work on the application's streams, ordered across streams by a CUDA event."""

    def enter(self, stream: CallerStream) -> None:
        """Switch to a stream, and make it wait for the event that `mark` last recorded."""

    def copy(self, destination: int, source: int, size: int) -> None: ...

    def copy_rows(
        self, destination: int, source: int, pitches: tuple[int, int], width: int, rows: int
    ) -> None:
        """Copy rows of `width` bytes. `pitches` are their distances at the two ends, in order."""

    def clear(self, address: int, size: int) -> None: ...

    def launch(self, graph: Graph) -> None: ...

    def mark(self) -> None: ...

    def drain(self) -> None:
        """Block the host until the event that `mark` last recorded has completed."""

    def reaches(self, address: int) -> bool:
        """Whether kernels of this context can read the address."""

    def close(self) -> None: ...


class Driver(Protocol):
    name: str
    device: Device

    def activate(self) -> AbstractContextManager[None]:
        """Make the driver's context current, then restore the caller's.

        The driver's context is the context that was current when the driver was opened, if that is
        on this device, and otherwise the device's primary context.
        """

    def allocate(self, size: int) -> DeviceMemory: ...

    def pin(self, size: int) -> PinnedMemory: ...

    def stream(self) -> Stream: ...

    def event(self, stream: Stream) -> Event: ...

    def relay(self) -> Relay: ...


def check_ordinal(ordinal: int, count: int) -> None:
    if not 0 <= ordinal < count:
        raise InputError(
            f"There is no GPU {ordinal}: CUDA sees {count}, numbered from 0.",
            "Choose another with --device; `nvidia-smi -L` lists them.",
        )
