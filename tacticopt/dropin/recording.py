"""Recording the calls that reach a module or its children, and making them again."""

import copy
import random
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch

from tacticopt.core.records.tensors import Shape
from tacticopt.core.user_code import running
from tacticopt.dropin.calls import Reader, Signature
from tacticopt.dropin.containers import UnsupportedError
from tacticopt.dropin.decoders import cache_among
from tacticopt.dropin.interposing import Interposer
from tacticopt.dropin.spans import Symbols
from tacticopt.frontends.state import Snapshot

# Of each kind of call, so many are kept, drawn evenly from all.
_MOST_SAMPLES, _FEWEST_SAMPLES, _MOST_BYTES = 32, 4, 512 << 20
# A constant that changes with every call would make a kind of each.
_MOST_KINDS = 16
_MOST_GENERATIONS = 4
_AGAIN_CURE = "Give the submodule whose calls do not depend on earlier ones."


class _Copying(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """Lets `deepcopy` take a tensor with a history, and only a view's own part of its storage."""

    def __init__(self, convert: Callable[[Any], Any]) -> None:
        super().__init__()
        self._convert, self.size = convert, 0

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is not torch.Tensor.__deepcopy__:
            return function(*args, **(kwargs or {}))
        self.size += args[0].numel() * args[0].element_size()
        return self._convert(args[0]).clone()


class Sample(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    # The kind of device and the type, if the call was made under autocast.
    autocast: tuple[str, Any] | None = None
    size_bytes: int = 0

    def copy(self, module: Any, convert: Callable[[Any], Any] = torch.detach) -> "Sample":
        """A module may change its arguments, so every use needs a copy."""
        layers = {id(each): each for each in module.modules()}
        try:
            with _Copying(convert) as copying:
                args, kwargs = copy.deepcopy((self.args, self.kwargs), layers)
        except Exception as error:
            raise UnsupportedError(f"its arguments cannot be copied ({error})") from error
        return Sample(args, kwargs, self.autocast, copying.size)

    def mode(self) -> Any:
        return torch.autocast(*self.autocast) if self.autocast else nullcontext()

    def given_to(self, function: Callable[..., Any]) -> Any:
        with running("A recorded call fails when it is made again", _AGAIN_CURE), self.mode():
            return function(*self.args, **self.kwargs)


def _sample(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Sample:
    place = next(filter(torch.is_autocast_enabled, ("cuda", "cpu")), None)
    return Sample(args, kwargs, (place, torch.get_autocast_dtype(place)) if place else None)


@dataclass
class Group:
    """The calls of one module that have one signature."""

    path: str
    module: Any
    # If there is none, `obstacle` says why.
    signature: Signature | None
    obstacle: str = ""
    has_cache: bool = False
    count: float = 0
    shapes: Counter[tuple[Shape, ...]] = field(default_factory=Counter)
    samples: list[Sample] = field(default_factory=list)
    _chance: random.Random = field(default_factory=lambda: random.Random(0))

    @property
    def key(self) -> tuple[str, object]:
        return self.path, self.signature or self.obstacle

    @property
    def role(self) -> str:
        stage = self.signature.stage if self.signature else ""
        return " ".join(filter(None, [self.path or type(self.module).__name__, stage]))

    def add(self, call: "Group") -> None:
        self.count += 1
        self.shapes.update(call.shapes)
        kept = self.samples
        has_room = sum(each.size_bytes for each in kept) < _MOST_BYTES
        if len(kept) < _FEWEST_SAMPLES or (has_room and len(kept) < _MOST_SAMPLES):
            kept += call.samples
        elif (place := self._chance.randrange(int(self.count))) < len(kept):
            kept[place : place + len(call.samples)] = call.samples

    def take_in(self, other: "Group") -> None:
        self.count += other.count
        self.shapes += other.shapes
        self.samples = [*self.samples[::2], *other.samples[::2]]

    def fresh(self) -> Iterator[Sample]:
        return (sample.copy(self.module) for sample in self.samples)


class Recording:
    """The outermost calls among some modules, and the calls of their `generate`."""

    def __init__(self) -> None:
        self.groups: dict[tuple[str, object], Group] = {}
        self.generations: list[tuple[Any, Sample]] = []
        # Where the caller knows which axes may change: their symbols, by each module's path.
        self.symbols: dict[str, Symbols] = {}
        self._lock, self.inside = threading.Lock(), threading.local()

    @contextmanager
    def of(self, modules: Iterable[tuple[str, Any]]) -> Iterator[None]:
        with ExitStack() as installed:
            for path, module in modules:
                # TorchScript calls its layers without Python.
                if isinstance(module, torch.jit.ScriptModule):
                    continue
                recorders: list[Interposer] = [_Recorder(module, path, self)]
                if hasattr(type(module), "prepare_inputs_for_generation"):
                    recorders.append(_GenerationRecorder(module, self))
                for recorder in recorders:
                    recorder.install()
                    installed.callback(recorder.remove)
            yield

    def add(self, call: Group) -> None:
        """Takes a group of one call."""
        with self._lock:
            kinds = sum(path == call.path for path, _ in self.groups)
            if call.key in self.groups:
                self.groups[call.key].add(call)
            elif kinds < _MOST_KINDS:
                self.groups[call.key] = call


class _Recorder(Interposer):
    def __init__(self, module: Any, path: str, recording: Recording) -> None:
        super().__init__(module)
        self._path, self._recording = path, recording

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        inside = self._recording.inside
        if getattr(inside, "is_set", False):
            return self.original(*args, **kwargs)
        call = self._as_group(_sample(args, kwargs))
        inside.is_set = True
        try:
            result = self.original(*args, **kwargs)
        finally:
            inside.is_set = False
        # Only now, since the program may catch the error of a call that fails.
        self._recording.add(call)
        return result

    def _as_group(self, sample: Sample) -> Group:
        has_cache = cache_among([*sample.args, *sample.kwargs.values()]) is not None
        group = Group(self._path, self.module, None, has_cache=has_cache, count=1)
        try:
            group.samples.append(sample.copy(self.module))
            call = self._reader.read(sample.args, sample.kwargs)
            group.signature = call.signature
            group.shapes[tuple(map(tuple, call.shapes))] = 1
        except UnsupportedError as error:
            group.obstacle = str(error)
        return group

    @cached_property
    def _reader(self) -> Reader:
        return Reader(self.module, self.original)


class _GenerationRecorder(Interposer):
    def __init__(self, module: Any, recording: Recording) -> None:
        super().__init__(module, "generate")
        self._kept = recording.generations

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if len(self._kept) < _MOST_GENERATIONS:
            # A streamer's reader must not get the text again.
            own = {k: v for k, v in kwargs.items() if k != "streamer"}
            # If it cannot be copied, its steps are still judged one by one.
            with suppress(UnsupportedError):
                self._kept.append((self.module, _sample(args, own).copy(self.module)))
        return self.original(*args, **kwargs)


@contextmanager
def replaying(module: Any) -> Iterator[None]:
    """Calls in this block draw the same random numbers each time, and leave no trace."""
    devices = {each.device for each in module.parameters() if each.is_cuda}
    given = Snapshot(module)
    try:
        with torch.no_grad(), torch.random.fork_rng(list(devices), device_type="cuda"):
            torch.default_generator.manual_seed(0)
            for device in devices:
                torch.cuda.default_generators[device.index].manual_seed(0)
            yield
    finally:
        given.restore()


def calls_of_children(group: Group) -> list[Group]:
    """What the group's calls lead to, one level down."""
    recording = Recording()
    inner = list(group.module.named_modules(prefix=group.path))[1:]
    with replaying(group.module), recording.of(inner):
        for sample in group.fresh():
            sample.given_to(group.module.forward)
    for each in recording.groups.values():
        each.count *= group.count / len(group.samples)
    return list(recording.groups.values())
