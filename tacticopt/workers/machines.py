"""Resolves the options that choose machines (back end, devices, cluster) to device pools."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.util import find_spec

from tacticopt.backends.choice import BackendChoice, check_backend_name, choose_backend
from tacticopt.core.errors import InputError, MachineError
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.request import Target
from tacticopt.gpu.presence import tensorrt_cure
from tacticopt.workers.executors import DevicePool, LocalExecutor, pools_of

DevicesOption = int | str | Sequence[int]


@dataclass(frozen=True)
class Machines:
    backend: str = "auto"
    devices: tuple[int, ...] = (0,)
    cuda: str | None = None
    cluster: str | None = None
    # Each word must occur in some device's name. Devices that match no word are left out.
    gpu_types: tuple[str, ...] = ()

    @contextmanager
    def pools(self, progress: Progress) -> Iterator[list[DevicePool]]:
        """Yield a pool for each kind of device, without filtering by `gpu_types`."""
        check_backend_name(self.backend)
        if not self.cluster:
            name = choose_backend(self.backend)
            if name == "cpu" and len(self.devices) > 1:
                raise InputError("The processor is one device.", "Give --device one number.")
            yield pools_of(LocalExecutor(BackendChoice(name, n, self.cuda)) for n in self.devices)
            return
        if self.devices != (0,):
            raise InputError("A cluster assigns its own GPUs.", "Use --gpu-type, not --device.")
        if not find_spec("ray"):
            raise MachineError("--cluster needs Ray.", "Run: pip install 'tacticopt[ray]'")
        from tacticopt.workers.cluster.connection import cluster_executors

        with cluster_executors(self.cluster, self.backend, self.cuda, progress.notice) as executors:
            yield pools_of(executors)

    def wants(self, target: Target) -> bool:
        return not self.gpu_types or any(_is_of(target, word) for word in self.gpu_types)

    def missing(self, pools: Sequence[DevicePool]) -> list[MachineError]:
        return [
            MachineError(f"There is no device of the type {word!r} to use.", _listing(pools))
            for word in self.gpu_types
            if not any(_is_of(pool.target, word) for pool in pools)
        ]

    def only(self, pools: Sequence[DevicePool]) -> DevicePool:
        if missing := self.missing(pools):
            raise missing[0]
        wanted = [pool for pool in pools if self.wants(pool.target)]
        if len(wanted) > 1:
            raise InputError(
                "One search needs identical devices and one version of TensorRT.",
                f"Choose with {'--gpu-type' if self.cluster else '--device'}, or let "
                f"`tacticopt rebuild` tune for each. {_listing(wanted)}",
            )
        return wanted[0]


def parse_devices(option: DevicesOption) -> tuple[int, ...]:
    listed = option.split(",") if isinstance(option, str) else option
    words = [str(word).strip() for word in ([listed] if isinstance(listed, int) else listed)]
    if not words or not all(word.isdecimal() for word in words):
        raise InputError(f"{option!r} is not a list of GPUs.", "Write it like --device 0,1.")
    return tuple(dict.fromkeys(map(int, words)))


def require_version(target: Target, wanted: str | None) -> None:
    """Raise unless the target has this TensorRT version. `10.16` matches every 10.16 release."""
    if wanted is None:
        return
    if not re.fullmatch(r"\d+(\.\d+){0,3}", wanted := wanted.strip().removeprefix("v")):
        raise InputError(f"{wanted!r} is not a version.", "Write it like 10.16 or 10.16.1.11.")
    if target.backend == "cpu":
        raise MachineError(
            f"TensorRT {wanted} is required, and this would tune for {target}.",
            "Run it on a machine with the GPU that you deploy on.",
        )
    if not f"{target.version}.".startswith(f"{wanted}."):
        pin = wanted if wanted.count(".") == 3 else f"{wanted}.*"
        raise MachineError(
            f"TensorRT {wanted} is required, and this machine has {target}. "
            "An engine loads only in the version that built it.",
            f"Run it in the serving image, or {tensorrt_cure(target.backend, pin)}",
        )


def _is_of(target: Target, word: str) -> bool:
    """Whether the device's name contains `word` as a whole word, so L4 does not match L40."""
    return bool(re.search(rf"(?<![^\W_]){re.escape(word)}(?![^\W_])", target.device, re.IGNORECASE))


def _listing(pools: Sequence[DevicePool]) -> str:
    return f"There is: {'; '.join(str(pool.target) for pool in pools)}."
