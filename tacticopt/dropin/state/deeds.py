"""What a call does besides computing: its writes to tensors, and the random numbers that it uses.

Examples need not show either. A running maximum has seen them already, and a small dropout may
spare them.
"""

import pickle
import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tacticopt.dropin.containers import UnsupportedError

_RANDOM = "it draws random numbers"


def memory_of(tensor: Any) -> Any:
    """The same object for all views of one tensor."""
    return tensor.untyped_storage() if tensor.layout is torch.strided else tensor


class Deeds(TorchDispatchMode):  # type: ignore[misc]
    """Made before a call, active during it, and asked after it."""

    supports_higher_order_operators = True

    def __init__(self, guarded: Mapping[str, Any]) -> None:
        """Takes the tensors that must stay as they are, each under the words for a write to it."""
        super().__init__()
        self._guarded = {words: (each, memory_of(each)) for words, each in guarded.items()}
        self._words = {id(memory): words for words, (_, memory) in self._guarded.items()}
        self._host_state, self._fault = _host_state(), ""
        # Some models draw one number for each layer, which they read only in training.
        self._drawn: list[Any] = []

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        """`torch.cond` compiles its branches."""
        return True

    def __torch_dispatch__(self, operator: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        tensors = list(filter(torch.is_tensor, tree_leaves((args, kwargs))))
        declared = operator._schema.arguments if hasattr(operator, "_schema") else ()
        given = dict(zip((each.name for each in declared), args, strict=False)) | kwargs
        for each in declared:
            if each.alias_info and each.alias_info.is_write:
                for tensor in filter(torch.is_tensor, tree_leaves(given.get(each.name))):
                    self._fault = self._words.get(id(memory_of(tensor)), self._fault)
        # An attention has the tag too, and its kernel may take a seed that no dropout uses.
        is_idle = any(each.name == "dropout_p" and not given.get(each.name) for each in declared)
        tags = () if is_idle else getattr(operator, "tags", ())
        may_draw = torch.Tag.nondeterministic_seeded in tags
        before = may_draw and _torch_state()
        result = operator(*args, **kwargs)
        is_read = operator is not torch.ops.aten.detach.default
        is_random = is_read and any(memory_of(t) is own for own in self._drawn for t in tensors)
        if may_draw and before != _torch_state():
            if torch.is_tensor(result) and not result.ndim:
                self._drawn.append(memory_of(result))
            else:
                is_random = True
        if is_random:
            self._fault = _RANDOM
        return result

    def check(self) -> None:
        moved = (w for w, (each, memory) in self._guarded.items() if memory_of(each) is not memory)
        drew = _RANDOM if self._host_state != _host_state() else ""
        if fault := self._fault or next(moved, drew):
            raise UnsupportedError(fault)


def _host_state() -> object:
    return random.getstate(), pickle.dumps(np.random.get_state(legacy=False))


def _torch_state() -> list[bytes]:
    generators = torch.default_generator, *torch.cuda.default_generators
    return [each.get_state().numpy().tobytes() for each in generators]
