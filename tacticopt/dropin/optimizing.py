"""`optimize`: record the calls, find or make their bundle, and put its engines in place."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import replace
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tacticopt.backends.choice import CPU_NOTICE
from tacticopt.backends.matching import match_machine
from tacticopt.core.errors import InputError, NoMatchingEntryError, disk_errors, suggest
from tacticopt.core.records.progress import Progress
from tacticopt.core.records.record import now
from tacticopt.core.serial import digest
from tacticopt.core.user_code import running
from tacticopt.dropin.containers import UnsupportedError
from tacticopt.dropin.dispatch import dispatchers_for, dispatchers_in
from tacticopt.dropin.judging import Judge
from tacticopt.dropin.options import Options
from tacticopt.dropin.planning import Planner
from tacticopt.dropin.recording import Recording, Sample
from tacticopt.dropin.runner import Runner
from tacticopt.dropin.state.watch import Watch
from tacticopt.frontends.examples import Parameters, calls_in
from tacticopt.report.bundles import Status, left_text
from tacticopt.store.bundles import Bundle, Bundles, Left

# A DataLoader may have no end.
_MOST_INPUTS = 256
_EXAMPLES = "Give inputs=batches, or run=a function that uses the module as your program does."
_INSTALLED: "WeakKeyDictionary[Any, Bundle]" = WeakKeyDictionary()


def status(module: Any) -> Status:
    _check_module(module)
    if (bundle := _INSTALLED.get(module)) is None:
        raise InputError(
            f"This {type(module).__name__} has not been optimized.",
            "Give the module that tacticopt.optimize returned. A copy of it has no engines.",
        )
    dispatchers = dispatchers_in(module)
    calls = {runner.part.role: runner.calls for each in dispatchers for runner in each.runners}
    return Status(bundle, calls, dict(sum((each.fallbacks for each in dispatchers), Counter())))


def restore(module: Any) -> None:
    _check_module(module)
    for each in module.modules():
        _INSTALLED.pop(each, None)
    for dispatcher in dispatchers_in(module):
        dispatcher.remove()
        for runner in dispatcher.runners:
            runner.engine.close()


def optimize(
    module: Any,
    inputs: Any,
    run: Callable[[], object] | None,
    min_speedup: float,
    keywords: Mapping[str, Any],
    progress: Progress,
) -> None:
    """`inputs` may be a `Recording` that has been made already."""
    _check_module(module)
    if isinstance(module, torch.jit.ScriptModule) or hasattr(module, "_orig_mod"):
        raise InputError(
            "A compiled or scripted module does not call its layers through Python.",
            "Give the module that it was made from.",
        )
    weight: Any = next(module.parameters(), None)
    options = Options(keywords, min_speedup, weight.device.index if _is_cuda(weight) else None)
    bundles = Bundles(options.store)
    with disk_errors():
        if options.name:
            bundles.check_free(options.name, for_bundle=True)
        if inputs is None and run is None:
            bundle = _by_name(module, bundles, options)
            runners = _loaded(bundle, options)
            restore(module)
        else:
            restore(module)
            recording = inputs if isinstance(inputs, Recording) else _record(module, inputs, run)
            if options.choice.name == "cpu" and keywords.get("backend", "auto") == "auto":
                progress.notice(CPU_NOTICE)
            with _without_modes():
                bundle, runners = _for_calls(module, recording, options, progress)
            if options.name:
                bundles.set_name(options.name, bundle)
    for runner in runners:
        runner.calls = 0
    for dispatcher in dispatchers_for(module, runners):
        dispatcher.install()
        if slow := dispatcher.watch.compared:
            progress.notice(
                f"PyTorch does not own the memory of {slow[0]!r} alone, so each call of "
                f"{dispatcher.label} compares its values. A clone would spare that."
            )
    _INSTALLED[module] = bundle
    for left in bundle.left:
        progress.notice(left_text(left))
    progress.stage(f"{bundle.model} has engines for {len(runners)} of its parts")


@contextmanager
def _without_modes() -> Iterator[None]:
    """Each recorded call brings its own autocast. An export must have none, nor inference mode."""
    on_gpu = torch.autocast("cuda", enabled=False) if torch.is_autocast_enabled() else nullcontext()
    with torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False), on_gpu:
        yield


def _check_module(module: Any) -> None:
    if not isinstance(module, torch.nn.Module):
        has_model = isinstance(getattr(module, "model", None), torch.nn.Module)
        raise InputError(
            f"An object of type {type(module).__name__} is not a torch.nn.Module.",
            "Give its `model`, and a function that uses it as `run`."
            if has_model
            else "Give a module. tacticopt.search takes an ONNX file or a model's name.",
        )


def _is_cuda(value: Any) -> bool:
    return bool(torch.is_tensor(value) and value.is_cuda)


def _record(module: Any, inputs: Any, run: Callable[[], object] | None) -> Recording:
    if inputs is not None and run is not None:
        raise InputError("`inputs` and `run` are both given.", "Give one of them.")
    if run is not None and (not callable(run) or isinstance(run, torch.nn.Module)):
        raise InputError("`run` is not a function.", "Write it like run=lambda: pipe(sentences).")
    # A program may call eval() itself, as `encode` does. Inputs must not move a batch norm.
    if run is None:
        _check_mode(module)
    recording = Recording()
    with torch.no_grad(), recording.of(module.named_modules()):
        if run is None:
            _feed(module, inputs)
        else:
            with running("The function for `run` failed", "It takes no argument."):
                run()
    if not recording.groups:
        raise InputError(f"No call reached this {type(module).__name__}.", _EXAMPLES)
    if all(group.module.training for group in recording.groups.values()):
        _check_mode(module)
    return recording


def _check_mode(module: Any) -> None:
    if module.training:
        raise InputError(
            f"This {type(module).__name__} is in training mode, for which no engine answers.",
            "Call its eval() first.",
        )


def _feed(module: Any, inputs: Any) -> None:
    weight: Any = next(module.parameters(), None)
    parameters = Parameters.of(getattr(module.forward, "original", module.forward))
    with running(f"{type(module).__name__} fails on its inputs", "Give inputs that it takes."):
        for call in islice(calls_in(inputs, parameters), _MOST_INPUTS):
            # A DataLoader's batches lie on the host, and the module may change what it is given.
            if _is_cuda(weight) and not any(map(_is_cuda, tree_leaves(call))):
                call = tree_map_only(torch.Tensor, lambda tensor: tensor.to(weight.device), call)
            args, kwargs = tuple(call[0]), call[1]
            with suppress(UnsupportedError):
                args, kwargs, *_ = Sample(args, kwargs).copy(module)
            module(*args, **kwargs)


def _by_name(module: Any, bundles: Bundles, options: Options) -> Bundle:
    if not (name := options.name):
        raise InputError("optimize needs examples, or the name of a stored bundle.", _EXAMPLES)
    if not (named := bundles.named(name)):
        known = suggest(name, bundles.names()) if bundles.names() else "Check `store`."
        raise NoMatchingEntryError(
            f"The store {options.store.root} has no bundle {name!r}.", f"{known} {_EXAMPLES}"
        )
    here = options.runtime.target
    bundle = next((each for each in named if each.target == here), None)
    with suppress(NoMatchingEntryError):
        # Its engines may have been built to run on other machines too.
        firsts = [(bundles.entries(each)[0], each) for each in named if each.parts]
        if not bundle and firsts:
            entry, _ = match_machine([first for first, _ in firsts], options.choice)
            bundle = next(each for first, each in firsts if first is entry)
    if not bundle:
        targets = " and ".join(str(each.target) for each in named)
        raise NoMatchingEntryError(f"{name!r} was tuned for {targets}, not for {here}.", _EXAMPLES)
    state = Watch(module).hashes()
    if other := [what for what in state if state[what] != bundle.state.get(what)]:
        raise NoMatchingEntryError(
            f"{name!r} was tuned for a {bundle.model} with other {' and '.join(other)}.",
            f"Give the module as it was then, in the same type. Or tune it again. {_EXAMPLES}",
        )
    return bundle


def _loaded(bundle: Bundle, options: Options) -> list[Runner]:
    try:
        return [Runner(part, options.load(part)) for part in bundle.parts]
    except UnsupportedError as error:
        raise InputError(f"The bundle cannot be used: {error}.", _EXAMPLES) from error


def _for_calls(
    module: Any, recording: Recording, options: Options, progress: Progress
) -> tuple[Bundle, list[Runner]]:
    groups, bundles = list(recording.groups.values()), Bundles(options.store)
    judge, target = Judge(module, recording, options), options.runtime.target
    for name in options.named_gates():
        if name not in (known := judge.output_names()):
            raise InputError(f"The module has no output {name!r}.", suggest(name, sorted(known)))
    watch = Watch(module)
    state, contents = watch.hashes(), watch.contents
    calls = [(g.path, g.signature and g.signature.sha256(), sorted(g.shapes)) for g in groups]
    # A hook or a layer in training mode decides which parts there can be.
    modes = contents.hooked, contents.training, sorted(recording.symbols.get("", ()))
    key = digest([state, calls, options.sha256(), modes])
    if not options.force and (stored := bundles.find(key, target, options.name)):
        with suppress(InputError):
            runners = _loaded(stored, options)
            if not judge.verdict(runners).fault:
                return stored, runners
    planner = Planner(module, options, progress, recording.symbols)
    planner.plan(groups)
    runners, left = planner.runners, planner.left
    progress.stage("Judging the whole against PyTorch")
    while (verdict := judge.verdict(runners)).fault:
        worst = max(verdict.suspects, key=lambda each: each.engine.record.accuracy.worst.error)
        runners.remove(worst)
        worst.engine.close()
        left.append(Left(worst.part.role, f"with its engine the whole fails: {verdict.fault}"))
    _number_roles(runners)
    parts = tuple(runner.part for runner in runners)
    spans = {span.name for part in parts for span in part.spans}
    for name, (low, _, high) in options.dims.items():
        if parts and low < high and name not in spans and not recording.symbols:
            progress.notice(f"No engine has the dimension {name!r}, so its range is not used.")
    findings = tuple(left), verdict.accuracy, verdict.tokens
    bundle = Bundle(type(module).__name__, key, state, target, now(), parts, *findings)
    bundles.add(bundle)
    return bundle, runners


def _number_roles(runners: list[Runner]) -> None:
    """A module that is called in several ways has several parts."""
    counts: Counter[str] = Counter()
    for runner in runners:
        counts[role := runner.part.role] += 1
        if counts[role] > 1:
            runner.part = replace(runner.part, role=f"{role} {counts[role]}")
