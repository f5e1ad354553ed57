"""A custom Function gives the exact term or is refused, in every exact way."""

import gc
import types
import weakref

import pytest
import torch
from differences import batch, by_differences, by_the_package
from torch.autograd.function import once_differentiable
from torch.nn import functional
from torch.utils.checkpoint import checkpoint as reentrant
from torch.utils.cpp_extension import load_inline
from training import assert_identical, assert_same_weights, corrected, drop_in, network, snapshot

from sgdhess_fused import SGDHess, checkpoint, compile_loss, register_second_derivative
from sgdhess_fused.torch_private import functions

each_way = pytest.mark.parametrize("way", [corrected, drop_in])
REMEDIES = r"register_second_derivative.*lookahead=True"


def function(forward, backward):
    """A new class, of which nothing is known yet."""
    methods = dict(forward=staticmethod(forward), backward=staticmethod(backward))
    return type("Custom", (torch.autograd.Function,), methods | {"__module__": __name__})


def scaling_by(slope_of, value_of, keep=lambda slope: slope, read=lambda kept: kept):
    """Its gradient is the upstream one times a slope from the forward pass."""

    def forward(ctx, x, *others):
        ctx.kept, ctx.count = keep(slope_of(x, *others)), len(others)
        return value_of(x, *others)

    return function(forward, lambda ctx, up: (up * read(ctx.kept), *[None] * ctx.count))


def saving(saved_of, value_of, gradient_of):
    def forward(ctx, x, *others):
        ctx.save_for_backward(*saved_of(x, *others))
        ctx.count = len(others)
        return value_of(x, *others)

    return function(
        forward, lambda ctx, up: (gradient_of(up, *ctx.saved_tensors), *[None] * ctx.count)
    )


def entropy_slope(z, y):
    return (z.softmax(1) - functional.one_hot(y, z.shape[1])) / len(y)


def fused_entropy(**how):
    return scaling_by(entropy_slope, functional.cross_entropy, **how)


def in_place_entropy():
    """Leaves its gradient in the logits, out of sight of their version counter."""

    def forward(ctx, z, y):
        loss = functional.cross_entropy(z, y)
        ctx.save_for_backward(z.data.copy_(entropy_slope(z, y)))
        return loss

    return function(forward, lambda ctx, up: (up * ctx.saved_tensors[0], None))


def only_float32(z, y):
    return entropy_slope(z, y) if z.dtype == torch.float32 else 1 / 0


def as_loss(custom):
    def loss_at(model, t):
        x, y = batch(model, t)
        return custom.apply(model(x), y)

    return loss_at


def as_layer(custom, *others):
    def loss_at(model, t):
        x, y = batch(model, t)
        return functional.cross_entropy(custom.apply(model(x), *others), y)

    return loss_at


def normalized(x):
    return x / x.norm(dim=1, keepdim=True)


HIDING = {
    "a fused loss": lambda: as_loss(fused_entropy()),
    "in the logits": lambda: as_loss(in_place_entropy()),
    "in numpy": lambda: as_loss(fused_entropy(keep=torch.Tensor.numpy, read=torch.from_numpy)),
    "in bfloat16": lambda: as_loss(fused_entropy(keep=torch.Tensor.bfloat16)),
    "in an object": lambda: as_loss(
        fused_entropy(keep=lambda s: types.SimpleNamespace(s=s), read=lambda kept: kept.s)
    ),
    "in a closure": lambda: as_loss(fused_entropy(keep=lambda s: lambda: s, read=lambda f: f())),
    "a kernel for one dtype": lambda: as_loss(scaling_by(only_float32, functional.cross_entropy)),
    "an activation": lambda: as_layer(scaling_by(torch.cos, torch.sin)),
    "a detached input": lambda: as_layer(
        saving(lambda x: [x], torch.sin, lambda up, x: up * x.detach().cos())
    ),
    "only a norm": lambda: as_layer(
        saving(
            lambda x: [x, x.norm(dim=1, keepdim=True)],
            normalized,
            lambda up, x, n: (up - x * (up * x).sum(1, keepdim=True) / n**2) / n,
        )
    ),
    "a linear backward in numpy": lambda: as_layer(
        function(lambda ctx, x: 2 * x, lambda ctx, up: torch.from_numpy(2 * up.detach().numpy()))
    ),
}


@each_way
@pytest.mark.parametrize("name", HIDING)
def test_hidden_curvature_is_refused_before_anything_changes(name, way):
    model, loss_at = network(torch.float32), HIDING[name]()
    optimizer = SGDHess(model.parameters())
    before = snapshot(optimizer)
    for _ in range(2):
        model.zero_grad()
        with pytest.raises(RuntimeError, match=f"CustomBackward.*{REMEDIES}"):
            way(optimizer, loss_at(model, 0))
            optimizer.step()
    assert_identical(snapshot(optimizer), before)
    model.zero_grad()
    way(optimizer, model(batch(model, 0)[0]).square().sum())
    optimizer.step()


MATRIX = torch.tensor([[0.3, -1.2], [0.7, 0.4]], dtype=torch.float64)
WEIGHTS = torch.linspace(0.5, 2, 16, dtype=torch.float64).view(8, 2)


def seeded_noise(x):
    return 1 + torch.randn(x.shape, generator=torch.Generator().manual_seed(0)).to(x) / 4


SOUND = {
    "a mask": lambda: as_layer(scaling_by(lambda x: x > 0, torch.relu)),
    "a float mask": lambda: as_layer(
        scaling_by(lambda x: torch.where(x > 0, 1, 0.25), lambda x: functional.leaky_relu(x, 0.25))
    ),
    "a detached input": lambda: as_layer(
        saving(lambda x: [x.detach()], torch.abs, lambda up, x: up * x.sign())
    ),
    "a given constant": lambda: as_layer(scaling_by(lambda x, w: w, torch.mul), WEIGHTS),
    "a global constant": lambda: as_layer(
        saving(lambda x: [MATRIX], lambda x: x @ MATRIX, lambda up, m: up @ m.T)
    ),
    "noise": lambda: as_layer(scaling_by(seeded_noise, lambda x: x * seeded_noise(x))),
    "a saved input": lambda: as_layer(saving(lambda x: [x], torch.sin, lambda up, x: up * x.cos())),
    "a linear loss in numpy": lambda: as_loss(
        function(
            lambda ctx, x, y: x.sum(),
            lambda ctx, up: (torch.from_numpy(up.numpy()).expand(8, 2), None),
        )
    ),
}


@each_way
@pytest.mark.parametrize("name", SOUND)
def test_a_function_that_hides_nothing_is_exact(name, way):
    loss_at = SOUND[name]()
    assert_same_weights(by_the_package(loss_at, way), by_differences(loss_at), 1e-9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_many_kinks_in_low_precision_raise_no_false_alarm(dtype):
    def forward(ctx, x, inner):
        assert x.dtype == dtype
        ctx.save_for_backward((x @ inner > 0).to(dtype), inner)
        return (x @ inner).relu() @ inner.T

    def backward(ctx, up):
        mask, inner = ctx.saved_tensors
        return (up @ inner * mask) @ inner.T, None

    torch.manual_seed(0)
    x, inner = torch.randn(64, 64, dtype=dtype, requires_grad=True), torch.randn(64, 128).to(dtype)
    SGDHess([x]).correct(function(forward, backward).apply(x, inner).square().sum()).backward()
    assert x.grad.any()


def test_it_is_tried_once_and_leaves_no_trace():
    calls = []

    def forward(ctx, x, count):
        calls.append(count.add_(1))
        ctx.noise = torch.rand_like(x)
        return x * ctx.noise

    custom, count = function(forward, lambda ctx, up: (up * ctx.noise, None)), torch.zeros(())
    by_the_package(as_layer(custom, count), corrected, steps=1)
    after_one, tried = torch.get_rng_state(), len(calls)
    by_the_package(as_layer(custom, count), corrected, steps=1)
    assert torch.equal(torch.get_rng_state(), after_one)
    assert (count, len(calls)) == (2, tried + 1)


def test_a_plain_backward_frees_the_sample():
    constant = torch.ones(2)
    loss = function(lambda ctx, x, c: x.sum(), lambda ctx, up: (up.expand(2), None)).apply(
        torch.ones(2, requires_grad=True), constant
    )
    constant = weakref.ref(constant)
    gc.collect()
    assert constant() is not None
    loss.backward()
    assert constant() is None


def test_under_checkpoint():
    model, loss_at = network(), as_loss(fused_entropy())
    with pytest.raises(RuntimeError, match=f"hides its curvature.*{REMEDIES}"):
        SGDHess(model.parameters()).correct(checkpoint(loss_at, model, 0))


def test_lookahead_and_given_products_take_any_function():
    model, loss_at = network(), as_loss(fused_entropy())
    for options, hvps in [({"lookahead": True}, None), ({}, [None] * 4)]:
        optimizer = SGDHess(model.parameters(), **options)
        for t in range(2):
            optimizer.zero_grad()
            loss_at(model, t).backward(create_graph=hvps is not None)
            optimizer.step(hvps=hvps)
        assert optimizer.state[model[0].bias]["step"] == 2


def marked_entropy():
    custom = fused_entropy()
    custom.backward = staticmethod(once_differentiable(custom.backward))
    return custom


def checkpointed(loss_at):
    return lambda model, t: checkpoint(loss_at, model, t)


@each_way
@pytest.mark.parametrize("around", [lambda loss_at: loss_at, checkpointed])
@pytest.mark.parametrize("make", [fused_entropy, in_place_entropy, marked_entropy])
def test_a_registered_function_is_exact(make, around, way):
    register_second_derivative(custom := make(), functional.cross_entropy)
    want = by_differences(as_loss(fused_entropy()))
    assert_same_weights(by_the_package(around(as_loss(custom)), way), want, 1e-9)


@each_way
def test_an_equivalents_lazy_output_runs_only_if_it_is_used(way):
    def forward(ctx, x):
        ctx.set_materialize_grads(False)
        ctx.slope = x.cos()
        return x.sin(), x * 2

    def backward(ctx, up, other):
        return up * ctx.slope + (0 if other is None else other * 2)

    custom, calls = function(forward, backward), []
    register_second_derivative(custom, lambda x: (x.sin, lambda: calls.append(1) or x * 2))

    def loss_with(sine):
        return lambda model, t: sine(model(batch(model, t)[0])).square().mean()

    got = by_the_package(loss_with(lambda x: custom.apply(x)[0]), way)
    assert_same_weights(got, by_differences(loss_with(torch.sin)), 1e-9)
    assert len(calls) == 1  # by the check against the Function


@each_way
def test_a_wrong_equivalent_is_refused(way):
    register_second_derivative(custom := fused_entropy(), lambda z, y: z.square().sum())
    with pytest.raises(RuntimeError, match="different gradients"):
        by_the_package(as_loss(custom), way)


def test_an_argument_that_changes_after_the_call_is_refused():
    register_second_derivative(custom := fused_entropy(), functional.cross_entropy)
    by_the_package(as_loss(custom), corrected)
    x, y = batch(model := network(), 0)
    loss = custom.apply(model(x), y)
    y.zero_()
    with pytest.raises(RuntimeError, match="changed in place"):
        SGDHess(model.parameters()).correct(loss)


@pytest.mark.parametrize("given", [torch.sin, torch.ops.aten.sin, fused_entropy().apply, "Custom"])
def test_what_cannot_be_registered(given):
    with pytest.raises(TypeError, match="subclass of torch"):
        register_second_derivative(given, torch.sin)


def test_an_operator_is_refused_until_it_is_registered():
    @torch.library.custom_op("sgdhess_tests::sines", mutates_args=())
    def sines(x: torch.Tensor, *, scale: float) -> torch.Tensor:
        return scale * x.sin().sum()

    def keep(ctx, inputs, keyword_only_inputs, output):
        ctx.slope = keyword_only_inputs["scale"] * inputs[0].detach().cos()

    sines.register_fake(lambda x, *, scale: x.new_empty(()))
    sines.register_autograd(lambda ctx, up: up * ctx.slope, setup_context=keep)

    def loss_of(model, x):
        return sines(model(x), scale=0.5)

    def loss_at(model, t):
        return loss_of(model, batch(model, t)[0])

    def compiled():
        optimizer = SGDHess((model := network()).parameters(), lr=0.1)
        loss = compile_loss(model, loss_of, optimizer, backend="eager")
        for t in range(3):
            optimizer.zero_grad()
            loss(batch(model, t)[0]).backward()
            optimizer.step()
        return torch.nn.utils.parameters_to_vector(model.parameters())

    ways = [compiled, *(lambda w=way: by_the_package(loss_at, w) for way in (corrected, drop_in))]
    for trained in ways:
        with pytest.raises(RuntimeError, match=f"sgdhess_tests_sines.*{REMEDIES}"):
            trained()
    register_second_derivative(
        torch.ops.sgdhess_tests.sines, lambda x, scale: scale * x.sin().sum()
    )
    for trained in ways:
        assert_same_weights(trained(), by_differences(loss_at), 1e-9)


@each_way
@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.skipif(not hasattr(functional, "linear_cross_entropy"), reason="new in torch 2.13")
def test_torchs_chunked_loss(reduction, way):
    def loss_at(model, t):
        x, y = batch(model, t)
        options = torch.nn.LinearCrossEntropyOptions(batch_chunk_size=4)
        return functional.linear_cross_entropy(
            model[:2](x), model[2].weight, y, reduction=reduction, options=options
        ).mean()

    with pytest.raises(RuntimeError, match=f"linear_cross_entropy.*{REMEDIES}"):
        by_the_package(loss_at, way, dtype=torch.float32)


def test_other_programs_see_no_difference():
    custom = saving(lambda x: [x], torch.sin, lambda up, x: up * x.cos())
    x = torch.ones(3, dtype=torch.float64, requires_grad=True)
    assert torch.autograd.gradgradcheck(custom.apply, [x], check_batched_grad=True)

    def around_a_graph_break(x):
        torch._dynamo.graph_break()
        return scaling_by(lambda x: 2, lambda x: print(end="") or 2 * x).apply(x)

    torch.compile(around_a_graph_break, backend="eager")(x).sum().backward()
    assert x.grad.tolist() == [2, 2, 2]


@pytest.mark.parametrize("way", [corrected, drop_in])
def test_a_reentrant_checkpoint_that_leaves_no_node_in_the_gradients_graph(way):
    inside, beside = (torch.ones(2, requires_grad=True) for _ in range(2))
    optimizer = SGDHess([inside, beside])
    with pytest.raises(RuntimeError, match="Reentrant"):
        for _ in range(2):
            optimizer.zero_grad()
            data = torch.ones(2, requires_grad=True)
            block = reentrant(lambda x: (x * inside).sin().sum(), data, use_reentrant=True)
            way(optimizer, block + beside.cos().sum())
            optimizer.step()


@pytest.mark.slow
def test_a_function_in_cpp_that_hides_its_backward(tmp_path):
    source = """
    struct Sine : torch::autograd::Function<Sine> {
      static at::Tensor forward(torch::autograd::AutogradContext* ctx, at::Tensor x) {
        ctx->save_for_backward({x});
        return x.sin();
      }
      static torch::autograd::variable_list backward(
          torch::autograd::AutogradContext* ctx, torch::autograd::variable_list grads) {
        return {grads[0].mul(ctx->get_saved_variables()[0].cos()).detach()};
      }
    };
    TORCH_LIBRARY(hidden, m) { m.def("sine", [](at::Tensor x) { return Sine::apply(x); }); }
    """
    headers = "#include <torch/csrc/autograd/custom_function.h>\n#include <torch/library.h>\n"
    options = dict(build_directory=str(tmp_path), is_python_module=False, no_implicit_headers=True)
    load_inline("hidden", headers + source, **options)
    x = torch.ones(2, requires_grad=True)
    with pytest.raises(RuntimeError, match=r"Sine.*outside autograd.*lookahead"):
        SGDHess([x]).correct(torch.ops.hidden.sine(x).square().sum())


@each_way
def test_an_apply_that_was_looked_up_before_the_import_hides_nothing(way):
    apply = functions._TORCHS_APPLY.__get__(None, scaling_by(torch.cos, torch.sin))
    optimizer = SGDHess([x := torch.ones(2, requires_grad=True)])
    with pytest.raises(RuntimeError, match="its curvature"):
        for _ in range(2):
            way(optimizer, apply(x).sum())
            optimizer.step()
