"""Calling transformers, sentence-transformers and timm: quietly, and with errors of our own."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout

from tacticopt.core.errors import InputError, MachineError, TacticoptError
from tacticopt.hub.checkpoint import TRUST, Checkpoint, first_line


@contextmanager
def loading(checkpoint: Checkpoint, what: str) -> Iterator[None]:
    """A library's own prints go to stderr, so that `--json` stays valid."""
    try:
        with redirect_stdout(sys.stderr), _quiet():
            yield
    except (TacticoptError, MemoryError):
        raise
    except Exception as error:
        if "trust_remote_code" in str(error) and not checkpoint.is_trusted:
            raise own_code(checkpoint) from error
        cause = f"The {what} of {checkpoint.label} cannot be loaded: {first_line(error)}"
        if isinstance(error, ImportError):
            cure = "Install that library. The extra tacticopt[hf] has the usual ones."
            raise MachineError(cause, cure) from error
        cure = "Check that its files are whole. A new architecture may need a newer library."
        raise InputError(cause, cure) from error


def own_code(checkpoint: Checkpoint) -> InputError:
    return InputError(f"{checkpoint.label} needs Python code of its own to be run.", TRUST)


@contextmanager
def _quiet() -> Iterator[None]:
    """Without transformers' bars and reports, whose findings are checked here."""
    if not (transformers := sys.modules.get("transformers")):
        yield
        return
    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()
