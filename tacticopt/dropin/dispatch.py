"""What takes the place of `forward`: each call goes to an engine, or else to the original."""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch

from tacticopt.core.errors import TacticoptError
from tacticopt.core.records.progress import LOG
from tacticopt.dropin.calls import Call, Reader, Signature
from tacticopt.dropin.containers import UnsupportedError
from tacticopt.dropin.interposing import Interposer
from tacticopt.dropin.runner import Runner
from tacticopt.dropin.state.watch import Watch

_REMEMBERED_SIGNATURES = 1024
_is_transformed = torch._C._are_functorch_transforms_active


class Dispatcher(Interposer):
    def __init__(self, module: Any, label: str, runners: Sequence[Runner]) -> None:
        super().__init__(module)
        self.label, self.runners = label, runners
        # The calls that ran in PyTorch, by their reason.
        self.fallbacks: Counter[str] = Counter()
        self.is_quiet = False
        self._reader, self.watch = Reader(module, self.original), Watch(module)
        self._known: dict[Signature, Runner | None] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # Whoever traces the module wants its operators.
        if torch.compiler.is_compiling() or torch.jit.is_tracing() or _is_transformed():
            return self.original(*args, **kwargs)
        try:
            return self._answer(args, kwargs)
        except UnsupportedError as error:
            self._count(str(error))
        except TacticoptError as error:
            self._count(f"its engine failed ({error.cause})")
        return self.original(*args, **kwargs)

    def _answer(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        """If this raises, the arguments are as they were."""
        if self.module.training:
            raise UnsupportedError("it is in training mode")
        call, watch = self._reader.read(args, kwargs), self.watch
        has_gradients = torch.is_grad_enabled()
        if has_gradients and _need_gradients(call.tensors, watch.contents.tensors.values()):
            raise UnsupportedError("it needs gradients (call it under torch.no_grad())")
        runner = self._runner_for(call)
        if reason := runner.obstacle(call) or (watch.last_fault and watch.fault()):
            raise UnsupportedError(reason)
        if call.tensors[0].is_cuda and torch.cuda.is_current_stream_capturing():
            raise UnsupportedError("a CUDA graph is being captured")
        outputs = runner.outputs(call)
        # Only now, so that the host looks the module over while the GPU works.
        if fault := watch.fault():
            raise UnsupportedError(fault)
        if has_gradients and _need_gradients(watch.contents.tensors.values()):
            raise UnsupportedError("it needs gradients (call it under torch.no_grad())")
        runner.calls += 1
        return runner.make_result(call.tensors, call.containers, outputs)

    def _runner_for(self, call: Call) -> Runner:
        try:
            runner = self._known[call.signature]
        except KeyError:
            if len(self._known) >= _REMEMBERED_SIGNATURES:
                self._known.clear()
            own = call.signature.sha256()
            runner = next((each for each in self.runners if each.part.signature == own), None)
            self._known[call.signature] = runner
        if runner is None:
            raise UnsupportedError(
                "no engine takes its arguments, constants, types, layouts or devices"
            )
        return runner

    def _count(self, reason: str) -> None:
        kind = reason.partition(" (")[0]
        self.fallbacks[kind] += 1
        if self.fallbacks[kind] == 1 and not self.is_quiet:
            LOG.warning(
                "A call of %s ran in PyTorch: %s. tacticopt.status counts further ones.",
                self.label,
                reason,
            )


def _need_gradients(*groups: Iterable[Any]) -> bool:
    return any(tensor.requires_grad for tensors in groups for tensor in tensors)


def dispatchers_for(root: Any, runners: Sequence[Runner]) -> list[Dispatcher]:
    """One for each submodule that has a part."""
    return [
        Dispatcher(
            root.get_submodule(path),
            path or type(root).__name__,
            [each for each in runners if each.part.module == path],
        )
        for path in dict.fromkeys(each.part.module for each in runners)
    ]


def dispatchers_in(root: Any) -> list[Dispatcher]:
    found = (vars(each).get("forward") for each in root.modules())
    return [each for each in found if isinstance(each, Dispatcher)]


@contextmanager
def trying(root: Any, runners: Sequence[Runner]) -> Iterator[None]:
    """The engines answer within this block, which logs nothing. Their counts start at zero."""
    with ExitStack() as installed:
        for runner in runners:
            runner.calls = 0
        for dispatcher in dispatchers_for(root, runners):
            dispatcher.is_quiet = True
            dispatcher.install()
            installed.callback(dispatcher.remove)
        yield
