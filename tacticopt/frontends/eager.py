"""Calling a module as its user does for inference, and refusing what an engine could not repeat."""

import gc
import sys
from collections import deque
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any, NoReturn

import torch

from tacticopt.core.errors import InputError
from tacticopt.core.records.tensors import Arrays
from tacticopt.frontends.calls import Call, ModuleError, named_results
from tacticopt.frontends.state import Snapshot, are_equal, named_weights, parts_of
from tacticopt.frontends.tracing import evaluating, name_of

STATE_CURE = (
    "An engine remembers nothing. Make forward take the state as an argument and return the new "
    "state, or keep none. If you trace it with torch.jit, call its eval() first."
)

# Whether two sets of outputs differ by more than rounding.
_Differ = Callable[[Arrays, Arrays], bool]

_ARITHMETIC = ("add", "sub", "mul", "matmul", "truediv", "floordiv", "mod", "pow", "and", "or")
_OPERATORS = ("call", "getitem", "setitem", "neg", "abs", "eq", "ne", "lt", "le", "gt", "ge")
_READS = ("bool", "index", "int", "float", "len", "iter", "contains", "hash", "array")


class Eager:
    def __init__(self, module: Any, call: Call, outputs: Sequence[str]) -> None:
        self._module, self._call, self._outputs = module, call, outputs
        self.name = name_of(module)
        tensors = [tensor for _, tensor in named_weights(module)]
        self.has_weights = bool(tensors)
        self._device = tensors[0].device if tensors else torch.device("cpu")
        self._restore: Callable[[], None] = lambda: None

    @property
    def may_use_tf32(self) -> bool:
        return bool(self._device.type != "cpu")

    @property
    def zeroes_padding(self) -> bool:
        """Whether it has an encoder that, without gradients, leaves out masked positions."""
        return any(getattr(each, "use_nested_tensor", False) for each in self._module.modules())

    @contextmanager
    def inferring(self) -> Iterator[None]:
        """`run` needs this block, which leaves the module and the random numbers as they were."""
        with evaluating(self._module), redirect_stdout(sys.stderr):
            self._restore = Snapshot(self._module, with_parameters=True).restore
            try:
                with torch.inference_mode(False), torch.no_grad():
                    yield
            finally:
                self._restore()

    def run(self, arrays: Arrays, seed: int = 0) -> Arrays:
        """The outputs, under the export's names. There are none if their number differs."""
        results = self._results(*self._call.arguments(self._tensors(arrays)), seed)
        if len(results) != len(self._outputs):
            return {}
        wide = (each.float() if each.dtype == torch.bfloat16 else each for each in results)
        return {
            n: t.detach().cpu().numpy().copy() for n, t in zip(self._outputs, wide, strict=True)
        }

    def check_stateless(self, first: Arrays, second: Arrays, differ: _Differ) -> None:
        """Refuse state that is read and moves on with every call, or that changes later outputs.

        A table that is merely kept, like a detector's anchors, does neither. Nor does a log.
        """
        given = Snapshot(self._module)
        expected = self.run(first)
        used = Snapshot(self._module)
        again = self.run(first)
        if (moving := used.changes()) and self._reads(moving, first, again, differ):
            raise self._stateful(f"{next(iter(moving))!r} changes with every call, and is read")
        if not (changes := given.changes()) and not differ(expected, again):
            return
        has_memory = differ(expected, again)
        with suppress(ModuleError):
            later = self.run(second)
            has_memory |= differ(expected, self.run(first))
            self._restore()
            has_memory |= differ(self.run(second), later)
        if has_memory:
            kept = f", through {next(iter(changes))!r}" if changes else ""
            raise self._stateful(f"its outputs depend on earlier calls{kept}")

    def check_arguments(self, first: Arrays, second: Arrays) -> None:
        """Refuse a cache that is filled in place: an argument that takes in another's values.

        The data is the first input that is not all zeros. It may be changed, as by `x /= 255`.
        """
        names = [each.name for each in self._call.inputs]
        data = next((name for name in names if first[name].any()), names[0])
        if not (written := self._written(first, data)):
            return
        other = self._written(first | {data: second[data]}, data)
        if filled := [what for what in written if not are_equal(written[what], other.get(what))]:
            raise InputError(
                f"{self.name} changes {filled[0]} in place, which an engine would not do.",
                "If the caller needs the new value, return it too. If not, have forward work on a "
                "copy, as with x = x.clone().",
            )

    def _tensors(self, arrays: Arrays) -> tuple[Any, ...]:
        return tuple(
            torch.tensor(arrays[each.name], dtype=getattr(torch, each.dtype), device=self._device)
            for each in self._call.inputs
        )

    def _results(self, positional: list[Any], keywords: dict[str, Any], seed: int = 0) -> list[Any]:
        devices = [self._device] if self._device.type == "cuda" else []
        try:
            with torch.random.fork_rng(devices):
                torch.default_generator.manual_seed(seed)
                for device in devices:
                    torch.cuda.default_generators[device.index].manual_seed(seed)
                result = self._module(*positional, **keywords)
        except Exception as error:
            raise ModuleError(repr(error)) from error
        return [leaf for _, leaf in named_results(result) if torch.is_tensor(leaf)]

    def _reads(
        self, paths: Collection[str], arrays: Arrays, expected: Arrays, differ: _Differ
    ) -> bool:
        """Whether the outputs, or a branch, depend on what the module holds at these paths."""
        held = Snapshot(self._module)
        try:
            found = self.run(arrays) if make_unreadable(self._module, paths) else {}
        except ModuleError:
            return True
        finally:
            held.restore()
        return not found or differ(expected, found)

    def _written(self, arrays: Arrays, data: str) -> dict[str, Any]:
        """What a call leaves in its arguments and does not return, each under words for it."""
        tensors = self._tensors(arrays)
        names = {id(t): each.name for t, each in zip(tensors, self._call.inputs, strict=True)}
        arguments = self._call.arguments(tensors)
        given = {p: names[id(each)] for p, each in parts_of(arguments) if id(each) in names}
        snapshot = Snapshot(arguments)
        results = self._results(*arguments)
        # A dict of data often gains the features that are made from it.
        around_data = next(p for p, name in given.items() if name == data).rpartition(".")[0]
        return {
            f"its argument {given[p]!r}" if p in given else "a list or dict among its arguments": t
            for p, t in snapshot.changes().items()
            if (given[p] != data if p in given else p.rpartition(".")[0] != around_data)
            and torch.is_tensor(t)
            and not any(are_equal(t, each) for each in results)
        }

    def _stateful(self, how: str) -> InputError:
        return InputError(f"{self.name} keeps state: {how}.", STATE_CURE)


def sources_of(module: Any) -> list[Any]:
    """The modules in this process that `torch.jit.trace` may have made this one from.

    A trace does not point to its source, but has its class name and shares its weights.
    """
    if not isinstance(module, torch.jit.TracedModule):
        return []

    def weights(of: Any) -> list[int]:
        return sorted(tensor.data_ptr() for _, tensor in named_weights(of) if not tensor.is_sparse)

    name = name_of(module)
    alike = (each for each in gc.get_objects() if type(each).__name__ == name)
    modules = (each for each in alike if isinstance(each, torch.nn.Module))
    return [each for each in modules if weights(each) == weights(module)]


# Finding out whether a module reads some of what it holds, or only writes it. Each such value is
# swapped for one that takes every write, and fails whatever depends on it.


class Unreadable:
    """Whatever is computed from it is unreadable too."""

    # NumPy leaves arithmetic to the methods below.
    __array_ufunc__ = None

    def __getattr__(self, name: str) -> "Unreadable":
        if name.startswith("_"):
            raise AttributeError(name)
        return self

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = function.__name__
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        if (kwargs or {}).get("out") is not None or (is_in_place and torch.is_tensor(args[0])):
            _read()
        return cls()


def _absorb(self: Unreadable, *_: Any, **__: Any) -> Unreadable:
    return self


def _read(*_: Any, **__: Any) -> NoReturn:
    raise ValueError("the value is read")


for _name in (*_ARITHMETIC, *(f"r{each}" for each in _ARITHMETIC), *_OPERATORS):
    setattr(Unreadable, f"__{_name}__", _absorb)
for _name in _READS:
    setattr(Unreadable, f"__{_name}__", _read)


def make_unreadable(module: Any, paths: Collection[str]) -> bool:
    """Swap the values at these paths, or the lists that hold them. False if one is out of reach."""
    left = set(paths)
    for place, holder in list(parts_of(module)):
        for key, value in holder.items() if isinstance(holder, dict) else ():
            own = {path := f"{place.rpartition('[')[0]}.{key}".lstrip(".")}
            if isinstance(value, list | tuple | deque | set):
                own = {each for each in left if each.startswith(f"{path}.")}
            if own & left:
                holder[key] = Unreadable()
                left -= own
    return not left
