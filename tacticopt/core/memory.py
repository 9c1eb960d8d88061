"""Recognizing that memory ran out, which each library reports in its own way."""

import errno
import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from tacticopt.core.errors import MachineError
from tacticopt.core.text import format_bytes

_WORDS = ("bad_alloc", "cannot allocate memory", "failed to allocate memory")
# These mean the same only where the address space is limited.
_WORDS_UNDER_A_LIMIT = ("failed to map segment", "start new thread", "pthread_create")
_ABOUT_A_FULL_GPU = re.compile(
    r"(?i)out.?of.?memory|could not be allocated|insufficient memory|MemoryAllocation|ALLOC_FAILED"
)


def full_gpu_cure(message: str) -> str:
    """Empty unless this message of CUDA or TensorRT says that the GPU's memory ran out."""
    cure = "Free some of the GPU's memory (nvidia-smi lists its users), or use smaller shapes."
    return cure if _ABOUT_A_FULL_GPU.search(message) else ""


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, MemoryError) or getattr(error, "errno", None) == errno.ENOMEM:
        return True
    words = (*_WORDS, *(_WORDS_UNDER_A_LIMIT if _address_space_limit() else ()))
    cause = getattr(error, "__cause__", None)
    return any(w in str(error).lower() for w in words) or bool(cause and is_out_of_memory(cause))


def out_of_memory() -> MachineError:
    if limit := _address_space_limit():
        return MachineError(
            f"Memory ran out, under a limit of {format_bytes(limit)} on the address space.",
            "Raise `ulimit -v`, or use smaller shapes. Finished trials are kept.",
        )
    return MachineError(
        "Memory ran out.", "Free some, or use smaller shapes. Finished trials are kept."
    )


@contextmanager
def memory_errors() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # The GPU's memory is a matter of its own, and its errors say so.
        if isinstance(error, MachineError) or not is_out_of_memory(error):
            raise
        raise out_of_memory() from error


def _address_space_limit() -> int | None:
    if sys.platform == "win32":
        return None
    import resource

    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return None if limit == resource.RLIM_INFINITY else limit
