"""Which parts get engines, what is said of the others, and what `optimize` refuses."""

import linecache
import random
from collections import Counter, OrderedDict

import pytest
import torch
from torch.testing import assert_close

import tacticopt
from tacticopt import InputError
from tacticopt.dropin import planning
from tacticopt.dropin.building import Builder
from tacticopt.dropin.containers import UnsupportedError
from tacticopt.dropin.recording import Recording
from tacticopt.dropin.spans import spans_seen, widened
from tests.dropin.conftest import calls, left, roles
from tests.dropin.models import Branching, Net, rows, with_forward


def source_at(line):
    file, _, number = line.rpartition(":")
    return linecache.getline(file, int(number))


def test_the_children_that_can_be_exported_share_the_budget(optimize, monkeypatch):
    budgets, search = [], planning.search
    times = {"taken": 1.0, "odd": 3.0, "odd.inner": 3.0}
    monkeypatch.setattr(planning, "eager_ms", lambda group: times.get(group.path, 4.0))

    def noting(function, budget, **options):
        found = search(function, trials=1, **{k: v for k, v in options.items() if k != "trials"})
        budgets.append(budget)
        return found

    monkeypatch.setattr(planning, "search", noting)
    module = optimize(Branching(), rows(3), budget="1000h")
    assert [each.role for each in tacticopt.status(module).bundle.parts] == ["odd.inner", "taken"]
    assert budgets == pytest.approx([0.75 * 3.6e6, 3.6e6], rel=0.01)
    assert "branches on its data" in source_at(left(module)["Branching"].line)
    assert "has no translation" in source_at(left(module)["odd"].line)
    assert "halved" in left(module)["odd"].reason
    assert sum("stays in PyTorch" in each for each in optimize.progress.notices) == 2
    for x in (rows(2, seed=1), -rows(2)):
        assert_close(module(x), Branching()(x))
    assert calls(module) == (2, 0)


def test_a_part_that_is_not_faster_is_not_swapped_in(optimize, store):
    module = optimize(Net(), [rows(2), rows(4)], min_speedup=1e9)
    assert "ms with its engine" in left(module)["Net"].reason
    assert (roles(module), "forward" in vars(module)) == (set(), False)


def test_a_part_goes_if_the_whole_fails_the_gate(optimize):
    def forward(self, x):
        self.last = self.linear(x)
        # The last digit of an FP16 value decides this.
        return (self.last.float() * 1e4).sin()

    module = with_forward(forward)
    module.linear = torch.nn.Sequential(module.linear, torch.nn.Linear(4, 4)).eval().half()
    optimize(module, rows(64).half())
    assert "with its engine the whole fails: l2 error" in left(module)["linear"].reason
    assert roles(module) == set()


def test_a_half_module_may_agree_with_its_exact_copy_instead(optimize):
    module = with_forward(lambda self, x: (self.linear(x) + 500) - 500).half()
    expected = with_forward(lambda self, x: self.linear(x))(rows(8))
    assert (module(rows(8).half()) - expected).norm() > 0.05 * expected.norm()
    optimize(module, rows(8).half())
    assert_close(module(rows(8).half()).float(), expected, atol=0.01, rtol=0)


def noting_its_output(self, x):
    self.last = self.linear(x)
    return self.last


def counting(self, x):
    self.count = getattr(self, "count", 0) + 1
    return self.linear(x)


def keeping_a_peak(self, x):
    self.linear.bias.data.clamp_(min=-x.max() - 9)
    return self.linear(x)


def with_other_data(self, x):
    self.linear.bias.data = self.linear.bias.clamp(min=-9)
    return self.linear(x)


def with_gradients(self, x):
    with torch.enable_grad():
        return self.linear(x)


def with_an_attribute(self, x):
    result = OrderedDict(scores=self.linear(x))
    result.best = result["scores"].argmax(1)
    return result


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        (lambda self, x: self.linear(x.mul_(2)), "changes its argument 'x' in place"),
        (lambda self, x: self.linear(x.relu_()), "changes its argument 'x' in place"),
        (lambda self, x: (self.linear(x), x[:, 0]), "a view of its argument 'x'"),
        (keeping_a_peak, "writes its attribute 'linear.bias'"),
        (with_other_data, "writes its attribute 'linear.bias'"),
        (lambda self, x: torch.dropout(self.linear(x), 1e-6, True), "random numbers"),
        (lambda self, x: self.linear(x) * (torch.rand([]) < 2), "random numbers"),
        (lambda self, x: self.linear(x) * (random.random() < 2), "random numbers"),
        (noting_its_output, "writes its attribute 'last'"),
        (counting, "writes its attribute 'count'"),
        (lambda self, x: (self.linear(x), len(x)), "holds a number"),
        (lambda self, x: (self.linear(x), object()), "object cannot cross"),
        (lambda self, x: x, "computes no tensor"),
        (lambda self, x: (self.linear(x), x.contiguous()), "its strides decide"),
        (with_gradients, "turns gradients on"),
        (with_an_attribute, "the attribute 'best'"),
    ],
)
def test_what_an_engine_could_not_repeat_is_refused(forward, reason):
    module, recording = with_forward(forward), Recording()
    with recording.of([("", module)]):
        module(rows(2)), module(rows(3))
    before = getattr(module, "count", None)
    with pytest.raises(UnsupportedError, match=reason):
        Builder(*recording.groups.values())
    assert getattr(module, "count", None) == before


def test_a_write_to_an_argument_is_found_though_the_examples_strides_spare_it():
    module = with_forward(lambda self, x: self.linear(x.contiguous().mul_(2)))
    with (recording := Recording()).of([("", module)]):
        module(rows(4).T)
    with pytest.raises(UnsupportedError, match="changes its argument 'x' in place"):
        Builder(*recording.groups.values())


def test_a_random_number_that_nothing_reads_is_no_obstacle():
    module = with_forward(lambda self, x: (torch.rand([]), self.linear(x))[1])
    with (recording := Recording()).of([("", module)]):
        module(rows(2))
    assert Builder(*recording.groups.values()).names == ["x"]


def test_an_attribute_is_kept_current_though_the_examples_agree_on_it(optimize):
    def forward(self, x):
        self.rows = x.shape[0]
        return self.linear(x)

    module = optimize(with_forward(forward), rows(4))
    module(rows(3))
    assert (module.rows, roles(module)) == (3, {"linear"})


def test_a_part_goes_if_the_code_around_it_fails_on_its_result(optimize):
    def forward(self, x):
        self.last = self.inner(x)
        return self.last.as_strided((len(x), 4), (4, 1)) + 1

    module = with_forward(forward)
    module.inner = with_forward(lambda self, x: self.linear(x)[:, :2])
    optimize(module, rows(2))
    assert "the whole fails: RuntimeError" in left(module)["inner"].reason


def test_a_call_that_the_program_lets_fail_is_not_recorded(optimize, store):
    def run():
        with pytest.raises(RuntimeError):
            module(torch.zeros(2, 5))
        return module(rows(2)), module(rows(4))

    optimize(module := Net(), run=run)
    assert optimize.progress.stages == ["Net has engines for 1 of its parts"]


def test_the_children_of_a_module_that_takes_any_object_are_tuned(optimize):
    class Request:
        x = rows(2)

    module = with_forward(lambda self, request: self.linear(request.x) + 1)
    optimize(module, [(Request(),)])
    assert "a Request cannot cross" in left(module)["Custom"].reason
    assert_close(module(Request()), module.linear.forward.original(Request.x) + 1)
    assert calls(module) == (1, 0)


def test_a_hook_inside_keeps_running(optimize):
    module, seen = with_forward(lambda self, x: self.linear(x) + 1), []
    module.linear.register_forward_hook(lambda _, args, y: seen.append(y))
    optimize(module, rows(2))
    seen.clear()
    assert_close([module(rows(1)) - 1], seen)
    assert (roles(module), calls(module)) == ({"linear"}, (1, 0))


def test_a_branch_on_a_size_narrows_the_range(optimize):
    module = with_forward(lambda self, x: self.linear(x) * (2 if len(x) == 1 else 3))
    optimize(module, rows(3))
    for count, factor in ((1, 2), (3, 3)):
        assert_close(module(rows(count)), module.linear(rows(count)) * factor)
    assert calls(module) == (1, 1)


def test_dimensions_are_found_tied_and_widened_to_the_models_limit():
    names = ["ids", "mask", "cache_0_keys"]
    steps = Counter(((2, 1), (2, past + 1), (2, 2, past, 8)) for past in range(5, 9))
    seen = spans_seen(names, steps, "step", {"batch", "sequence"})
    batch, past = widened(seen, {}, lambda sizes: sizes.get("past", 0) < 50, False)
    assert (batch.name, batch.low, batch.high, len(batch.places)) == ("batch", 1, 2, 3)
    assert (past.name, past.low, past.best, past.high) == ("past", 2, 7, 49)
    assert [(at.tensor, at.axis, at.offset) for at in past.places] == [(1, 1, 1), (2, 2, 0)]
    assert widened(seen, {"batch": (1, 4, 16)}, lambda sizes: True, False)[0].high == 16


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({}, "needs examples"),
        ({"inputs": rows(2), "run": print}, "both given"),
        ({"run": 3}, "not a function"),
        ({"run": lambda: None}, "No call reached"),
        ({"run": lambda: 1 / 0}, "ZeroDivisionError"),
        ({"inputs": torch.zeros(2, 5)}, "fails on its inputs"),
        ({"inputs": {"y": rows(2)}}, "no argument 'y'"),
        ({"inputs": "batches/"}, "not a path"),
        ({"inputs": rows(2), "budgit": 5}, "Did you mean 'budget'"),
        ({"inputs": rows(2), "budget": "soon"}, "soon"),
        ({"inputs": rows(2), "shapes": "x:2x4"}, "`dims` widens"),
        ({"inputs": rows(2), "min_speedup": "2x"}, "Give a factor"),
        ({"inputs": rows(2), "gates": {"score": "top1"}}, "Did you mean 'scores'"),
        ({"inputs": [rows(2), rows(4)], "knobs": {"thread": 1}}, "no knob 'thread'"),
    ],
)
def test_bad_input_gets_its_cure_and_leaves_the_module_alone(optimize, store, options, words):
    module = Net()
    with pytest.raises(InputError, match=words):
        optimize(module, **options)
    assert [each for each in module.modules() if "forward" in vars(each)] == []


def test_training_mode_and_other_objects_are_refused(optimize):
    module = Net().train()
    with pytest.raises(InputError, match=r"Call its eval\(\)"):
        optimize(module, rows(2))
    assert not module.body[1].running_mean.any()
    with pytest.raises(InputError, match=r"not a torch\.nn\.Module"):
        optimize("model.onnx", rows(2))
    with pytest.raises(InputError, match="made from"):
        optimize(torch.compile(Net(), backend="eager"), rows(2))
