"""A TensorRT known only by its version, for writing its graphs where it is not installed."""

from tacticopt.backends.tensorrt.library import Library

# The first version that takes precision from the graph only.
STRONGLY_TYPED = (11, 0)


def release_of(version: str) -> tuple[int, ...]:
    return tuple(int(part) for part in version.split(".")[:2] if part.isdecimal())


class Release(Library):
    """It answers the questions that decide a graph, and has no builder settings."""

    def __init__(self, backend: str, version: str) -> None:
        self.backend = backend
        self.version = version
        self.release = release_of(version)
        self.is_rtx = backend == "tensorrt-rtx"
        self.strongly_typed = self.is_rtx or self.release >= STRONGLY_TYPED

    def has_flag(self, name: str) -> bool:
        return False

    def has_setting(self, name: str) -> bool:
        return False

    @property
    def tactic_sources(self) -> tuple[str, ...]:
        return ()
