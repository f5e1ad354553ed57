"""The simulation can fail: each fault here is planted in a copy of the real source."""

import functools
import re

import pytest
from cuda_simulator import BACKWARD, FORWARD, Builder, Fault, Schedule, Simulator
from cuda_toolkit import SOURCES, altered_sources
from simulated_run import Twins, posing_as_cuda

from sgdhess_fused import AdaptiveSGDHess, SGDHess

pytestmark = [pytest.mark.slow, pytest.mark.thorough]

KERNEL = "cuda/kernel.cuh"


def without_each(call):
    """One edit for every use of `call` in the kernel, so that a new one is checked too."""
    text = (SOURCES / KERNEL).read_text(encoding="utf-8")
    uses = list(re.finditer(rf"{call}\(\);(.*\n.*)", text))
    assert uses
    return [
        pytest.param((KERNEL, use[0], ";" + use[1]), id=f"{call}-{number}")
        for number, use in enumerate(uses)
    ]


@pytest.fixture(scope="module")
def builder(tmp_path_factory):
    return functools.cache(lambda name: Builder(name, tmp_path_factory.mktemp(name)))


@pytest.fixture
def simulate(builder, tmp_path):
    def run(sanitizer, *edits):
        sources = altered_sources(tmp_path, edits, only_format="f32")
        executable = builder(sanitizer).build(sources, tmp_path)
        with Simulator(executable) as simulator, posing_as_cuda(simulator):
            for offset, simulator.schedule in enumerate(
                [Schedule(False, FORWARD), Schedule(True, BACKWARD)]
            ):
                Twins(AdaptiveSGDHess, {}, lengths=(1029, 3, 64), offset=offset).step()
                Twins(SGDHess, dict(lookahead=True), lengths=(1029, 3), offset=offset).step()

    return run


@pytest.mark.parametrize("sanitizer", ["address", "thread"])
def test_an_unaltered_copy_passes(simulate, sanitizer):
    simulate(sanitizer)


def test_an_overrun_is_caught(simulate):
    with pytest.raises(Fault, match=r"heap-buffer-overflow.*\nWRITE of size 4"):
        simulate("address", ("cuda/vector.cuh", "if (i < count) base", "if (i <= count) base"))


def test_a_misaligned_vector_is_caught(simulate):
    with pytest.raises(Fault, match="misaligned address"):
        simulate("address", ("cuda/vector.cuh", "= aligned ?", "= true ?"))


def test_a_checksum_that_takes_in_the_padding_is_caught(simulate):
    with pytest.raises(AssertionError):
        simulate("address", ("cuda/vector.cuh", "if (i < io.count) terms", "terms"))


@pytest.mark.parametrize("edit", [*without_each("__syncthreads"), *without_each("__threadfence")])
def test_a_missing_barrier_or_fence_is_caught(simulate, edit):
    with pytest.raises(Fault, match="data race"):
        simulate("thread", edit)
