"""Standing between a module and its callers, as an attribute that hides one of its methods.

The module keeps its class, attributes and hooks. A hook could not do this: it cannot skip the
method, and some libraries call `forward` directly.
"""

import inspect
from contextlib import suppress
from operator import itemgetter
from typing import Any


class Interposer:
    def __init__(self, module: Any, method: str = "forward") -> None:
        self.module, self._method = module, method
        self.original = getattr(module, method)
        self._was_attribute = method in vars(module)
        # transformers passes a model only the arguments that it finds there.
        with suppress(TypeError, ValueError):
            self.__signature__ = inspect.signature(self.original)

    def install(self) -> None:
        vars(self.module)[self._method] = self

    def remove(self) -> None:
        if vars(self.module).get(self._method) is self:
            vars(self.module)[self._method] = self.original
            if not self._was_attribute:
                del vars(self.module)[self._method]

    def __getattr__(self, name: str) -> Any:
        if name in ("original", "__wrapped__"):
            raise AttributeError(name)
        return getattr(self.original, name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module gets its own plain method, and needs no tacticopt."""
        if self._was_attribute:
            return itemgetter(0), ((self.original,),)
        return getattr, (self.module, self._method)
