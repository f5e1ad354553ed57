"""torch's own sample inputs for its operators and modules: each is exact, or clearly refused.

SGDHESS_FUSED_ALL_SAMPLES=1 takes every sample in every way. `-s` shows the counts.
"""

import functools
import os
from collections import Counter

import pytest
import torch
from hvp_oracles import curved
from torch.utils._pytree import tree_leaves, tree_map_only
from verdicts import corrected, drop_in, verdict, with_penalty

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
ALL_SAMPLES = os.environ.get("SGDHESS_FUSED_ALL_SAMPLES") == "1"


@pytest.fixture(autouse=True)
def flags_stay_free(monkeypatch):
    """Importing the samples would lock torch.backends' flags for every later test."""
    monkeypatch.setattr(torch.backends, "disable_global_flags", lambda: None)


def some(samples, count):
    samples = list(samples)
    if ALL_SAMPLES or len(samples) <= count:
        return samples
    return [samples[(2 * i + 1) * len(samples) // (2 * count)] for i in range(count)]


def problem(function, args, kwargs, weights=()):
    """A loss of all that `function` returns, and the tensors that it can be differentiated in."""
    leaves = {}

    def from_leaf(tensor):
        """A copy, as some operators write to an argument. The leaf leaves out ±∞ and NaN."""
        is_dense = tensor.layout == torch.strided and not tensor.is_nested
        if not tensor.requires_grad or tensor.dtype != torch.float64 or not is_dense:
            return tensor.detach().clone()
        finite = tensor.detach().where(tensor.isfinite(), 0)
        leaf = leaves.setdefault(id(tensor), finite.requires_grad_())
        return leaf + (tensor - leaf).detach().where(~tensor.isfinite(), 0)

    tree_map_only(torch.Tensor, from_leaf, (args, kwargs))

    def loss_fn():
        copied, named = tree_map_only(torch.Tensor, from_leaf, (args, kwargs))
        outputs = tree_leaves(function(*copied, **named))
        outputs = [t.to_dense() for t in outputs if torch.is_tensor(t) and t.requires_grad]
        outputs = [torch.stack([t.real, t.imag]) if t.is_complex() else t for t in outputs]
        return sum(curved(t.where(t.isfinite(), 0)) for t in outputs)

    return loss_fn, [p for p in (*leaves.values(), *weights) if p.numel()]


def operator_problems(count):
    from torch.testing._internal.common_methods_invocations import op_db

    for op in op_db:
        if op.supports_autograd and torch.float64 in op.supported_backward_dtypes("cpu"):
            torch.manual_seed(0)
            for sample in some(op.sample_inputs("cpu", torch.float64, requires_grad=True), count):
                # The wrapper keeps an input in the operator's domain: symmetric, say.
                function = functools.partial(op.gradcheck_wrapper, op.op)
                yield op.full_name, problem(function, (sample.input, *sample.args), sample.kwargs)


def module_problems(count):
    from torch.testing._internal.common_modules import module_db

    for info in module_db:
        for training in (True, False) if info.train_and_eval_differ else (True,):
            torch.manual_seed(0)
            options = dict(device="cpu", dtype=torch.float64, requires_grad=True, training=training)
            for sample in some(info.module_inputs_func(info, **options), count):
                made, given = sample.constructor_input, sample.forward_input
                module = info.module_cls(*made.args, **made.kwargs).double().train(training)
                if any(map(torch.nn.parameter.is_lazy, module.parameters())):
                    module(*given.args, **given.kwargs)
                yield info.name, problem(module, given.args, given.kwargs, module.parameters())


@pytest.mark.parametrize(
    ("problems", "has_penalty"),
    [
        (operator_problems, False),
        (module_problems, False),
        (module_problems, True),
        *[(operator_problems, True)] * ALL_SAMPLES,
    ],
)
@pytest.mark.parametrize("way", [corrected, drop_in] if ALL_SAMPLES else [corrected])
def test_exact_or_refused(problems, way, has_penalty):
    counts, failures = Counter(), {}
    for name, (loss_fn, params) in problems(1 if has_penalty else 2):
        found = verdict(way, with_penalty(loss_fn, params) if has_penalty else loss_fn, params)
        counts[found if found.startswith("skipped") else found.split(":")[0]] += 1
        if found.startswith(("wrong", "unclear")):
            failures[name] = found
    print(dict(counts))
    assert not failures, "\n".join(f"{name}: {found}" for name, found in failures.items())
    assert counts["exact"] > 0.6 * counts.total()
