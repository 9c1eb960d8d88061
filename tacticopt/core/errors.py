"""The exception tree. Each error states a cause and, where there is one, its cure."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class TacticoptError(Exception):
    """Base of every error that tacticopt raises on purpose."""

    exit_status = 1

    def __init__(self, cause: str, cure: str = "") -> None:
        super().__init__(cause, cure)
        self.cause = cause
        self.cure = cure

    def __str__(self) -> str:
        return f"{self.cause}\n{self.cure}" if self.cure else self.cause


class NoAccurateEngineError(TacticoptError):
    """No candidate both built and passed the accuracy gate."""


class NoMatchingEntryError(TacticoptError):
    """The store has no entry for this model, name or machine."""


class InputError(TacticoptError):
    """A model, option or array is not usable."""

    exit_status = 2


class RefusedOperatorError(InputError):
    """The model cannot be tuned whole because of an operator, which the cause names."""


class MachineError(TacticoptError):
    """The driver, a library or the disk is missing or broken."""

    exit_status = 3


class CorruptEntryError(MachineError):
    """A stored file is not what was written."""


class BackendError(MachineError):
    """TensorRT, CUDA or ONNX Runtime failed to build, load or run an engine."""


class LoadError(BackendError):
    """An engine was built and cannot be loaded, however much memory is free."""


def suggest(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the nearest known name, then lists the rest."""
    names = list(known)
    by_lower_case = {name.lower(): name for name in names}
    nearest = get_close_matches(word.lower(), by_lower_case, n=1)
    listing = ", ".join(names[:20]) + (", ..." if len(names) > 20 else "")
    guess = f"Did you mean {by_lower_case[nearest[0]]!r}? " if nearest else ""
    return f"{guess}Choose from: {listing}."


@contextmanager
def disk_errors() -> Iterator[None]:
    """Turn a full, read-only or unreadable disk into an error with a cure."""
    try:
        yield
    except OSError as error:
        place = f" ({error.filename})" if error.filename else ""
        raise MachineError(
            f"The disk refused an operation: {error.strerror or error}{place}.",
            "Free some space, mend the permissions, or choose another folder with --store. "
            "Finished trials are kept.",
        ) from error
