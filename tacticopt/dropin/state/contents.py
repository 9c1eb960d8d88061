"""All that a module's answers depend on: its tensors, its attributes, its mode and its hooks."""

import sys
from collections import deque
from contextlib import suppress
from enum import Enum
from functools import partial
from numbers import Number
from pathlib import PurePath
from types import FunctionType, MethodType
from typing import Any

import numpy as np
import torch

from tacticopt.core.errors import InputError
from tacticopt.core.serial import digest
from tacticopt.core.user_code import code_sha256
from tacticopt.dropin.containers import class_name, is_from
from tacticopt.dropin.interposing import Interposer
from tacticopt.dropin.state.surroundings import Surroundings
from tacticopt.frontends.state import has_attributes

# Values that their text describes in full.
_OF_PYTHON = (type(None), type(...), Number, str, bytes, Enum, PurePath, range, slice)
VALUES = (*_OF_PYTHON, np.generic, np.dtype, torch.dtype, torch.device)
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))
# So many plain objects deep, as in a configuration with one for each tower.
_DEEPEST = 3
_CONTAINERS = (dict, list, tuple, deque)
_LIBRARIES = ("transformers", "sentence_transformers", "tokenizers")
# What those libraries note about a model, and change when they load, save or wrap one.
_NOTES = frozenset(
    {"architectures", "dtype", "generation_config", "id2label", "label2id", "model_card_data"}
    | {"name_or_path", "_name_or_path", "model_type", "transformers_version", "warnings_issued"}
)


class Contents:
    """One walk through a module. Everything is listed by its path."""

    def __init__(self, module: Any) -> None:
        self.tensors: dict[str, Any] = {}
        self.arrays: dict[str, Any] = {}
        # Plain values and classes as text, and other objects as they are.
        self.texts: dict[str, str] = {}
        self.objects: dict[str, Any] = {}
        # Every dict, list and set in which something may be replaced.
        self.holders: dict[str, Any] = {}
        self.training: list[str] = []
        self.hooked: list[str] = []
        self.classes: dict[type, None] = {}
        self._seen: dict[int, str] = {}
        everywhere = torch.nn.modules.module
        hooks = everywhere._global_forward_hooks, everywhere._global_forward_pre_hooks
        self._hooks(hooks, "every module", False)
        self._module(module, "", False)

    def code_sha256(self) -> str:
        """The user's classes and functions by their text, and a library's by its version."""
        functions = [getattr(each, "__func__", each) for each in self.objects.values()]
        own = [each for each in functions if isinstance(each, FunctionType)]
        packages = {kind.__module__.partition(".")[0] for kind in self.classes}
        # PyTorch's layers mean the same in each release.
        versions = {
            name: str(getattr(sys.modules.get(name), "__version__", ""))
            for name in sorted(packages - {"torch"})
        }
        with suppress(InputError):
            return code_sha256(partial(tuple, [list(self.classes), own, versions]), "its code")
        return digest(versions)

    def attributes_sha256(self) -> str:
        # `torch.relu` and `torch.tanh` have one class, and no code to read.
        kinds = {
            path: [class_name(type(each)), str(getattr(each, "__name__", ""))]
            for path, each in self.objects.items()
        }
        return digest([self.texts, kinds])

    def _module(self, module: Any, path: str, is_in_model: bool) -> None:
        if self._is_repeated(module, path):
            return
        own, kind = vars(module), type(module)
        self.texts[f"{path}.__class__"] = class_name(kind)
        self.holders[path] = own
        if getattr(module, "training", False):
            self.training.append(path)
        # The module's own hooks run around its `forward`, and so around an engine.
        if path:
            self._hooks((module._forward_hooks, module._forward_pre_hooks), path, is_in_model)
        is_in_model = is_in_model or is_from(kind, "transformers", "PreTrainedModel")
        for register in ("_parameters", "_buffers", "_modules"):
            if isinstance(own[register], dict):
                self.holders[f"{path}.{register}"] = own[register]
            for name, value in own[register].items():
                self._value(value, _inside(path, name), 0, is_in_model)
        self.texts[f"{path}._modules"] = repr(list(own["_modules"].keys()))
        attributes = _attributes(module)
        if isinstance(module, torch.fx.GraphModule):
            # The rest of what it holds is about how it was traced.
            tensors = {k: v for k, v in attributes.items() if isinstance(v, torch.Tensor)}
            attributes = {"code": module.code, **tensors}
        elif kind not in self.classes:
            self._around(Surroundings.of_class(kind, "forward"), _inside(path, kind.__name__), 0)
        self.classes[kind] = None
        for name, value in attributes.items():
            value = value.original if isinstance(value, Interposer) else value
            if name not in _OF_EVERY_MODULE and not _is_own_method(module, name, value):
                self._value(value, _inside(path, name), 0, is_in_model)

    def _around(self, variables: Surroundings, path: str, depth: int) -> None:
        if variables:
            self.holders[f"{path}()"] = variables
        for name, value in variables.items():
            self._value(value, _inside(path, name), depth, False)

    def _hooks(self, registers: tuple[Any, Any], path: str, is_in_model: bool) -> None:
        for when, hooks in zip(("after", "before"), registers, strict=True):
            self.holders[f"{path}.hooks {when}"] = hooks
            # transformers leaves these behind. They do nothing unless a model's call asks for them.
            homes = (getattr(hook, "__module__", "") for hook in hooks.values())
            if not all(is_in_model and str(home).endswith(".output_capturing") for home in homes):
                self.hooked.append(path)

    def _value(self, value: Any, path: str, depth: int, is_in_model: bool) -> None:
        if isinstance(value, VALUES):
            self.texts[path] = repr(value)
        elif isinstance(value, torch.Tensor):
            self.tensors[path] = value
        elif isinstance(value, np.ndarray):
            self.arrays[path] = value
        elif isinstance(value, torch.nn.Module):
            self._module(value, path, is_in_model)
        elif isinstance(value, set | frozenset):
            self.holders[path] = value
            self.texts[path] = repr(sorted(repr(e) for e in value if isinstance(e, VALUES)))
        elif isinstance(value, tuple) or not self._is_repeated(value, path):
            items = self._opened(value, path, depth)
            # The order of a dict in transformers may be that of a file or of a set.
            if isinstance(value, dict) and not is_in_model:
                self.texts[f"{path}.keys()"] = repr([k for k in value if isinstance(k, VALUES)])
            is_container = isinstance(value, _CONTAINERS)
            for key, each in items.items():
                self._value(each, _inside(path, key), depth + (not is_container), is_in_model)

    def _opened(self, value: Any, path: str, depth: int) -> dict[Any, Any]:
        """Note an object, and return what it holds."""
        kind: type = type(value)
        items: dict[Any, Any] = {}
        if isinstance(value, _CONTAINERS):
            items = value if isinstance(value, dict) else dict(enumerate(value))
            self.texts[path] = class_name(kind)
            if not isinstance(value, tuple):
                self.holders[path] = value
        elif isinstance(value, partial):
            items = {"func": value.func, "args": value.args, "keywords": value.keywords}
        elif depth < _DEEPEST and _is_helper(value):
            is_new = kind not in self.classes
            self.texts[path], self.classes[kind] = class_name(kind), None
            if is_new:
                self._around(Surroundings.of_members(kind), _inside(path, kind.__name__), depth)
                if callable(value):
                    own = Surroundings.of_class(kind, "__call__")
                    self._around(own, _inside(path, "__call__"), depth)
            if hasattr(value, "__dict__"):
                self.holders[path], items = vars(value), _attributes(value)
            if slots := Surroundings.of_slots(value):
                self.holders[f"{path}.__slots__"], items = slots, {**items, **slots}
        else:
            self.objects[path] = value
            self._around(
                Surroundings.of_function(value) or Surroundings.of_members(value), path, depth
            )
            if isinstance(value, MethodType) and _is_helper(value.__self__):
                items = {"__self__": value.__self__}
        return items

    def _is_repeated(self, value: Any, path: str) -> bool:
        if (first := self._seen.setdefault(id(value), path)) != path:
            self.texts[path] = f"as {first}"
        return first != path


def _is_helper(value: Any) -> bool:
    """An object whose attributes count, also if it is called, as a scaler is."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return False
    is_pythons = type(value).__module__.partition(".")[0] in sys.stdlib_module_names
    if is_pythons or isinstance(value, torch.nn.Module) or _is_tool(value):
        return is_pythons and has_attributes(value)
    is_function = callable(value) and hasattr(value, "__name__")
    return not is_function and (hasattr(value, "__dict__") or bool(Surroundings.of_slots(value)))


def _inside(path: str, key: object) -> str:
    return f"{path}.{key}" if path else str(key)


def _is_of_library(kind: type) -> bool:
    return kind.__module__.partition(".")[0] in _LIBRARIES


def _is_tool(value: Any) -> bool:
    """Such as a tokenizer, which a model only carries along."""
    return _is_of_library(type(value)) and not _is_config(value)


def _is_config(value: Any) -> bool:
    names = ("PreTrainedConfig", "PretrainedConfig")
    return any(is_from(type(value), "transformers", name) for name in names)


def _attributes(owner: Any) -> dict[str, Any]:
    own: dict[str, Any] = vars(owner)
    if not any(map(_is_of_library, type(owner).__mro__)):
        return own
    hides_private, is_config = _is_of_library(type(owner)), _is_config(owner)

    def is_hidden(name: str) -> bool:
        if not (hides_private and name.startswith("_")):
            return name in _NOTES
        # A setting such as `output_attentions` is a property, with its value under a private name.
        is_setting = is_config and isinstance(getattr(type(owner), name[1:], None), property)
        return name in _NOTES or not is_setting

    return {name: value for name, value in own.items() if not is_hidden(name)}


def _is_own_method(module: Any, name: str, method: Any) -> bool:
    """Whether an attribute is only what the class has under that name."""
    is_bound = getattr(method, "__self__", None) is module
    return is_bound and getattr(method, "__func__", None) is getattr(type(module), name, False)
