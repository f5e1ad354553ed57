"""Runs every Triton kernel through ttsem, a third party's checker of races and bounds.

ttsem executes the compiler's IR on the CPU. It stops at an access outside a tensor, and at two
programs of a launch that touch one address when either writes it. It does not model the threads
within a program. docs/contributing.md says how to install it and run this script, whose arguments
may name some of the PARTS. It is written for ttsem 0.1.0.
"""

import contextlib
import gc
import itertools
import sys
from unittest import mock

import torch
import triton
import triton.language as tl
from hessian_kernels import assert_matches, in_float64
from triton_steps import CASES, Run, assert_alike, draw
from ttsem import pidraces, sanitize

from sgdhess_fused import HessianCorrected
from sgdhess_fused.hessian.derivatives import (
    activations,
    attention_dropout,
    attention_kernels,
    attention_maths,
    attention_table,
    norms,
    softmax,
)
from sgdhess_fused.hessian.derivatives.formula import Tangents, Wanted
from sgdhess_fused.kernels.update import records
from sgdhess_fused.update import displacement
from sgdhess_fused.update.backends import triton as backend
from sgdhess_fused.update.backends import triton_launch
from sgdhess_fused.update.backends.fused import CHUNK

DTYPES = (torch.float32, torch.bfloat16, torch.float16)


def randn(*shape, dtype):
    """Each has a storage of its own and no larger, as ttsem's bounds are those of the storage."""
    return torch.randn(shape).to(dtype)


def compare(kernel, dtype, *args):
    assert_matches(kernel.run(*args), kernel.formula(*in_float64(args)), dtype)


def attend(dtype, width, has_extras, queries=133, keys=141):
    """Two query heads share a key head, and both lengths end inside a later tile."""
    shapes = [(1, 2, queries, width), *[(1, 1, keys, width)] * 2]
    tensors = [randn(*shape, dtype=dtype) for shape in (*shapes, *shapes, shapes[0])]
    scale = width**-0.5
    if has_extras:
        problem = attention_kernels.problem_of(
            tensors, randn(queries, keys, dtype=dtype), scale, None
        )
        problem = problem._replace(words=attention_dropout._words(*tensors[:2]), dropout_p=0.2)
        compare(attention_dropout.WITH_DROPOUT, dtype, tensors, problem)
    else:
        output = attention_maths.whole_attention(tensors[:3], None, scale, -3)
        operands = [*tensors[:3], None, *tensors[3:6], None]
        compare(attention_kernels.ATTENTION, dtype, operands, output, tensors[6], scale, -3, False)


def check_attention():
    cases = [(torch.bfloat16, 32), (torch.float16, 40), (torch.bfloat16, 128), (torch.float32, 56)]
    for table in attention_table.BY_CAPABILITY.values():
        with mock.patch.object(attention_table, "table_of", return_value=table):
            for (dtype, width), has_extras in itertools.product(cases, [False, True]):
                attend(dtype, width, has_extras)
    # Triton compiles an argument that is 1 as a constant, which its interpreter never does.
    attend(torch.bfloat16, 32, True, queries=1)


def check_rows():
    for dtype, (height, width) in zip(DTYPES, [(37, 70), (3, 8191), (5, 1030)], strict=True):
        x, x_dot, y_grad = (randn(height, width, dtype=dtype) for _ in range(3))
        weight, *dots = (randn(width, dtype=dtype) for _ in range(3))
        start = y_grad, Tangents(x_dot, *dots), Wanted(True, True)
        mean, r = x.float().mean(1), x.float().var(1, correction=0).rsqrt()
        compare(activations.GELU, dtype, *start, x, "none")
        compare(activations.GELU, dtype, *start, x, "tanh")
        compare(activations.SILU, dtype, *start, x)
        compare(norms.LAYER_NORM, dtype, *start, x, weight, mean, r, [width])
        compare(norms.LAYER_NORM, dtype, *start, x, weight, None, r, [width])
        compare(softmax.SOFTMAX, dtype, *start, x.softmax(1), 1)
        compare(softmax.LOG_SOFTMAX, dtype, *start, x.log_softmax(1), 1)
        compare(softmax.LOG_SOFTMAX, dtype, *start, x.log_softmax(1), 1, x, torch.finfo(dtype).eps)
        target, loss_grad = torch.randint(width, [height]), torch.randn(height)
        for tangent, seed in [(None, None), (None, loss_grad), (x_dot, loss_grad)]:
            compare(softmax.CROSS_ENTROPY, dtype, x, tangent, target, seed)


@triton.jit
def with_buffers(buffers, first, numbers, last, KERNEL: tl.constexpr, CONSTANTS: tl.constexpr):
    """ttsem knows only a launch's arguments, so `buffers` are those that the table points to."""
    KERNEL(*first, *[tl.load(number) for number in numbers], *last, *CONSTANTS)


def launcher(kernel, device, programs):
    """In place of `Kernel.launcher`, which goes around the dispatch that ttsem takes over."""

    def launch(table, *arguments, stream):
        if not kernel.constants:
            kernel.function[(programs,)](table, *arguments)
            return
        addresses = set(table.tolist())
        alive = [t for t in gc.get_objects() if type(t) is torch.Tensor and t.numel()]
        buffers = {t.data_ptr(): t for t in alive if t.data_ptr() in addresses}
        # A kernel takes some tensors, then its numbers, and then perhaps more tensors.
        first, numbers, *last = (
            tuple(run) for _, run in itertools.groupby((table, *arguments), torch.is_tensor)
        )
        numbers = tuple(torch.tensor(number, dtype=torch.int32) for number in numbers)
        with_buffers[(programs,)](
            tuple(buffers.values()),
            first,
            numbers,
            sum(last, ()),
            kernel.function,
            kernel.constants,
        )

    return launch


def race_before_the_last_ticket(log, find_race=pidraces.find_race):
    """ttsem does not know that acquire and release put a sweep's last program after all others.

    So what that program does after it draws its ticket is checked for bounds, but not for races.
    The test of the update's machine code checks that the ticket has that ordering.
    """
    tickets = [index for index, access in enumerate(log) if access[1] == "a"]
    return find_race(log[: tickets[-1] + 1] if tickets else log)


@contextlib.contextmanager
def update_through_ttsem():
    with (
        mock.patch.object(triton_launch.Kernel, "launcher", launcher),
        mock.patch.object(backend, "why_unavailable", return_value=None),
        mock.patch.object(pidraces, "find_race", race_before_the_last_ticket),
    ):
        yield


@update_through_ttsem()
def step(case, sizes, dtypes):
    run = Run(case, "triton", sizes, dtypes).step(0, 1)
    assert_alike(run, Run(case, "reference", sizes, dtypes).step(0, 1), 2**-13)


def wrapped_weights(name, dtype):
    """The weights after two look-ahead steps, which run both of HessianCorrected's sweeps."""
    sizes = [CHUNK + 1031, 1, 513]
    params = [weight.requires_grad_() for weight in draw(sizes, [dtype], 0)]
    optimizer = HessianCorrected(torch.optim.SGD(params, 0.1, 0.9), lookahead=True, backend=name)
    for seed in (1, 2):
        for param, grad in zip(params, draw(sizes, [dtype], seed), strict=True):
            param.grad = grad
        optimizer.step()
    return params


@update_through_ttsem()
def check_wrapper():
    for dtype in (*DTYPES, torch.float64):
        torch.testing.assert_close(*(wrapped_weights(n, dtype) for n in ("triton", "reference")))


def check_update():
    dtypes = itertools.cycle([*DTYPES, torch.float64])
    for case in CASES:
        step(case, [CHUNK + 1031, 0, 1, 513], [next(dtypes)])
    for dtype, state in [(torch.float32, torch.bfloat16), (torch.float64, torch.float64)]:
        like = torch.empty(0, dtype=state)
        args = displacement._sample(lambda shape, t: randn(*shape, dtype=t.dtype), like)
        with mock.patch.object(triton_launch.Kernel, "launcher", launcher):
            found = displacement.sweep(*args, "triton", dtype)
        assert_matches(found, displacement._formula(*in_float64(args)), dtype)


def with_results(make):
    """Attention, whose results are made by `make` from their shape and dtype."""

    def result(like, width):
        return make((*like.shape[:3], width), like.dtype)

    with mock.patch.object(attention_kernels, "_token_major", result):
        attend(torch.float16, 32, False)


def with_table(column, change):
    """A step on two tensors, with the second's entry in a column of the table changed."""
    words = backend.Runner.table_words

    def changed(runner, step):
        table = words(runner, step)
        at = runner.columns_at + runner.height * records.Tensor._fields.index(column)
        table[at + 1] = change(table[at], table[at + 1])
        return table

    with mock.patch.object(backend.Runner, "table_words", changed):
        step("single", [100, 100], [torch.float32])


def check_planted_faults():
    def one_head_for_all(shape, dtype):
        return torch.empty(shape[2:], dtype=dtype).expand(shape)

    def a_token_short(shape, dtype):
        return torch.empty(*shape[:2], shape[2] - 1, shape[3], dtype=dtype)

    planted = [
        ("race", lambda: with_results(one_head_for_all)),
        ("oob_write", lambda: with_results(a_token_short)),
        ("race", lambda: with_table("weight", lambda first, second: first)),
        ("oob_read", lambda: with_table("numel", lambda first, second: second + 1)),
    ]
    for kind, run in planted:
        try:
            run()
        except sanitize.KernelFault as found:
            assert found.fault.kind == kind, found
            print(f"Found the planted {kind} on {found.fault.buffer}.")
        else:
            raise AssertionError(f"ttsem missed a planted {kind}.")


PARTS = {
    "planted": check_planted_faults,
    "rows": check_rows,
    "attention": check_attention,
    "update": check_update,
    "wrapper": check_wrapper,
}

if __name__ == "__main__":
    torch.manual_seed(0)
    for part in sys.argv[1:] or PARTS:
        with sanitize.session(cuda_is_cpu=False) as session:
            PARTS[part]()
        assert not session.races_unchecked, "A launch was too large to be checked for races."
        print(f"{part}: passed, in {session.launches} launches", flush=True)
