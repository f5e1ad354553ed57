"""conftest.py keeps TF32 out of every test."""

import os
import subprocess
import sys

import pytest
import torch
from torch import backends
from torch.nn import functional

SWITCHES = {
    "matmul.allow_tf32": (backends.cuda.matmul, "allow_tf32", True),
    "cudnn.allow_tf32": (backends.cudnn, "allow_tf32", True),
    "matmul.fp32_precision": (backends.cuda.matmul, "fp32_precision", "tf32"),
    "conv.fp32_precision": (backends.cudnn.conv, "fp32_precision", "tf32"),
    "cudnn.fp32_precision": (backends.cudnn, "fp32_precision", "tf32"),
    "fp32_precision": (backends, "fp32_precision", "tf32"),
}


def uses_tf32():
    operators = backends.cuda.matmul, backends.cudnn.conv, backends.cudnn.rnn
    return any(operator.fp32_precision == "tf32" for operator in operators)


def assert_off():
    assert not uses_tf32()
    # These raise if the older switches disagree with the newer.
    assert not backends.cudnn.allow_tf32
    assert not backends.cuda.matmul.allow_tf32
    assert torch.get_float32_matmul_precision() == "highest"


@pytest.mark.parametrize("switch", [*SWITCHES, None])
def test_it_is_off_whatever_the_last_test_left_on(switch):
    assert_off()
    if switch:
        setattr(*SWITCHES[switch])
        assert uses_tf32()


def worst_error(place):
    """Of a product and a convolution in fp32. Under TF32 it is about 3e-4."""
    generator, errors = torch.Generator().manual_seed(0), []
    for layer, shapes in (
        (functional.linear, [(256, 256)] * 2),
        (functional.conv2d, [(8, 64, 16, 16), (64, 64, 3, 3)]),
    ):
        operands = [torch.randn(shape, generator=generator) for shape in shapes]
        exact = layer(*(operand.double() for operand in operands))
        got = layer(*(operand.to(place) for operand in operands)).cpu()
        errors.append(((got - exact).norm() / exact.norm()).item())
    return max(errors)


@pytest.mark.slow
@pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_fp32_keeps_its_bits_here_and_in_a_subprocess(place):
    assert worst_error(place) < 3e-5
    done = subprocess.run([sys.executable, __file__, place], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    override, error = done.stdout.split()
    assert override == "0"
    assert float(error) < 3e-5


if __name__ == "__main__":
    print(os.environ.get("NVIDIA_TF32_OVERRIDE"), worst_error(sys.argv[1]))
