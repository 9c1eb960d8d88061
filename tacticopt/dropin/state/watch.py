"""Noticing on every call, within microseconds, that a module is no longer what was tuned.

A tensor's version misses a write through `.data`. So each weight's storage is marked as copy on
write, with no second owner: PyTorch then clears the mark at the first write of any kind, and copies
nothing. Attributes are watched through the dicts and lists that hold them. Only after such a sign
is the module read again, so one that gets its old weights back gets its engines back too.
"""

import copy
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch

from tacticopt.core.errors import InputError
from tacticopt.core.serial import digest
from tacticopt.dropin.state.contents import VALUES, Contents
from tacticopt.frontends.state import are_equal, check_plain, sha256_tensors

_SMALL = 1 << 16
# Python specializes an instruction that has run so often.
_UNTIL_QUICK = 256
_is_marked = torch._C._is_cow_tensor
_is_set_to = torch.Tensor.is_set_to


class _Marks:
    """The marked storages. Modules may share one, so a new mark makes every watch look again."""

    def __init__(self) -> None:
        self.count = 0
        self.lock = threading.RLock()
        # The checksums of each storage's views, which hold for as long as its mark does.
        self._checksums: WeakKeyDictionary[Any, dict[object, str]] = WeakKeyDictionary()

    def mark(self, tensor: Any) -> bool:
        """False for memory that PyTorch does not own alone."""
        if tensor.layout is not torch.strided or tensor.is_meta or tensor.is_quantized:
            return False
        if torch.nn.parameter.is_lazy(tensor) or not tensor.numel():
            return False
        if _is_marked(tensor) and tensor.untyped_storage() in self._checksums:
            return True
        if not _try_marking(tensor):
            if not isinstance(tensor, torch.nn.Parameter) or tensor.is_shared():
                return False
            # Weights that are mapped from a file get memory of their own.
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()
            if not _try_marking(tensor):
                return False
        self._checksums[tensor.untyped_storage()] = {}
        self.count += 1
        return True

    def checksum(self, path: str, tensor: Any) -> str:
        if not self.mark(tensor):
            # An error names the tensor, and its checksum is the same as if it were marked.
            check_plain(path, tensor)
            return sha256_tensors([("", tensor)])
        known = self._checksums[tensor.untyped_storage()]
        view = tensor.dtype, tensor.storage_offset(), tensor.shape, tensor.stride()
        if view not in known:
            # Of a copy, since NumPy's view of the tensor itself would count as a write.
            known[view] = sha256_tensors([("", tensor.detach().to("cpu", copy=True))])
        return known[view]


def _try_marking(tensor: Any) -> bool:
    with suppress(RuntimeError):
        torch._lazy_clone(tensor.detach())
    return bool(_is_marked(tensor))


_MARKS = _Marks()


def _version_reader() -> Callable[[Any], int] | None:
    """Dynamo's count of a dict's changes, if that sees the quick stores of this Python."""
    with suppress(AttributeError):
        read: Callable[[Any], int] = torch._C._dynamo.guards.dict_version
        owner, versions = type("Owner", (), {})(), set()
        for owner.value in range(_UNTIL_QUICK):
            versions.add(read(vars(owner)))
        if len(versions) == _UNTIL_QUICK:
            return read
    return None


_version_of = _version_reader()


class _Dicts:
    """Their versions are several times quicker to read than their items are to compare."""

    def __init__(self, dicts: list[dict[Any, Any]]) -> None:
        self._dicts, self._versions = dicts, self._read(dicts)
        self._copies = list(map(dict, dicts))

    @staticmethod
    def _read(dicts: list[dict[Any, Any]]) -> list[int]:
        return list(map(_version_of, dicts)) if _version_of else []

    def hold(self) -> bool:
        if (versions := self._read(self._dicts)) == self._versions:
            return True
        # A program may set a value again before every call.
        every = zip(self._dicts, self._copies, versions, self._versions, strict=True)
        if not all(new == old or _are_alike(now, then) for now, then, new, old in every):
            return False
        self._versions = versions
        return True


def _are_alike(now: dict[Any, Any], then: dict[Any, Any]) -> bool:
    return list(now) == list(then) and all(
        new is old or (isinstance(new, VALUES) and repr(new) == repr(old))
        for new, old in zip(now.values(), then.values(), strict=True)
    )


class _Signs(NamedTuple):
    marks: int
    marked: list[Any]
    # A view of each, which tells if it gets another storage or shape.
    views: list[Any]
    # What cannot be marked, each with a copy.
    compared: list[tuple[Any, Any]]
    dicts: _Dicts
    holders: list[Any]
    copies: list[Any]
    empty: list[Any]

    @classmethod
    def of(cls, contents: Contents) -> "_Signs":
        tensors = {id(each): each for each in contents.tensors.values()}.values()
        marked = [each for each in tensors if _MARKS.mark(each)]
        ids = set(map(id, marked))
        compared = [(each, each.detach().clone()) for each in tensors if id(each) not in ids]
        compared += [(each, each.copy()) for each in contents.arrays.values()]
        filled = [each for each in contents.holders.values() if each]
        dicts = [each for each in filled if _version_of and type(each) is dict]
        holders = [each for each in filled if not (_version_of and type(each) is dict)]
        empty = [each for each in contents.holders.values() if not each]
        views = [each.detach() for each in marked]
        copies = list(map(copy.copy, holders))
        return cls(_MARKS.count, marked, views, compared, _Dicts(dicts), holders, copies, empty)

    def hold(self) -> bool:
        try:
            return (
                self.marks == _MARKS.count
                and self.dicts.hold()
                and self.holders == self.copies
                and not any(self.empty)
                and all(map(_is_marked, self.marked))
                and all(map(_is_set_to, self.marked, self.views))
                and all(are_equal(*pair) for pair in self.compared)
            )
        except (RuntimeError, TypeError, ValueError):
            # Comparing a tensor with the one that took its place.
            return False


class Watch:
    def __init__(self, module: Any) -> None:
        self._module = module
        with _MARKS.lock:
            self.contents = self._tuned = Contents(module)
            self._checksums = _checksums(self.contents)
            self._devices = _devices(self.contents)
            # The signs, and the fault that they stand for. One value, for other threads' sake.
            self._known = _Signs.of(self.contents), self._fault(self.contents)

    def hashes(self) -> dict[str, str]:
        """Of the module as it was when the watch began. Another process gets the same."""
        return {
            "weights": digest(self._checksums),
            "attributes": self._tuned.attributes_sha256(),
            "code": self._tuned.code_sha256(),
        }

    @property
    def compared(self) -> list[str]:
        """The tensors that cannot be marked, and are large or on a GPU, so that this takes long."""
        ids = {id(each) for each, _ in self._known[0].compared}
        unmarked = ((p, t) for p, t in self.contents.tensors.items() if id(t) in ids)
        return [path for path, t in unmarked if t.numel() > (0 if t.is_cuda else _SMALL)]

    @property
    def last_fault(self) -> str | None:
        return self._known[1]

    def fault(self) -> str | None:
        """Why an engine cannot answer for the module now, if it cannot."""
        signs, fault = self._known
        if signs.hold():
            return fault
        with _MARKS.lock:
            self.contents = contents = Contents(self._module)
            try:
                fault = self._fault(contents)
                self._known = _Signs.of(contents), fault
            except (InputError, RuntimeError):
                return "its weights have changed"
        return fault

    def _fault(self, now: Contents) -> str | None:
        if now.training:
            return f"{_named(now.training[0])} is in training mode"
        if now.hooked:
            return f"there is a hook on {_named(now.hooked[0])}"
        then = self._tuned
        changed = (
            _differing(then.texts, now.texts)
            or _differing(_identities(then), _identities(now))
            or _differing(self._devices, _devices(now))
            or _differing(self._checksums, _checksums(now))
        )
        return changed and f"{changed!r} has changed"


def _named(path: str) -> str:
    return path if " " in path else repr(path) if path else "it"


def _checksums(contents: Contents) -> dict[str, str]:
    arrays = {path: digest([a.shape, a.tobytes().hex()]) for path, a in contents.arrays.items()}
    return arrays | {path: _MARKS.checksum(path, each) for path, each in contents.tensors.items()}


def _devices(contents: Contents) -> dict[str, Any]:
    return {path: each.device for path, each in contents.tensors.items()}


def _identities(contents: Contents) -> dict[str, int]:
    return {path: id(each) for path, each in contents.objects.items()}


def _differing(then: dict[str, Any], now: dict[str, Any]) -> str | None:
    return next((path for path in then | now if then.get(path) != now.get(path)), None)
