"""A GPU's limits of arithmetic and memory, which say how long a layer must take at the least."""

from dataclasses import dataclass

from tacticopt.core.records.record import Environment
from tacticopt.core.records.request import Target
from tacticopt.core.records.timing import bytes_of

# Dense FP16 multiplications on one multiprocessor's tensor cores in one cycle, from NVIDIA's peaks.
_BY_CAPABILITY = {"8.0": 1024, "8.7": 1024, "9.0": 2048, "10.0": 4096, "10.3": 4096}
_ON_OTHER_GPUS = 512


@dataclass(frozen=True)
class Limits:
    # In a millisecond.
    multiplications: float
    memory_bytes: float

    @classmethod
    def of(cls, target: Target, environment: Environment) -> "Limits | None":
        """None for a processor, and for a GPU whose clocks or memory bus cannot be read."""
        names = ("max_clock_mhz", "max_memory_clock_mhz", "memory_bus_bits")
        mhz, memory_mhz, bits = (float(environment.get(name) or 0) for name in names)
        if not (target.compute_capability and mhz and memory_mhz and bits):
            return None
        rate = _BY_CAPABILITY.get(target.compute_capability, _ON_OTHER_GPUS)
        # Memory moves data on both edges of its clock.
        return cls(1e3 * mhz * target.cores * rate, 1e3 * memory_mhz * 2 * bits / 8)

    def floor_ms(
        self, multiplications: float, weights: float, tensor_bytes: float, precision: str | None
    ) -> float:
        """The roofline. Tensor cores take half as long for a type of half the width."""
        width = bytes_of(precision)
        return max(
            multiplications * width / 2 / self.multiplications,
            (weights * width + tensor_bytes) / self.memory_bytes,
        )
