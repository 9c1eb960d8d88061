"""The back end for `torch.compile`: each graph that Dynamo captures is optimized as a module."""

import threading
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch

from tacticopt.api import relayed
from tacticopt.core.errors import InputError
from tacticopt.core.records.options import naming_keywords
from tacticopt.core.records.progress import LOG
from tacticopt.dropin.dispatch import Dispatcher, dispatchers_in
from tacticopt.dropin.graphs import Modules, symbols_in, without_sizes
from tacticopt.dropin.optimizing import optimize
from tacticopt.dropin.options import Options
from tacticopt.dropin.recording import Recording
from tacticopt.dropin.state.deeds import memory_of

# Modules of one class share a graph, and each needs an engine for its own weights.
_MOST_INSTANCES = 8
_REFUSED = ("name", "inputs", "run")


def backend(
    graph: Any, examples: Sequence[Any], options: Mapping[str, Any] | None = None, mode: Any = None
) -> Callable[..., Any]:
    if mode not in (None, "default"):
        raise InputError(f"The back end has no mode {mode!r}.", "Give `options` instead.")
    keywords = dict(options or {})
    if refused := [name for name in _REFUSED if name in keywords]:
        raise InputError(
            f"The back end does not take `{refused[0]}`.", "tacticopt.optimize takes it."
        )
    compiled = Compiled(graph, examples, keywords)
    if compiled.weights and _hands_on_views(graph):
        _log_once("A compiled graph ran in PyTorch: it hands views across a graph break.")
        return compiled.in_pytorch
    return compiled if compiled.weights else compiled.in_pytorch


class Compiled:
    def __init__(self, graph: Any, examples: Sequence[Any], keywords: dict[str, Any]) -> None:
        self.graph, self._keywords = graph, keywords
        self._progress = keywords.pop("progress", None)
        self._min_speedup = keywords.pop("min_speedup", 1.0)
        self._calls = keywords.pop("calls", 1)
        if type(self._calls) is not int or self._calls < 1:
            raise InputError(f"`calls` cannot be {self._calls!r}.", "Give 1 or more.")
        naming_keywords(Options)(keywords, self._min_speedup, None)
        nodes = [node for node in graph.graph.nodes if node.op == "placeholder"]
        self.weights = [at for at, each in enumerate(examples) if _is_weight(each, nodes[at])]
        self._nodes, self._numbers = nodes, _unwrap_numbers(graph, nodes, examples)
        others = [node for at, node in enumerate(nodes) if at not in self.weights]
        self.given = list(map(nodes.index, without_sizes(others)))
        # By the identities of their weights, which they keep alive.
        self._ready: dict[tuple[int, ...], Any] = {}
        self._waiting: dict[tuple[int, ...], tuple[Any, Recording]] = {}
        self._lock = threading.Lock()

    def in_pytorch(self, *wrapped: Any) -> Any:
        return self.graph(*self._unwrapped(wrapped))

    def _unwrapped(self, wrapped: Sequence[Any]) -> list[Any]:
        arguments = list(wrapped)
        for place in self._numbers:
            arguments[place] = arguments[place].item()
        return arguments

    def __call__(self, *wrapped: Any) -> Any:
        arguments = self._unwrapped(wrapped)
        key = tuple([id(arguments[place]) for place in self.weights])
        given = [arguments[place] for place in self.given]
        if module := self._ready.get(key):
            return module.forward(*given)
        tensors = filter(torch.is_tensor, arguments)
        if torch.is_grad_enabled() and any(each.requires_grad for each in tensors):
            if not self._ready and not self._waiting:
                _log_once("A compiled graph ran in PyTorch: call it under torch.no_grad().")
            return self.graph(*arguments)
        with self._lock:
            if key in self._ready:
                return self._ready[key].forward(*given)
            if key not in self._waiting:
                if len(self._ready) + len(self._waiting) >= _MOST_INSTANCES:
                    _log_once(f"A compiled graph has engines for {_MOST_INSTANCES} modules only.")
                    return self.graph(*arguments)
                self._waiting[key] = self._modules(arguments).nested(), Recording()
            return self._record(key, arguments)

    def _modules(self, arguments: Sequence[Any]) -> Modules:
        return Modules(self.graph, {self._nodes[at]: arguments[at] for at in self.weights})

    def _record(self, key: tuple[int, ...], arguments: Sequence[Any]) -> Any:
        """The first calls run in PyTorch, and the last of them waits for the search."""
        module, recording = self._waiting[key]
        with recording.of([("", module)]):
            result = module.forward(*(arguments[place] for place in self.given))
        if sum(group.count for group in recording.groups.values()) < self._calls:
            return result
        del self._waiting[key]
        recording.symbols = symbols_in(module)
        with relayed(self._progress, self._keywords) as relay:
            tune = naming_keywords(optimize)
            tune(module, recording, None, self._min_speedup, self._keywords, relay)
        found = dispatchers_in(module)
        if all(each.module is module for each in found):
            # No child has an engine. Without them, it is quicker to call and to watch.
            module = self._modules(arguments).flat()
            for each in found:
                Dispatcher(module, each.label, each.runners).install()
        self._ready[key] = module
        return result


def _unwrap_numbers(graph: Any, nodes: Sequence[Any], examples: Sequence[Any]) -> list[int]:
    """Have the graph take as numbers what Dynamo passes as tensors, and return their places.

    It does so for a float that may change, such as a layer's epsilon. An engine needs a constant.
    """
    places = [
        place
        for place, (node, each) in enumerate(zip(nodes, examples, strict=True))
        if torch.is_tensor(each) and each.is_cpu and not (each.ndim or _is_weight(each, node))
        if all((user.op, user.target) == ("call_method", "item") for user in node.users)
    ]
    for place in places:
        for user in list(nodes[place].users):
            user.replace_all_uses_with(nodes[place])
            graph.graph.erase_node(user)
        nodes[place].meta["example_value"] = None
    graph.recompile()
    return places


def _hands_on_views(graph: Any) -> bool:
    """The code after a break may write through one. An engine's results would each be a copy."""
    if not getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False):
        return False

    def memories(nodes: Iterable[Any]) -> list[int]:
        values = (node.meta.get("example_value") for node in nodes)
        return [id(memory_of(each)) for each in values if torch.is_tensor(each)]

    given, (output,) = (graph.graph.find_nodes(op=op) for op in ("placeholder", "output"))
    made = memories(node for node in output.all_input_nodes if node not in given)
    return len({*made} - {*memories(given)}) < len(made)


def _is_weight(example: Any, node: Any) -> bool:
    """A parameter, or a buffer, which Dynamo marks as staying at its address."""
    marks = node.meta.get("tensor_dict", {})
    is_static = marks.get("_dynamo_static_input_type") or getattr(
        example, "_dynamo_static_input_type", None
    )
    return isinstance(example, torch.nn.Parameter) or bool(is_static)


_logged: set[str] = set()


def _log_once(message: str) -> None:
    if message not in _logged:
        _logged.add(message)
        LOG.warning("%s", message)
