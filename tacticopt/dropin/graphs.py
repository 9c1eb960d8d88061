"""A graph from Dynamo as a module that holds its weights, with the user's submodules as children.

Dynamo flattens the submodules, and passes weights and dynamic sizes as arguments. An engine holds
the first and reads the second from its inputs, so only the other tensors remain.
"""

import re
import sys
from collections.abc import Mapping, Sequence
from itertools import groupby
from keyword import iskeyword
from operator import attrgetter, getitem
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._pytree import tree_leaves

from tacticopt.dropin.spans import Symbols
from tacticopt.frontends.calls import unique

_VALUE = "example_value"
_BELOW_ALL = sys.maxsize
# After one of these, Dynamo's note of a tensor's shape no longer holds for its earlier uses.
_RESHAPING_IN_PLACE = re.compile(
    r"\b((un)?squeeze|t|transpose|swap\w+|resize\w*|as_strided|set)_\b"
)
# Of a path like `L['self']._modules['layers'][0]`, or `L['args'][0].layers` behind a decorator.
_PATH_WORDS = re.compile(r"\b(?!(?:L|G|args|_modules|getattr)\b)\w+")


def without_sizes(nodes: Sequence[Node]) -> list[Node]:
    sizes = _sizes_among(nodes)
    return [node for node in nodes if node not in sizes]


def _sizes_among(nodes: Sequence[Node]) -> dict[Node, tuple[Node, int]]:
    """The sizes that can be read from one of the tensors, each with that tensor and its axis."""
    axes = {
        str(size): (node, axis)
        for node in nodes
        if torch.is_tensor(value := node.meta.get(_VALUE))
        for axis, size in enumerate(value.shape)
    }
    sizes = (node for node in nodes if isinstance(node.meta.get(_VALUE), torch.SymInt))
    return {node: axes[name] for node in sizes if (name := str(node.meta[_VALUE])) in axes}


def symbols_in(module: GraphModule) -> dict[str, Symbols]:
    """For it and each module inside, Dynamo's symbols for the dynamic axes of its arguments."""

    def symbols_of(graph: Graph) -> Symbols:
        values = [node.meta.get(_VALUE) for node in graph.find_nodes(op="placeholder")]
        return {
            (place, axis): str(size)
            for place, tensor in enumerate(filter(torch.is_tensor, tree_leaves(values)))
            for axis, size in enumerate(tensor.shape)
            if isinstance(size, torch.SymInt) and not str(size).isdecimal()
        }

    modules = module.named_modules()
    return {path: symbols_of(m.graph) for path, m in modules if isinstance(m, GraphModule)}


class Modules:
    """Makes modules of one graph's nodes, for one set of weights."""

    def __init__(self, source: GraphModule, weights: Mapping[Node, Any]) -> None:
        self._source, self._weights = source, weights
        *nodes, self._output = source.graph.nodes
        self._body = [node for node in nodes if node.op != "placeholder"]
        self._inputs = [node for node in nodes if node.op == "placeholder" and node not in weights]

    def flat(self) -> GraphModule:
        return self._module(self._body, self._inputs, self._output.args[0], _BELOW_ALL)

    def nested(self) -> GraphModule:
        """Each call of a submodule that has weights is a call of a child."""
        if any(_RESHAPING_IN_PLACE.search(str(node.target)) for node in self._body):
            return self.flat()
        # One submodule may have made all nodes, and would only fail as the whole has.
        depth = 0
        while len(owners := {_owner(node, depth) for node in self._body}) == 1 and all(owners):
            depth += 1
        return self._module(self._body, self._inputs, self._output.args[0], depth)

    def _module(self, body: list[Node], inputs: list[Node], result: Any, depth: int) -> GraphModule:
        """It takes the `inputs` that are not sizes. Its children are those at this depth."""
        graph, sizes = Graph(), _sizes_among(inputs)
        copies: dict[Node, Node] = {}
        members: dict[str, Any] = {}
        for node in inputs:
            if node not in sizes:
                copies[node] = graph.placeholder(node.name)
                copies[node].meta[_VALUE] = node.meta.get(_VALUE)
        for node, (tensor, axis) in sizes.items():
            copies[node] = graph.call_method("size", (copies[tensor], axis))

        def held(name: str, value: Any) -> str:
            name = unique(name, lambda n: n in members or iskeyword(n) or hasattr(self._source, n))
            members[name] = value
            return name

        def copied(node: Node) -> Node:
            # What is left is a weight, a constant, or a branch of `torch.cond`.
            if node not in copies:
                value = self._weights[node] if node in self._weights else self._member(node)
                copies[node] = graph.get_attr(held(node.name, value))
            return copies[node]

        for owner, group in groupby(body, lambda node: _owner(node, depth)):
            nodes = [node for node in group if node.op != "get_attr"]
            if not (owner and self._uses_weights(nodes)):
                for node in nodes:
                    copies[node] = graph.node_copy(node, copied)
                    if node.op == "call_module":
                        copies[node].target = held(node.name, self._member(node))
                continue
            taken, made = self._border(nodes)
            child = self._module(nodes, taken, tuple(made), depth + 1)
            given = tuple(map(copied, without_sizes(taken)))
            # By default the result would be called as the child is, which in BERT is `self`.
            name = held(_name(nodes[0], depth), child)
            call = graph.create_node("call_module", name, given, name="results")
            copies |= {n: graph.call_function(getitem, (call, at)) for at, n in enumerate(made)}
        graph.output(torch.fx.map_arg(result, copied))
        # The mode of the user's module is written into the graph.
        return GraphModule(members, graph, "Graph").eval()

    def _member(self, node: Node) -> Any:
        return attrgetter(node.target)(self._source)

    def _uses_weights(self, nodes: Sequence[Node]) -> bool:
        return any(each in self._weights for node in nodes for each in node.all_input_nodes)

    def _border(self, nodes: Sequence[Node]) -> tuple[list[Node], list[Node]]:
        """What these nodes take from others, and those of them that others take."""
        own = set(nodes)
        used = dict.fromkeys(each for node in nodes for each in node.all_input_nodes)
        taken = [n for n in used if not (n in own or n in self._weights or n.op == "get_attr")]
        return taken, [node for node in nodes if not own.issuperset(node.users)]


def _owner(node: Node, depth: int) -> tuple[str, str] | None:
    """The call of a submodule, so many levels down, that made the node, and that one's path."""
    stack = node.meta.get("nn_module_stack") or {}
    return next(((call, path) for call, (path, _) in [*stack.items()][depth:]), None)


def _name(node: Node, depth: int) -> str:
    """A submodule's path from its parent, as in `layers_3`."""
    above, own = (
        _PATH_WORDS.findall(owner[1]) if level >= 0 and (owner := _owner(node, level)) else []
        for level in (depth - 1, depth)
    )
    # A path begins with a variable, such as `self`.
    shared = len(above) if above and own[: len(above)] == above else 1
    return "_".join(own[shared:] or own[-1:]) or "module"
