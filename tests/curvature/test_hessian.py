"""`Hessian` against dense matrices, and its refusals."""

import io
import random

import numpy as np
import pytest
import torch
from gpt import GPT
from memory import peak_bytes
from scipy.sparse.linalg import eigsh
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from training import assert_identical, flat, network

from sgdhess_fused import Hessian, NonfiniteTermError, checkpoint, hvp
from sgdhess_fused.hessian.passes import Passes

ROWS = torch.randn(13, 5, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def loss_of(model, rows):
    return (model(rows[:, :3]) - rows[:, 3:]).square().mean()


def dense(loss, params):
    grads = torch.autograd.grad(loss, params := list(params), create_graph=True)
    elements = torch.cat([grad.flatten() for grad in grads])
    rows = (
        torch.autograd.grad(e, params, retain_graph=True, materialize_grads=True) for e in elements
    )
    return torch.stack([flat(row) for row in rows])


def with_spectrum(values, dtype=torch.float64):
    generator = torch.Generator().manual_seed(0)
    basis = torch.linalg.qr(torch.randn(len(values), len(values), generator=generator).double())[0]
    matrix = (basis * torch.as_tensor(values).double() @ basis.T).to(dtype)
    x = torch.zeros(len(values), dtype=dtype, requires_grad=True)
    return Hessian(x @ matrix @ x / 2, x), matrix


@pytest.fixture(params=["one loss", "uneven batches", "shuffling loader"])
def pair(request):
    model = network()
    matrix, named = dense(loss_of(model, ROWS), model.parameters()), model.named_parameters()
    if request.param == "one loss":
        return Hessian(loss_of(model, ROWS), named), matrix
    if request.param == "uneven batches":
        data = [{"rows": rows} for rows in ROWS.split([5, 0, 8])]
        return Hessian(lambda batch: loss_of(model, batch["rows"]), named, data), matrix
    loader = DataLoader(TensorDataset(ROWS), 7, shuffle=True, generator=torch.Generator())
    return Hessian(lambda batch: loss_of(model, *batch), named, loader), matrix


def test_every_form_of_vector(pair):
    hessian, matrix = pair
    block = torch.randn(len(matrix), 3, dtype=torch.float64)
    torch.testing.assert_close(hessian @ block, matrix @ block)
    torch.testing.assert_close(hessian @ block[:, 0], want := matrix @ block[:, 0])
    parts = hessian.unflatten(block[:, 0])
    torch.testing.assert_close(hessian @ parts, hessian.unflatten(want))
    names = [name for name, _ in network().named_parameters()]
    by_name = hessian @ dict(reversed(list(zip(names, parts, strict=True))))
    torch.testing.assert_close(flat(by_name[name] for name in names), want)


def test_eigenpairs_trace_density_and_scipy(pair):
    hessian, matrix = pair
    spectrum = torch.linalg.eigvalsh(matrix)
    for largest, want in [(True, spectrum.flip(0)), (False, spectrum)]:
        values, vectors = hessian.eigenpairs(3, largest=largest, tolerance=1e-8)
        torch.testing.assert_close(values, want[:3])
        torch.testing.assert_close(matrix @ vectors, vectors * values)
    trace, error = hessian.trace(50)
    variance = 2 * (matrix - matrix.diag().diag()).square().sum() / 50
    assert 0.5 < error / variance.sqrt() < 1.5
    assert abs(trace - matrix.trace()) < 4 * error
    top = spectrum[-1].item()
    nodes, weights = hessian.density(steps=12, samples=9)
    assert (weights.sum().item(), nodes[-1].item()) == pytest.approx((1, top), rel=1e-3)
    assert eigsh(hessian.to_scipy(), 1, which="LA", tol=1e-6)[0] == pytest.approx(top)


@pytest.mark.parametrize(
    "values",
    [
        [22.4, -31.1, *np.linspace(-1, 1, 60)],
        [9, 9, 9, 8, *np.linspace(0, 7, 200)],
        [5] * 30,
        [3, 3, 1, 1, 0, 0, 0],
        [0] * 6,
        [4, 3, 2, 1],
        np.linspace(0, 1, 300),
    ],
    ids=["negative", "repeated", "identity", "exhausted", "zero", "all", "crowded"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_eigenvalues_keep_their_sign_and_their_multiplicity(values, dtype):
    hessian, matrix = with_spectrum(values, dtype)
    found, vectors = hessian.eigenpairs(4)
    want = torch.tensor(sorted(values)[::-1][:4], dtype=dtype)
    torch.testing.assert_close(found, want, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(vectors.T @ vectors, torch.eye(4, dtype=dtype), rtol=0, atol=1e-5)
    allowed = 2e-3 * want.abs().clamp(min=0.01 * max(map(abs, values)))
    assert ((matrix @ vectors - vectors * found).norm(dim=0) <= allowed).all()


def test_the_density_of_a_diagonal_matrix_is_exact():
    x, curvatures = torch.zeros(10, requires_grad=True), torch.tensor([-1.0] * 3 + [2.0] * 7)
    nodes, weights = Hessian(curvatures @ x.square() / 2, x).density(steps=5, samples=1)
    torch.testing.assert_close(
        (nodes, weights), (torch.tensor([-1.0, 2]), torch.tensor([0.3, 0.7]))
    )


def test_it_says_if_it_has_not_converged():
    with pytest.raises(RuntimeError, match="not converged after 10 products"):
        with_spectrum(np.linspace(0, 1, 100))[0].eigenpairs(max_products=10)


def test_products_that_are_not_symmetric_are_refused():
    x, matrix = torch.ones(9, requires_grad=True), torch.ones(9, 9).triu()
    hessian = Hessian(x.square().sum(), x)
    hessian._times = lambda rows: rows @ matrix
    with pytest.raises(RuntimeError, match="not symmetric"):
        hessian.eigenpairs()


def test_memory_does_not_grow_with_the_products():
    x, curvatures = torch.zeros(20_000, requires_grad=True), torch.linspace(0, 1, 20_000)
    hessian = Hessian(curvatures @ x.square() / 2, x)
    few, many = (
        peak_bytes(lambda t=t: hessian.eigenpairs(tolerance=t), x.device) for t in (0.003, 0.0005)
    )
    assert many <= 1.05 * few < 40 * x.nbytes


def test_the_gradient_of_one_loss_is_taken_once(monkeypatch):
    hessian = Hessian(loss_of(model := network(), ROWS), model.parameters())
    monkeypatch.delattr(Passes, "first")
    assert (hessian @ torch.ones(32, 2)).any()


@pytest.mark.parametrize("call", [nn.Module.__call__, checkpoint])
def test_kept_products_through_attention_and_checkpoints(call):
    torch.manual_seed(0)
    model, ids = GPT(2, 8, 2, 6, 5).double(), torch.randint(5, (3, 6))
    hessian = Hessian(model(ids, ids, call), model.parameters())
    for vector in torch.randn(2, hessian.shape[0], dtype=torch.float64):
        want = hvp(model(ids, ids), model.parameters(), hessian.unflatten(vector))
        torch.testing.assert_close(hessian @ vector, flat(want))


def test_dropout_batchnorm_and_augmentation_repeat_and_leave_no_trace():
    model = nn.Sequential(
        nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Dropout(), nn.Linear(5, 2)
    ).double()

    class Noisy:
        def __iter__(self):
            return (rows * random.random() + np.random.rand() for rows in ROWS.split(7))

    before = {name: value.clone() for name, value in model.state_dict().items()}
    hessian = Hessian(lambda rows: loss_of(model, rows), model.parameters(), Noisy())
    vector = torch.randn(hessian.shape[0], dtype=torch.float64)
    first = hessian @ vector
    torch.rand(3), random.random(), np.random.rand()
    generator = torch.get_rng_state()
    with torch.no_grad():
        assert_identical(hessian @ vector, first)
    assert_identical(dict(model.state_dict()), before)
    assert torch.equal(torch.get_rng_state(), generator)
    assert all(param.grad is None for param in model.parameters())


class Changing:
    def __init__(self, *passes):
        self.passes = iter(passes)

    def __iter__(self):
        return iter(next(self.passes))


@pytest.mark.parametrize("second", [[], [ROWS[:7]], [ROWS[7:], ROWS[:7]], [*ROWS.split(7), ROWS]])
def test_another_pass_is_refused_even_if_its_losses_are_the_same(second):
    x = torch.zeros(5, dtype=torch.float64, requires_grad=True)
    hessian = Hessian(lambda rows: (rows @ x).square().mean(), x, Changing(ROWS.split(7), second))
    hessian @ x
    with pytest.raises(RuntimeError, match=r"not the same as in the first pass.*list\(data\)"):
        hessian @ x


def test_new_weights_are_refused_and_an_error_restores_the_generator():
    model = nn.Sequential(network(), nn.Dropout())
    hessian = Hessian(lambda rows: loss_of(model, rows), model.parameters(), [ROWS])
    hessian @ torch.ones(32)
    model[0][0].weight.data *= 2
    generator = torch.manual_seed(5).get_state()
    with pytest.raises(RuntimeError, match="build a new Hessian"):
        hessian @ torch.ones(32)
    assert torch.equal(torch.get_rng_state(), generator)


def test_batches_of_16_bit_weights_are_summed_in_fp32():
    x = torch.ones(1, dtype=torch.bfloat16, requires_grad=True)
    data = [torch.tensor([256.0]).to(x), *[torch.ones(1).to(x)] * 9]
    found = Hessian(lambda batch: (batch * x * x).sum() / 2, x, data) @ torch.ones(1)
    assert found.item() == pytest.approx(26.5)


def test_a_frozen_or_unused_parameter_has_rows_of_zeros():
    x, frozen, unused = torch.ones(1, requires_grad=True), torch.ones(1), torch.ones(1)
    hessian = Hessian((x * frozen).square().sum(), [x, frozen, unused.requires_grad_()])
    assert (hessian @ torch.ones(3)).tolist() == [2, 0, 0]


X = torch.ones(2, 2, requires_grad=True)


@pytest.mark.parametrize(
    ("action", "error", "cause"),
    [
        (lambda: Hessian(torch.sum, X, iter([X])), TypeError, "anew for each product"),
        (lambda: Hessian(torch.sum, X, X), TypeError, r"pass \[batch\]"),
        (lambda: Hessian(torch.sum, X, []), ValueError, "data is empty"),
        (lambda: Hessian(torch.sum, X, DataLoader([])).trace(), ValueError, "data is empty"),
        (lambda: Hessian(torch.sum, X, ["text"]).trace(), ValueError, "number of examples"),
        (lambda: Hessian(torch.sum, X), TypeError, "Call either"),
        (lambda: Hessian(X.sum(), iter([])), ValueError, "params is empty"),
        (lambda: Hessian(X.sum().detach(), X), RuntimeError, "no graph"),
        (lambda: Hessian(torch.cdist(X, X).sum(), X), RuntimeError, "lookahead=True"),
        (lambda: Hessian(X.sum(), X) @ torch.ones(3), ValueError, "size 4"),
        (lambda: Hessian(X.sum(), X) @ [torch.ones(4)], ValueError, r"shape \(2, 2\)"),
        (lambda: Hessian(X.sum(), X) @ {"x": X}, ValueError, "names"),
        (lambda: Hessian(X.sum(), X).eigenpairs(5), ValueError, "at most 4"),
        (lambda: Hessian(X.sum(), X).trace(1), ValueError, "at least 2"),
        (lambda: Hessian((1e3 * X).exp().sum(), X).trace(), NonfiniteTermError, "not finite"),
    ],
)
def test_bad_input(action, error, cause):
    with pytest.raises(error, match=cause):
        action()


@pytest.mark.parametrize("is_terminal", [True, False])
def test_long_work_shows_progress_only_on_a_terminal(is_terminal, monkeypatch):
    clock, screen = iter(range(10**6)), io.StringIO()
    screen.isatty = lambda: is_terminal
    monkeypatch.setattr("sys.stderr", screen)
    monkeypatch.setattr("tqdm.std.time", lambda: next(clock))
    Hessian(X.square().sum(), X).trace(5)
    assert ("5/5" in screen.getvalue()) == is_terminal
