"""Reading and merging timing caches, whose faults TensorRT reports unreliably."""

from collections.abc import Sequence
from typing import Any

from tacticopt.backends.tensorrt.library import Library

_MAGIC_BYTES = 4


def attach_cache(library: Library, config: Any, data: bytes) -> Any:
    """Attach a timing cache. Keep the result alive: the config holds only a bare pointer."""
    cache = _read(config, data)
    if cache is None or not config.set_timing_cache(cache, False):
        raise library.failure(
            "refuses the timing cache, which is damaged or from another version or GPU"
        )
    return cache


def merge_caches(library: Library, builder: Any, caches: Sequence[bytes]) -> bytes:
    """Merge timing caches. Where two caches have timed a layer, the earlier cache wins."""

    def union(ordered: Sequence[bytes]) -> tuple[bytes, bool]:
        configs = [builder.create_builder_config() for _ in ordered]
        first, *others = (
            attach_cache(library, *pair) for pair in zip(configs, ordered, strict=True)
        )
        answers = [first.combine(other, False) for other in others]
        return bytes(first.serialize()), all(answers)

    merged, is_confirmed = union(caches)
    # 8.5 returns False even for identical caches. A full merge has the same size in either order.
    if not is_confirmed and len(union(caches[::-1])[0]) != len(merged):
        raise library.failure("cannot merge the timing caches")
    return merged


def _read(config: Any, data: bytes) -> Any:
    if not data:
        return config.create_timing_cache(data)
    empty = bytes(config.create_timing_cache(b"").serialize())
    if data[:_MAGIC_BYTES] != empty[:_MAGIC_BYTES]:
        return None
    cache = config.create_timing_cache(data)
    # TensorRT may silently replace an unreadable cache with an empty one.
    is_lost = cache is not None and len(bytes(cache.serialize())) == len(empty) != len(data)
    return None if is_lost else cache
