"""Times Hessian-vector products and eigenvalues beside autograd and other libraries, on the CPU.

Run it with `pytest -s bench/test_curvature.py --tasks gpt,resnet20`. A comparison with JAX,
PyHessian or curvlinops is skipped if that library is not installed.
"""

import statistics
import time
from functools import partial
from importlib import import_module
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import pytest
import torch
from gpt import GPT
from steps import TASKS, unfused_attention
from torch import nn
from torch.nn.utils import parameters_to_vector

from sgdhess_fused import Hessian, hvp

ROUNDS, TOP, TOLERANCE = 11, 5, 1e-3


def pytest_generate_tests(metafunc):
    metafunc.parametrize("name", metafunc.config.getoption("tasks").split(","))


@pytest.fixture
def task(name):
    """The model is in evaluation mode, which PyHessian insists on."""
    torch.manual_seed(0)
    task = TASKS[name]()
    if not isinstance(task.model, GPT):
        torch.optim.swa_utils.update_bn([task.inputs], task.model)
    task.model.eval()
    return task


def timed(function):
    start = time.perf_counter()
    result = function()
    return time.perf_counter() - start, result


def compare(title, ours, theirs):
    """Checks that both give the same product, and then lets them take turns."""
    found, expected = (np.concatenate([np.ravel(t) for t in f()]) for f in (ours, theirs))
    assert np.linalg.norm(found - expected) < 1e-3 * np.linalg.norm(expected)
    rounds = [(timed(ours)[0], timed(theirs)[0]) for _ in range(ROUNDS)]
    low, middle, high = statistics.quantiles(a / b for a, b in rounds)
    seconds = statistics.median(a for a, _ in rounds)
    print(f"\n{title}: {middle:.2f} (quartiles {low:.2f} and {high:.2f}), in {seconds:.3f} s")


@pytest.mark.parametrize("mode", ["eval", "train"])
def test_a_further_product(name, task, mode):
    params = list(task.model.train(mode == "train").parameters())
    vectors, hessian = list(map(torch.randn_like, params)), Hessian(task.loss(), params)
    with unfused_attention():
        grads = torch.autograd.grad(task.loss(), params, create_graph=True)
    compare(
        f"{name} in {mode} mode, a further product, to one on autograd's kept graph",
        lambda: hessian @ vectors,
        lambda: torch.autograd.grad(grads, params, vectors, retain_graph=True),
    )


def test_a_single_product(name, task):
    if not isinstance(task.model, GPT):
        pytest.skip("Only the GPT has been written in JAX.")
    pytest.importorskip("jax")
    import jax_gpt

    params = list(task.model.parameters())
    vectors = list(map(torch.randn_like, params))
    compare(
        f"{name}, hvp with its forward pass, to JAX's compiled product",
        lambda: hvp(task.loss(), params, vectors),
        jax_gpt.product(task.model, task.inputs, task.targets, vectors),
    )


class LossOf(nn.Module):
    """The other libraries call criterion(model(inputs), targets), so this returns the loss."""

    def __init__(self, task):
        super().__init__()
        self.model, self.task = task.model, task

    def forward(self, _):
        with unfused_attention():
            return self.task.loss()


class Unchanged(nn.Module):
    reduction = "mean"

    def forward(self, loss, _):
        return loss


def by_pyhessian(library, task):
    data = task.inputs, task.targets
    hessian = library.hessian(LossOf(task), Unchanged(), data, cuda=False)
    values, vectors = hessian.eigenvalues(tol=TOLERANCE, top_n=TOP)
    task.model.zero_grad()
    columns = [parameters_to_vector(p.contiguous() for p in parts) for parts in vectors]
    return torch.tensor(values), torch.stack(columns, 1)


def by_curvlinops(library, task):
    from scipy.sparse.linalg import eigsh

    params, data = list(task.model.parameters()), [(task.inputs, task.targets)]
    hessian = library.HessianLinearOperator(
        LossOf(task), Unchanged(), params, data, check_deterministic=False
    )
    values, vectors = eigsh(hessian.to_scipy(), TOP, which="LA", tol=TOLERANCE)
    return torch.tensor(values).flip(0).float(), torch.tensor(vectors).flip(1).float()


class Run(NamedTuple):
    seconds: float
    residual: float  # the largest ‖Hv − λv‖/|λ|
    values: torch.Tensor


def test_the_top_eigenvalues(name, task):
    params = list(task.model.parameters())

    def run(who, function):
        seconds, (values, vectors) = timed(function)
        errors = Hessian(task.loss(), params) @ vectors - values * vectors
        residual = float((errors.norm(dim=0) / values.abs()).max())
        shown = ", ".join(f"{value:.4g}" for value in values)
        print(f"\n{name}, {who}: {seconds:.1f} s, ‖Hv − λv‖/|λ| ≤ {residual:.1e}, λ = {shown}")
        return Run(seconds, residual, values.sort().values)

    def ours(tolerance):
        return run(
            f"Hessian at {tolerance=:.2g}",
            lambda: Hessian(task.loss(), params).eigenpairs(TOP, tolerance=tolerance),
        )

    def error(other):
        return (other.values / default.values - 1).abs().max()

    default = ours(TOLERANCE)
    assert default.residual < 2 * TOLERANCE
    for library, peer in {"pyhessian": by_pyhessian, "curvlinops": by_curvlinops}.items():
        if not find_spec(library):
            continue
        theirs = run(library, partial(peer, import_module(library), task))
        print(f"{name}, to {library} at equal tolerance: {default.seconds / theirs.seconds:.2f}")
        # Halve the tolerance until the eigenvalues are as accurate as theirs, like the vectors.
        tolerance = min(theirs.residual, 0.1)
        while tolerance > 2 * TOLERANCE and error(loose := ours(tolerance)) > error(theirs):
            tolerance /= 2
        if tolerance > 2 * TOLERANCE:
            print(f"{name}, to {library} at equal accuracy: {loose.seconds / theirs.seconds:.2f}")
