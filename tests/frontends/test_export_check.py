"""A module is refused unless its export does what it does."""

from types import SimpleNamespace

import numpy as np
import pytest

from tacticopt import InputError
from tacticopt.model.reading import read_model
from tacticopt.reference.outputs import compute_reference

pytestmark = [
    pytest.mark.xdist_group("torch"),
    pytest.mark.filterwarnings(
        "ignore::DeprecationWarning",
        "ignore::FutureWarning",
        "ignore::UserWarning",
        "ignore:Converting a tensor",
    ),
]


@pytest.mark.parametrize(
    ("is_other", "size"),
    [
        (lambda n: n % 8 == 0, 8),
        (lambda n: n == 1, 1),
        (lambda n: n == 137, 137),
        (lambda n: n % 11 == 0 and 30 < n < 60, 33),
        (lambda n: n % 3 == 0 and n > 100 and n == 153, 153),
    ],
    ids=["multiple", "one", "single", "behind another", "behind two"],
)
def test_a_branch_on_a_size_is_found_in_an_integer_output(torch, module_of, export, is_other, size):
    def forward(self, x):
        return self.linear(x).argmax(-1) + (1 if is_other(x.shape[1]) else 0)

    with pytest.raises(InputError, match=rf"wrong at x:2x{size}x4: the mismatch error"):
        export(module_of(forward), inputs=torch.randn(2, 13, 4), dims={"sequence": (1, 13, 300)})


@pytest.mark.parametrize(("rows", "length"), [(1, 32), (1, 37), (3, 41)])
def test_a_branch_on_two_sizes_is_found(torch, module_of, export, rows, length):
    def forward(self, x):
        return self.linear(x) * (2 if x.shape[0] == rows and x.shape[1] == length else 1)

    dims = {"batch": (1, 2, 4), "sequence": (2, 9, 64)}
    with pytest.raises(InputError, match=f"wrong at x:{rows}x{length}x4"):
        export(module_of(forward), inputs=torch.randn(2, 9, 4), dims=dims)


def test_a_branch_on_a_size_that_later_proves_equal_to_another_is_found(torch, module_of, export):
    def forward(self, x, y):
        scale = 2 if x.shape[1] == 37 or y.shape[1] == 41 else 1
        return torch.cat([self.linear(x), y], -1) * (scale if x.shape[1] != 37 else 1)

    inputs = {"x": torch.randn(2, 9, 4), "y": torch.randn(2, 9, 4)}
    with pytest.raises(InputError, match="wrong at x:2x41x4"):
        export(module_of(forward), inputs=inputs, dims={"sequence": (2, 9, 64)})


def test_branches_that_give_the_same_answer_pass(torch, module_of, export):
    def forward(self, x):
        y = self.linear(x)
        return y + y if x.shape[1] % 4 == 0 and x.shape[1] != 20 else 2 * y

    module, x = module_of(forward), torch.randn(2, 20, 4)
    path = export(module, inputs=x[:, :9], dims={"sequence": (2, 9, 64)})
    (found,) = compute_reference(path, [{"x": x.numpy()}], False)
    np.testing.assert_allclose(found["output"], module(x).detach(), atol=1e-5)


def test_logarithms_of_exponentials_hold_far_from_the_examples(torch, module_of, export):
    def forward(self, x):
        other = x.flip(0)
        sums = torch.logaddexp(x, other), torch.logaddexp2(x, other)
        return torch.stack([torch.nn.functional.logsigmoid(x), *sums])

    module = module_of(forward)
    x = torch.tensor([[-25, -200, 200, -torch.inf], [3, -201, 150, -torch.inf]])
    (found,) = compute_reference(
        export(module, inputs=torch.randn(2, 4)), [{"x": x.numpy()}], False
    )
    np.testing.assert_allclose(*found.values(), module(x), rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("keywords", [{"inputs": np.zeros((2, 4), "f")}, {"shapes": "x:2x4"}])
def test_a_module_is_called_without_gradients(torch, module_of, export, keywords):
    module = module_of(lambda self, x: x > 0 if torch.is_grad_enabled() else x > 0.5)
    with pytest.raises(InputError, match="gradients"):
        export(module, **keywords)


def test_a_trace_is_held_against_its_source_on_every_input(torch, export):
    class Signed(torch.nn.Module):
        def forward(self, x):
            return x + 1 if x.sum() > 0 else x - 1

    module, x = Signed().eval(), torch.rand(2, 4)
    with pytest.raises(InputError, match=r"torch\.jit\.script") as raised:
        export(module, inputs=x)
    assert "jit.trace" not in raised.value.cure
    with pytest.warns(torch.jit.TracerWarning):
        traced = torch.jit.trace(module, x)
    with pytest.raises(InputError, match="wrong on input set 2"):
        export(traced, inputs=iter([x, 2 * x, -x]))
    assert export(torch.jit.script(module), inputs=[x, -x]).is_file()


def test_a_trace_is_refused_though_its_example_is_not_among_the_inputs(torch, module_of, export):
    module = module_of(lambda self, x: self.linear(x if x.sum() > 0 else -x)).eval()
    traced = torch.jit.trace(module, x := torch.rand(2, 4))
    with pytest.raises(InputError, match="wrong on input set 0"):
        export(traced, inputs=-x)


def counting(self, x):
    self.calls.append(1)
    return self.linear(x) * (1 if len(self.calls) < 100 else 2)


def smoothing(self, x):
    return self.total.mul_(0.9).add_(self.linear(x)) * 1


def differencing(self, x):
    before, self.held.last = self.held.last, x
    return self.linear(x if before is None else x - before)


@pytest.mark.parametrize(
    ("forward", "words"),
    [
        (counting, "'calls.1' changes"),
        (smoothing, "'total' changes"),
        (differencing, "'held.last'"),
    ],
)
def test_state_is_refused_and_left_as_it_was(torch, module_of, export, forward, words):
    module = module_of(forward, calls=[], held=SimpleNamespace(last=None))
    module.register_buffer("total", torch.zeros(2, 3))
    x, seed = torch.randn(2, 4), torch.get_rng_state()
    with pytest.raises(InputError, match=f"keeps state.*{words}"):
        export(module, inputs=x)
    assert (module.calls, module.held.last, module.total.any()) == ([], None, False)
    assert module.training
    assert torch.equal(seed, torch.get_rng_state())


def waiting(self, x):
    self.count += 1
    return self.linear(x) * (1 + (self.count > 1000))


def overwriting(self, x):
    self.count += 1
    y = self.linear(x)
    y[0] = y[0] * (self.count < 1000)
    return y


@pytest.mark.parametrize("forward", [waiting, overwriting])
def test_state_that_shows_only_much_later_is_refused(torch, module_of, export, forward):
    module = module_of(forward)
    module.register_buffer("count", torch.zeros(()))
    with pytest.raises(InputError, match="'count' changes with every call"):
        export(module, inputs=torch.randn(2, 4))


def test_what_is_only_logged_is_no_state(torch, module_of, export):
    def forward(self, x):
        y = self.linear(x)
        self.calls += 1
        self.stats["rows"] += len(x)
        self.seen.append(y)
        self.mean = 0.9 * self.mean + 0.1 * y.detach().mean(0)
        return y

    module = module_of(forward, calls=0, stats={"rows": 0}, seen=[])
    module.register_buffer("mean", torch.zeros(3))
    x = torch.randn(2, 4)
    found = compute_reference(export(module, inputs=x), [{"x": x.numpy()}], False)[0]
    assert list(found) == ["output"]
    assert np.allclose(found["output"], module.linear(x).detach(), atol=1e-5)
    assert (module.calls, module.stats, module.seen) == (0, {"rows": 0}, [])
    assert not module.mean.any()


def test_arguments_may_be_prepared_in_place(torch, module_of, export):
    def forward(self, x, mask):
        x /= 255
        mask.clamp_(min=0)
        x *= mask
        return self.linear(x)

    module, x, mask = module_of(forward), 255 * torch.rand(2, 4), torch.randn(2, 4)
    path = export(module, inputs=(x, mask))
    found = compute_reference(path, [{"x": x.numpy(), "mask": mask.numpy()}], False)[0]
    expected = module.linear(x / 255 * mask.relu()).detach()
    assert list(found) == ["output"]
    assert np.allclose(found["output"], expected, atol=1e-5)


def test_a_table_that_is_only_kept_is_no_state_and_is_compared_once(torch, module_of, export):
    def forward(self, x):
        if self.table is None:
            self.table = torch.arange(3.0)
        return self.drop(self.linear(x)) + self.table

    module, x = module_of(forward, table=None), torch.randn(2, 4)
    for inputs, is_compared in ((x, True), (x, False), (-x, True)):
        export(module, inputs=inputs)
        assert ("Comparing Net with its export" in export.progress.stages) == is_compared
    assert module.table is None


def test_an_edit_that_the_trace_does_not_see_is_compared_again(torch, module_of, export):
    def forward(self, x):
        return self.linear(x) * (1 if torch.is_grad_enabled() else self.factor)

    module, x = module_of(forward, factor=1), torch.randn(2, 4)
    export(module, inputs=x)
    module.factor = 2
    with pytest.raises(InputError, match="wrong on input set 0"):
        export(module, inputs=x)


def test_an_input_that_is_also_returned_keeps_its_name(torch, module_of, export):
    path = export(module_of(lambda self, x: (self.linear(x), x)), inputs=torch.randn(2, 4))
    assert [spec.name for spec in read_model(path).inputs] == ["x"]


def test_a_changed_argument_must_be_returned(torch, module_of, export):
    def forward(self, x, cache):
        cache[:, 0] = x.sum(1)
        return self.linear(cache), cache if self.returns else None

    inputs = torch.randn(2, 4), torch.zeros(2, 4)
    with pytest.raises(InputError, match="changes its argument 'cache' in place"):
        export(module_of(forward, returns=False), inputs=inputs)
    assert export(module_of(forward, returns=True), inputs=inputs).is_file()
    assert not inputs[1].any()


def test_a_cache_is_known_in_the_first_place_and_in_a_list(torch, module_of, export):
    x = torch.randn(2, 4)
    module = module_of(lambda self, state, x: self.linear(state.add_(x)))
    with pytest.raises(InputError, match="changes its argument 'state' in place"):
        export(module, inputs=(torch.zeros(2, 4), x))
    module = module_of(lambda self, x, past: past.append(x + 1) or self.linear(sum(past)))
    with pytest.raises(InputError, match="changes a list or dict"):
        export(module, inputs=(x, [-x]))


def test_a_cache_object_is_not_left_out(torch, module_of, export):
    def forward(self, x):
        return {"logits": x + 1, "past": SimpleNamespace(layers=[SimpleNamespace(keys=x)])}

    with pytest.raises(InputError, match="returns 'past' as an object"):
        export(module_of(forward), inputs=torch.randn(2, 4))


@pytest.mark.parametrize(("layer", "words"), [("Dropout", "random"), ("BatchNorm1d", "state")])
def test_a_trace_in_training_mode_is_refused(torch, export, layer, words):
    module = getattr(torch.nn, layer)(*[4] * (layer != "Dropout"))
    traced = torch.jit.trace(module, x := torch.randn(8, 4), check_trace=False)
    before = [each.clone() for each in traced.buffers()]
    with pytest.raises(InputError, match=rf"(?s){words}.*eval\(\)"):
        export(traced, inputs=x)
    assert all(map(torch.equal, before, traced.buffers()))


def test_ties_that_resizing_makes_are_no_fault(torch, module_of, export):
    module = module_of(lambda self, x: self.linear(x)[..., 0].argsort(1, descending=True))
    assert export(module, inputs=torch.randn(2, 3, 4), dims={"sequence": (2, 3, 64)}).is_file()
