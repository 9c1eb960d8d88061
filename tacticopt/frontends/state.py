"""What a module or an argument holds: its weights and their hash, and a call's changes, to undo."""

import hashlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from tacticopt.core.errors import InputError

# So many plain objects deep, as in a cache with an object for each layer. A trainer reaches far.
_DEEPEST = 2
_PLAIN = (bool, int, float, complex, str, bytes, np.generic)
# A module's dicts whose items are its attributes.
_REGISTERS = ("_modules", "_parameters", "_buffers")


class Snapshot:
    def __init__(self, root: Any, with_parameters: bool = False) -> None:
        self._root, self._with_parameters = root, with_parameters
        self._held = {path: (each, _copied(each)) for path, each in self._parts()}

    def changes(self) -> dict[str, Any]:
        """The values that are new or different by their paths, and None for those that are gone."""
        now = {path: each for path, each in self._parts() if not _is_container(each)}
        then = {path: kept for path, (each, kept) in self._held.items() if not _is_container(each)}
        changed = {p: v for p, v in now.items() if p not in then or not are_equal(then[p], v)}
        return changed | dict.fromkeys(then.keys() - now.keys())

    def restore(self) -> None:
        for each, kept in self._held.values():
            if isinstance(each, dict | list | deque | set):
                _refill(each, kept)
            elif torch.is_tensor(each) and not are_equal(each, kept):
                with torch.inference_mode(each.is_inference()):
                    if each.shape == kept.shape:
                        each.data.copy_(kept)
                    else:
                        each.data = kept.clone()
            elif isinstance(each, np.ndarray) and not are_equal(each, kept):
                each[...] = kept

    def _parts(self) -> Iterator[tuple[str, Any]]:
        for path, each in parts_of(self._root):
            if self._with_parameters or not isinstance(each, torch.nn.Parameter):
                yield path, each


def parts_of(
    value: Any, path: str = "", depth: int = 0, above: tuple[int, ...] = ()
) -> Iterator[tuple[str, Any]]:
    """Every container and value inside, each with a path like `layers.0.cache`."""
    if id(value) in above:
        return
    above = (*above, id(value))
    items: list[tuple[Any, Any]] = []
    if isinstance(value, torch.jit.ScriptModule):
        items = [*value.named_parameters(), *value.named_buffers()]
    elif isinstance(value, torch.nn.Module):
        yield from parts_of(vars(value), path, 0, above)
    elif isinstance(value, dict | list | tuple | deque | set):
        yield f"{path}[]", value
        items = list(value.items() if isinstance(value, Mapping) else enumerate(value))
    elif depth < _DEEPEST and has_attributes(value):
        yield from parts_of(vars(value), path, depth + 1, above)
    else:
        yield path, value
    for key, each in items:
        if key in _REGISTERS and isinstance(each, dict):
            yield f"{path}[{key}]", each
            for name, member in each.items():
                yield from parts_of(member, f"{path}.{name}".lstrip("."), depth, above)
        else:
            yield from parts_of(each, f"{path}.{key}".lstrip("."), depth, above)


def are_equal(first: Any, second: Any) -> bool:
    """Objects that are neither arrays nor plain values are equal if their types are."""
    if type(first) is not type(second) and not (torch.is_tensor(first) and torch.is_tensor(second)):
        return False
    if torch.is_tensor(first):
        first, second = first.detach().to_dense(), second.detach().to_dense()
        if (first.shape, first.dtype, first.device) != (second.shape, second.dtype, second.device):
            return False
        return (
            first.is_meta
            or torch.equal(first, second)
            or bool(torch.allclose(first, second, 0, 0, equal_nan=True))
        )
    if isinstance(first, np.ndarray):
        return bool(first.shape == second.shape and first.tobytes() == second.tobytes())
    return not isinstance(first, _PLAIN) or repr(first) == repr(second)


def has_attributes(value: Any) -> bool:
    if callable(value) or torch.is_tensor(value) or isinstance(value, ModuleType):
        return False
    # A logger or a lock is not the module's own state.
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    return hasattr(value, "__dict__") and (not is_pythons or isinstance(value, SimpleNamespace))


def _is_container(value: Any) -> bool:
    return isinstance(value, dict | list | tuple | deque | set)


def _copied(value: Any) -> Any:
    if torch.is_tensor(value):
        return value.detach().clone()
    if isinstance(value, np.ndarray):
        return value.copy()
    if isinstance(value, dict):
        return list(value.items())
    return list(value) if isinstance(value, list | deque | set) else value


def _refill(container: Any, kept: list[Any]) -> None:
    def identities(items: Any) -> list[int]:
        is_dict = isinstance(container, dict)
        return [id(part) for item in items for part in (item if is_dict else (item,))]

    if identities(_copied(container)) != identities(kept):
        container.clear()
        add = container.update if isinstance(container, dict | set) else container.extend
        add(dict(kept) if isinstance(container, dict) else kept)


def named_weights(module: Any) -> list[tuple[str, Any]]:
    return [*module.named_parameters(), *module.named_buffers()]


def sha256_tensors(tensors: Iterable[tuple[str, Any]]) -> str:
    checksum = hashlib.sha256()
    for name, tensor in tensors:
        check_plain(name, tensor)
        values = tensor.detach().to_dense().cpu().contiguous()
        checksum.update(repr((name, values.dtype, tuple(values.shape))).encode())
        checksum.update(values.reshape(-1).view(torch.uint8).numpy().data)
    return checksum.hexdigest()


def check_plain(name: str, tensor: Any) -> None:
    is_plain = (
        torch.is_tensor(tensor)
        and not torch.nn.parameter.is_lazy(tensor)
        and not (tensor.is_meta or tensor.is_quantized)
    )
    if not is_plain:
        raise InputError(
            f"The module's {name!r} is not a tensor with plain values.",
            "Load its weights and run it once first. For 8 bits, give the float module "
            "with precision='fp16,int8'.",
        )
