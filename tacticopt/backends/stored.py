"""The plan that a stored record describes."""

from collections.abc import Sequence
from pathlib import Path

from tacticopt.backends.protocol import Plan
from tacticopt.core.errors import InputError
from tacticopt.core.files import sha256_file, user_path
from tacticopt.core.records.features import is_python_plugin
from tacticopt.core.records.record import Record

_GIVE_IT = "give its place as --plugin"


def stored_plan(folder: Path, record: Record, plugins: Sequence[str] | None = None) -> Plan:
    """`plugins` say where the record's plugins are now. Either way their content is checked."""
    return Plan(
        engine=folder / record.engine_file,
        cache=folder / record.cache_file if record.cache_file else None,
        settings=record.outcome.settings,
        outputs=record.interface.outputs,
        plugins=_recorded(record) if plugins is None else _given(record, plugins),
        features=record.request.features,
    )


def needed_plugins(record: Record) -> list[str]:
    """Libraries inside the plan need not be on this machine."""
    are_embedded = record.request.features.embed_plugins
    return [path for path in record.plugins if is_python_plugin(path) or not are_embedded]


def _recorded(record: Record) -> tuple[str, ...]:
    paths = needed_plugins(record)
    for path in paths:
        # A loader would look for a relative path in other folders than the one that is checked.
        if not (Path(path).is_absolute() and Path(path).is_file()):
            raise InputError(
                f"This engine needs the plugin {path}, which is not there.",
                f"Put it back, or {_GIVE_IT}.",
            )
        if sha256_file(Path(path)) not in record.request.plugins_sha256:
            raise _replaced(path)
    return tuple(paths)


def _given(record: Record, plugins: Sequence[str]) -> tuple[str, ...]:
    """Other libraries may come along with the engine's own, but not in their place."""
    # What is no file is left to the system's loader, which has its own search path.
    files = {text: path.absolute() for text in plugins if (path := user_path(text)).is_file()}
    own = set(record.request.plugins_sha256)
    checksums = {text: sha256_file(path) for text, path in files.items() if own}
    if not own <= set(checksums.values()):
        for text, checksum in checksums.items():
            if checksum not in own:
                raise _replaced(text)
    return tuple(str(files.get(text, text)) for text in plugins)


def _replaced(path: str) -> InputError:
    return InputError(
        f"The plugin {path} is not the file that this engine was built and checked with.",
        f"Search again with it. Or restore the earlier file, or {_GIVE_IT}.",
    )
