"""The keywords of `optimize`: those that it reads itself, and those for each engine's search."""

import inspect
import traceback
from collections.abc import Collection, Mapping
from functools import cached_property, partial
from numbers import Real
from typing import Any

from tacticopt.accuracy.kinds import gate_items
from tacticopt.backends.choice import BackendChoice, choose_backend
from tacticopt.backends.protocol import Runtime
from tacticopt.core.errors import InputError, suggest
from tacticopt.core.records.knobs import PACKING
from tacticopt.core.text import parse_duration, parse_tolerance
from tacticopt.core.user_code import code_sha256
from tacticopt.data.shapes.grammar import parse_dims
from tacticopt.deploy.engine import Engine
from tacticopt.deploy.loading import load
from tacticopt.request.keywords import checked_keywords
from tacticopt.request.restrictions import knob_items
from tacticopt.store.bundles import Part
from tacticopt.store.names import check_name
from tacticopt.store.store import Store
from tacticopt.tuning.api import search
from tacticopt.tuning.budget import Limits
from tacticopt.workers.machines import parse_devices

_DEFAULTS = {name: each.default for name, each in inspect.signature(search).parameters.items()}
# Keywords of `search` that would make a part differ from its module, and what to do without them.
_REFUSED = {
    **dict.fromkeys(("outputs", "from_"), "It chooses the parts itself. Give it a submodule."),
    **dict.fromkeys(
        ("shapes", "min_shapes", "opt_shapes", "max_shapes", "serve"),
        "The recorded calls give the shapes, and `dims` widens them.",
    ),
    **dict.fromkeys(
        ("model", "preprocess", "labels", "columns", "trust_remote_code"),
        "Do that in the function that you give as `run`.",
    ),
    **dict.fromkeys(
        ("input_types", "output_types", "input_formats", "output_formats", "ignore_padding"),
        "The module's inputs and outputs stay as they are. tacticopt.search takes it.",
    ),
    **dict.fromkeys(("cluster", "gpu_type"), "The engines are tuned where the module runs."),
}
# They say where a search runs or is kept, and not what it finds.
_NOT_IN_THE_KEY = ("store", "name", "force", "device", "backend", "cuda", "timing_cache", "plugins")
# An error from one of these would be the same for every part.
_READERS = ("request.restrictions", "request.features", "accuracy.kinds", "workers.machines")


class Options:
    def __init__(self, keywords: Mapping[str, Any], min_speedup: Any, device: int | None) -> None:
        """`device` is the module's GPU, if it is on one."""
        for name in keywords:
            if name in _REFUSED:
                raise InputError(f"optimize does not take `{name}`.", _REFUSED[name])
            if name not in _DEFAULTS:
                known = ["run", "min_speedup", *(e for e in _DEFAULTS if e not in _REFUSED)]
                raise InputError(f"optimize has no keyword {name!r}.", suggest(name, known))
        if not isinstance(min_speedup, Real) or not float(min_speedup) >= 0:
            raise InputError(
                f"`min_speedup` cannot be {min_speedup!r}.", "Give a factor, like 1.2, or 0."
            )
        self.keywords = {name: value for name, value in keywords.items() if value is not None}
        every = checked_keywords({**_DEFAULTS, "device": device or 0, **self.keywords})
        self.min_speedup, self.store = float(min_speedup), Store(every["store"])
        self.name: str | None = every["name"]
        self.force, self.dims = bool(every["force"]), parse_dims(every["dims"] or ())
        self.tolerance = parse_tolerance(every["tolerance"])
        budget = every["budget"]
        self.limits = Limits(None if budget is None else parse_duration(budget), every["trials"])
        if self.name is not None:
            check_name(self.name)
        self._every, self._is_on_gpu = every, device is not None
        own = parse_devices(every["device"])[0] if device is None else device
        self.choice = BackendChoice(choose_backend(every["backend"]), own, every["cuda"])

    @cached_property
    def runtime(self) -> Runtime:
        return self.choice.runtime()

    def sha256(self) -> str:
        own = {k: v for k, v in sorted(self.keywords.items()) if k not in _NOT_IN_THE_KEY}
        return code_sha256(partial(tuple, [own, self.min_speedup]), "the options")

    def named_gates(self) -> list[str]:
        return [name for name, _ in gate_items(self._every["gates"] or ()) if name not in ("", "*")]

    def gates_for(self, outputs: Collection[str]) -> dict[str, Any]:
        items = gate_items(self._every["gates"] or ())
        return {name or "*": kind for name, kind in items if name in ("", "*", *outputs)}

    def for_search(self, outputs: Collection[str], is_outermost: bool) -> dict[str, Any]:
        """The user's gates are for the module's own outputs, and not for those of a layer."""
        keywords = {k: v for k, v in self.keywords.items() if k not in ("name", "dims", "gates")}
        keywords |= {"device": self._every["device"], "backend": self.choice.name}
        if is_outermost:
            keywords["gates"] = self.gates_for(outputs)
        knobs: dict[str, Any] = {}
        for name, values in knob_items(self._every["knobs"] or ()):
            knobs.setdefault(name, []).extend(values)
        # To pack texts the host reads their mask, and so would wait for the GPU in every call.
        return keywords | {"knobs": ({PACKING: False} if self._is_on_gpu else {}) | knobs}

    def load(self, part: Part) -> Engine:
        choice, root = self.choice, self.store.root
        return load(
            root / part.folder,
            root,
            backend=choice.name,
            device=choice.device,
            cuda=choice.cuda,
            plugins=self._every["plugins"] or None,
        )


def is_about_options(error: Exception) -> bool:
    homes = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_tb(error.__traceback__))
    return isinstance(error, InputError) and any(str(home).endswith(_READERS) for home in homes)
