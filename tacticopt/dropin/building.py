"""From a group of calls to its engine: the module as a function of plain tensors, and a search."""

import copy
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from tacticopt.core.errors import BackendError, InputError, NoAccurateEngineError
from tacticopt.core.records.commands import Sizes
from tacticopt.data.resizing import cut_or_repeated
from tacticopt.dropin.calls import Call, Reader, rebuilt, scan, tensor_names
from tacticopt.dropin.containers import UnsupportedError
from tacticopt.dropin.decoders import POSITIONS, PROMPT, unpadded, without_hidden
from tacticopt.dropin.effects import Observer, returns_an_input
from tacticopt.dropin.recording import Group, Sample, replaying
from tacticopt.dropin.spans import (
    BATCH,
    PAST,
    SEQUENCE,
    Symbols,
    shapes_at,
    sizes_in,
    spans_seen,
    typical,
    widened,
)
from tacticopt.dropin.state.contents import Contents
from tacticopt.dropin.state.deeds import Deeds, memory_of
from tacticopt.dropin.state.watch import Watch
from tacticopt.dropin.traces import note_trace, tracing
from tacticopt.dropin.twins import attentions_in, plain, twin_of
from tacticopt.frontends import calls as traced
from tacticopt.frontends.modules import WithCall
from tacticopt.frontends.state import are_equal
from tacticopt.frontends.tracing import ExportError
from tacticopt.store.bundles import Output, Part, Place, Span
from tacticopt.store.entry import Entry
from tacticopt.tuning.lifecycle import StoredWinner

# Takes a module, the names of its outputs, and more keywords of `tacticopt.search`.
Search = Callable[..., StoredWinner]
FAILURES = (UnsupportedError, InputError, NoAccurateEngineError, BackendError)

# A failure that a narrower range may avoid, and one that it cannot.
_ON_SIZES = re.compile(r"(?i)axis|size|shape|range|is wrong at|constraint")
_ON_VALUES = re.compile(r"(?i)data.dependent|no ONNX function")
_WRITES, _CHANGES = "it writes its attribute {!r}", "it changes its argument {!r} in place"


class Function(WithCall):
    """A module's `forward` for one signature, from plain tensors to a dict of them."""

    def __init__(self, module: Any, builder: "Builder") -> None:
        super().__init__()
        self.module, self.training = module, False
        group = builder.group
        self.original_name = "-".join([type(module).__name__, *group.role.split()[1:]])
        self._tree, self._by_place = builder.calls[0].signature.tree, builder.by_place
        self._names, self._effects = builder.names, builder.effects
        self._is_prompt = builder.calls[0].signature.stage == PROMPT

    def forward(self, *given: Any) -> dict[str, Any]:
        arguments = rebuilt(self._tree, iter(given))
        tensors: list[Any] = []
        containers: list[Any] = []
        scan(arguments, tensors, containers, is_traced=True)
        observer = Observer(tensors, containers, self._names)
        keywords = {k: v for k, v in arguments.items() if k not in self._by_place}
        is_open = any(isinstance(size, torch.SymInt) for each in given for size in each.shape)
        before = Contents(self.module).texts if torch.compiler.is_exporting() else {}
        result = self.module.forward(*map(arguments.get, self._by_place), **keywords)
        if is_open:
            note_trace(given)
        # A size or a value that it notes may be the same in all examples. Here it is a symbol.
        after = Contents(self.module).texts if before else {}
        if written := next((path for path in before if path not in after), None):
            raise UnsupportedError(_WRITES.format(written))
        if observer.effects(result) != self._effects:
            raise UnsupportedError("its result nests in another way when it is exported")
        return without_hidden(observer.outputs, arguments) if self._is_prompt else observer.outputs


class Builder:
    def __init__(self, group: Group) -> None:
        """Watches the module at work, and refuses what an engine could not repeat."""
        if not group.signature or not group.samples:
            raise UnsupportedError(group.obstacle)
        if fault := Watch(group.module).fault():
            raise UnsupportedError(fault)
        self.group, self.names = group, tensor_names(group.signature.tree)
        self._stage = group.signature.stage
        self._reader = Reader(group.module, group.module.forward)
        self.by_place = self._reader.by_place(len(group.samples[0].args))
        self.calls: list[Call] = []
        found, orders = set(), dict[str, tuple[int, ...]]()
        self._own = {_WRITES.format(path): t for path, t in Contents(group.module).tensors.items()}
        with replaying(group.module):
            before = _held(group.module)
            for sample in group.fresh():
                call, effects, outputs = self._observed(sample)
                self.calls.append(call)
                orders |= {name: _order(t) for name, t in outputs.items() if not t.is_contiguous()}
                kinds = tuple(Output(n, _type(t), t.device.type) for n, t in outputs.items())
                found.add((effects, kinds))
            if len(found) > 1:
                raise UnsupportedError("its result nests in more than one way, or holds a number")
            ((self.effects, kinds),) = found
            self._check_other_strides()
            _check_unwritten(before, _held(group.module))
        self._outputs = tuple(replace(each, order=orders.get(each.name, ())) for each in kinds)

    def _observed(
        self, sample: Sample, laid_out: Callable[[Any], Any] | None = None
    ) -> tuple[Call, str, dict[str, Any]]:
        """The call with copies of its tensors, its effects and its outputs."""
        with sample.mode():
            call = self._reader.read(sample.args, sample.kwargs)
        if laid_out:
            for tensor in call.tensors:
                tensor.data = laid_out(tensor)
        copies = [each.to("cpu", copy=True) for each in call.tensors]
        observer = Observer(call.tensors, call.containers, self.names)
        given = dict(zip(map(_CHANGES.format, self.names), call.tensors, strict=True))
        with Deeds(self._own | given) as deeds:
            result = sample.given_to(self.group.module.forward)
        deeds.check()
        effects = observer.effects(result)
        returned = {id(memory_of(each)) for each in observer.outputs.values()}
        for name, was, tensor in zip(self.names, copies, call.tensors, strict=True):
            if not are_equal(was, tensor.cpu()):
                raise UnsupportedError(_CHANGES.format(name))
            if id(memory_of(tensor)) in returned:
                raise UnsupportedError(f"it returns a view of its argument {name!r}")
        weights = {id(memory_of(each)) for each in self._own.values()}
        if any(t.grad_fn and id(memory_of(t)) not in weights for t in observer.outputs.values()):
            raise UnsupportedError("it turns gradients on")
        return call._replace(tensors=copies), effects, observer.outputs

    def _check_other_strides(self) -> None:
        """`contiguous` and `reshape` copy an argument with some strides, and not with others."""
        is_contiguous = all(each.is_contiguous() for each in self.calls[0].tensors)
        layouts = [] if is_contiguous else [torch.Tensor.contiguous]
        layouts += [_with_gaps] if returns_an_input(self.effects) else []
        for laid_out in layouts:
            # The module may refuse such strides itself.
            with suppress(InputError):
                if self._observed(next(self.group.fresh()), laid_out)[1] != self.effects:
                    raise UnsupportedError("its strides decide whether an argument is copied")

    def build(self, search: Search, stated: Mapping[str, Sizes], symbols: Symbols | None) -> Part:
        """With the widest ranges for which there is an engine."""
        function, convert = self._function()
        seen = spans_seen(self.names, self.group.shapes, self._stage, {*stated, BATCH}, symbols)

        def runs(sizes: dict[str, int]) -> bool:
            # On a GPU, an index beyond its table would end the program.
            if convert is not plain:
                return False
            with suppress(Exception), replaying(function):
                least = {span.name: span.low for span in seen}
                tensors = list(map(plain, self._resized(seen, least | sizes)))
                # Repeated positions would never reach the end of their table.
                last = sizes.get(PAST, sizes.get(SEQUENCE, 1) - 1 if self._stage == PROMPT else 0)
                for name, tensor in zip(self.names, tensors, strict=True):
                    if self._stage and name.endswith(POSITIONS):
                        tensor.fill_(last)
                function(*tensors)
                return True
            return False

        failures: list[Exception] = []
        ranges = list(self._ranges(seen, widened(seen, stated, runs, symbols is not None)))
        configs = attentions_in(self.group.module)
        has_sdpa = convert is plain and any(c._attn_implementation == "sdpa" for c in configs)
        while ranges:
            try:
                return self._search(search, function, convert, ranges[0])
            except FAILURES as error:
                failures.append(error)
                if _ON_VALUES.search(reason := getattr(error, "cause", "")):
                    break
                if has_sdpa and isinstance(error, ExportError):
                    # PyTorch's exporter loses the strides of some fused attentions, such as T5's.
                    (function, convert), has_sdpa = self._function(keeps_sdpa=False), False
                else:
                    ranges = ranges[1:] if _ON_SIZES.search(reason) else []
        raise failures[0]

    def _ranges(self, seen: list[Span], wide: list[Span]) -> Iterator[list[Span]]:
        """One shape alone is worth an engine only if most calls have it."""
        counts = self.group.shapes
        has_usual = 2 * counts[typical(counts)] >= sum(counts.values())
        fixed = [replace(span, low=span.best, high=span.best) for span in seen]
        tried = []
        for spans in (wide, seen, *[fixed] * has_usual):
            if spans not in tried:
                tried.append(spans)
                yield spans

    def _function(self, keeps_sdpa: bool = True) -> tuple[Function, Callable[[Any], Any]]:
        """On the twin, unless the module names its device or its type. Also how to feed it."""
        module = self.group.module
        with suppress(Exception):
            function = Function(twin_of(module, keeps_sdpa), self)
            with replaying(function):
                function(*(plain(each).clone() for each in self.calls[0].tensors))
            return function, plain
        return Function(module, self), lambda tensor: tensor

    def _resized(self, spans: Sequence[Span], sizes: Mapping[str, int]) -> list[Any]:
        first = self.calls[0]
        shapes = shapes_at(typical(self.group.shapes), spans, sizes)
        return [
            torch.tensor(cut_or_repeated(plain(tensor).numpy(), shape)).to(tensor.dtype)
            for tensor, shape in zip(first.tensors, shapes, strict=True)
        ]

    def _search(
        self, search: Search, function: Function, convert: Callable[[Any], Any], every: list[Span]
    ) -> Part:
        best = {span.name: span.best for span in every}
        usual = shapes_at(typical(self.group.shapes), every, best)
        spans = [span for span in every if span.low < span.high]
        sets = [call.tensors for call in self.calls if _fits(call, usual, spans)]
        sets = sets or [self._resized(every, best)]
        sets = unpadded(self.names, sets[0]) + sets
        first = list(map(convert, sets[0]))
        if any(each.dtype == torch.bfloat16 for each in first):
            raise UnsupportedError("it takes bfloat16, and does not run in float32 on the host")
        function.call = _traced_call(self.names, first, usual, spans)
        options: dict[str, Any] = {
            "inputs": [
                {name: convert(t).numpy() for name, t in zip(self.names, each, strict=True)}
                for each in sets
            ],
            "dims": {
                _label(span, at): tuple(
                    size + at.offset for size in (span.low, span.best, span.high)
                )
                for span in spans
                for at in span.places
            },
        }
        if convert is plain:
            # The engine takes and gives the module's own halves, so a call converts nothing.
            given = zip(self.names, sets[0], strict=True)
            options["input_types"] = {n: "fp16" for n, t in given if t.dtype == torch.float16}
            options["output_types"] = {
                o.name: "fp16" for o in self._outputs if o.dtype == "float16"
            }
        with tracing() as traces:
            entry = search(function, [each.name for each in self._outputs], **options).entry
        batches = {each.name for each in Entry.read(entry).record.dimensions or () if each.is_batch}
        spans = [
            replace(span, most=traces[0].most_rows(span, spans))
            if traces and span.name in batches
            else span
            for span in spans
        ]
        return Part(
            self.group.role,
            self.group.path,
            entry.parent.name,
            entry.name,
            self.calls[0].signature.sha256(),
            tuple(self.names),
            usual,
            tuple(spans),
            self._outputs,
            self.effects,
            adds_positions=any(POSITIONS in call.added for call in self.calls),
        )


def _type(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _with_gaps(tensor: Any) -> Any:
    return torch.stack([tensor, tensor], -1)[..., 0]


def _order(tensor: Any) -> tuple[int, ...]:
    """An axis that `expand` has made lies nowhere in memory."""
    strides = tensor.stride() if tensor.layout is torch.strided else ()
    order = sorted(range(len(strides)), key=lambda axis: -strides[axis])
    return () if 0 in strides or order == sorted(order) else tuple(order)


def _held(module: Any) -> dict[str, Any]:
    """Its attributes, and its tensors that are not weights, each with a copy."""
    contents = Contents(module)
    others = {p: t for p, t in contents.tensors.items() if not isinstance(t, torch.nn.Parameter)}
    held = {**contents.texts, **contents.objects, **contents.arrays, **others}
    return {
        path: (each, each.detach().clone() if path in others else copy.copy(each))
        if path in others or path in contents.arrays
        else (each, each)
        for path, each in held.items()
    }


def _check_unwritten(before: dict[str, Any], after: dict[str, Any]) -> None:
    """Whoever reads what `forward` has noted would get an old value after an engine's call."""
    for path in before | after:
        (old, was), (new, now) = before.get(path, (None, None)), after.get(path, (None, None))
        if not are_equal(was, now) or (torch.is_tensor(old) and old is not new):
            raise UnsupportedError(_WRITES.format(path))


def _fits(call: Call, usual: Any, spans: Sequence[Span]) -> bool:
    sizes = sizes_in(call.shapes, usual, spans)
    return sizes is not None and all(s.low <= sizes[s.name] <= s.high for s in spans)


def _label(span: Span, place: Place) -> str:
    return f"{span.name} + {place.offset}" if place.offset else span.name


def _traced_call(
    names: Sequence[str], tensors: Sequence[Any], usual: Any, spans: Sequence[Span]
) -> traced.Call:
    # PyTorch takes a size of 0 or 1 for a constant.
    shapes = shapes_at(usual, spans, {span.name: max(2, span.best) for span in spans})
    axes: list[list[traced.DynamicAxis]] = [[] for _ in names]
    for span in spans:
        for at in span.places:
            ends = max(2, span.low) + at.offset, span.high + at.offset
            axes[at.tensor].append(traced.DynamicAxis(at.axis, _label(span, at), *ends))
    each = zip(names, tensors, shapes, axes, strict=True)
    return traced.Call.by_place(traced.Input(n, _type(t), s, tuple(a)) for n, t, s, a in each)
