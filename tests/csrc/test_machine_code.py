"""Compiles the kernels as the build does, and reads the machine code."""

import os
import re
from dataclasses import dataclass
from unittest import mock

import pytest
from cuda_toolkit import SOURCES, altered_sources, disassembler_folder, nvcc_command, run

pytestmark = pytest.mark.slow

# sm_80 is assembled from the same PTX as sm_90.
ARCHITECTURES = [pytest.param("7.5", marks=pytest.mark.thorough), "9.0"]
ARCHITECTURES += ["8.0"] * (os.environ.get("SGDHESS_FUSED_ALL_KERNELS") == "1")
SIZES = {"float": 4, "double": 8, "__nv_bfloat16": 2, "__half": 2, "signed char": 1}
ARITHMETIC = ("FADD", "FMUL", "FFMA", "DADD", "DMUL", "DFMA", "F2F", "MUFU")


@dataclass(frozen=True)
class Kernel:
    element: str
    types: tuple[str, ...]  # of the weights, g and h, the arithmetic and the moments
    registers: int
    stack_bytes: int
    opcodes: list[str]

    def __repr__(self):
        return f"{self.element} {self.types}"

    def positions(self, pattern):
        return [at for at, opcode in enumerate(self.opcodes) if re.match(pattern, opcode)]

    def vectors(self):
        """How many 128-bit loads and stores a thread needs, if every buffer is present."""
        weight, operand, _, state = (SIZES[name] for name in self.types)
        if state <= 2 and self.types[:2] not in [("float",) * 2, ("__nv_bfloat16",) * 2]:
            return 0, 0  # These kernels take one element at a time.
        position = 2 if weight == 2 else 1  # with the compensation
        moments, operands = 2 * (state // weight), 2 * operand // weight
        if self.element == "Gradient":
            return operands, 0
        if self.element == "offset":
            return position + moments, position
        if self.element == "Wrapper":  # It has one operand, and two buffers with the trend.
            operands //= 2
        if self.element == "Adam":
            moments += moments // 2  # the trend
        return position + moments + operands, position + moments


def compile_kernels(sources, architecture, folder):
    with mock.patch.dict(os.environ, TORCH_CUDA_ARCH_LIST=architecture):
        command = nvcc_command(folder / "cmake")
    tools, cubin = disassembler_folder(), folder / "sweep.cubin"
    output = run(*command, "-cubin", sources / "cuda/sweep.cu", "-o", cubin)
    with mock.patch.dict(os.environ, NVDISASM_PATH=str(tools)):
        listing = run(tools / "cuobjdump", "-res-usage", "-sass", cubin)
    usage = dict(re.findall(r"Function (\S+):\n(.*)", listing))

    kernels = []
    for code in listing.split("Function : ")[1:]:
        name = code.split(maxsplit=1)[0]
        if "displacement_kernel" in name:
            assert "STACK:0 " in usage[name], "the sweep for c·d spills"
            is_scalar = re.search("double, (signed|__nv)", run("c++filt", name))
            assert is_scalar or re.search(r"STG\S*\.128", code), name
            assert re.search("bfloat16|char", run("c++filt", name)) or re.search(
                r"LDG\S*\.128", code
            ), name
            continue
        pattern = r"(\w+)(?:Element, |_kernel<)\S*Types<(.*?)>"
        element, types = re.search(pattern, run("c++filt", name)).groups()
        kernels.append(
            Kernel(
                element=element,
                types=tuple(types.split(", ")),
                registers=int(re.search(r"REG:(\d+)", usage[name])[1]),
                stack_bytes=int(re.search(r"STACK:(\d+)", usage[name])[1]),
                opcodes=re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z][\w.]*)", code),
            )
        )
    return kernels, output


def has_narrow_accesses(kernel):
    loads, stores = kernel.vectors()
    found = len(kernel.positions(r"LDG.*\.128")), len(kernel.positions(r"STG.*\.128"))
    return found[0] < loads or found[1] < stores


def waits_between_loads(kernel):
    loads = kernel.positions(r"LDG.*\.128")
    between = kernel.opcodes[loads[0] : loads[-1]] if kernel.vectors()[0] else []
    return any(opcode.startswith((*ARITHMETIC, "BRA")) for opcode in between)


def has_narrow_codes(kernel):
    """A thread's codes are one access of 32 or 64 bits, so only the ragged loop reads bytes."""
    if kernel.types[3] != "signed char" or not kernel.vectors()[0]:
        return False
    width = r"\.64" if kernel.types[0] == "__nv_bfloat16" else ""
    last_vector = kernel.positions(r"STG.*\.128")[-1]
    first_vector = kernel.positions(r"LDG.*\.128")[0]
    loop = kernel.opcodes[max(0, first_vector - 40) : last_vector]
    return not any(re.fullmatch(rf"LDG\.E{width}(\.CONSTANT)?", opcode) for opcode in loop)


def uses_the_stack(kernel):
    return bool(kernel.stack_bytes or kernel.positions("LDL|STL"))


def crowds_out_blocks(kernel):
    """64, 80 and 128 registers leave room for four, three and two blocks."""
    if kernel.types[3] == "signed char":
        return kernel.registers > (80 if kernel.types[0] == "float" else 128)
    if kernel.types[0] == "float" and kernel.element == "Adam":  # This one may have a trend.
        return kernel.registers > 80
    if kernel.types[0] == "float" or kernel.element == "Gradient":
        return kernel.registers > 64
    return kernel.registers > (128 if kernel.element == "Adam" or "double" in kernel.types else 80)


def rounds_to_fp32(kernel):
    """CUDA's fp64 cube root narrows once, for the logarithm that gives its first guess."""
    return len(kernel.positions(r"F2F\.F32\.F64")) > len(kernel.positions(r"MUFU\.LG2"))


@pytest.fixture(scope="module", params=ARCHITECTURES)
def kernels(request, tmp_path_factory):
    compiled, output = compile_kernels(SOURCES, request.param, tmp_path_factory.mktemp("cubin"))
    assert "warning" not in output
    assert len({repr(kernel) for kernel in compiled}) == 2 * 18 + 2 + 4 + 12 + 12
    return compiled


@pytest.mark.parametrize(
    "fault",
    [has_narrow_accesses, has_narrow_codes, waits_between_loads, uses_the_stack, crowds_out_blocks],
)
def test_no_kernel(kernels, fault):
    assert list(filter(fault, kernels)) == []


def test_fp64_kernels_keep_their_scalars_in_fp64(kernels):
    assert [k for k in kernels if set(k.types) == {"double"} and rounds_to_fp32(k)] == []
    assert all(rounds_to_fp32(k) for k in kernels if set(k.types) == {"float"})


@pytest.mark.thorough
def test_planted_narrow_accesses_spills_and_fp32_scalars_are_noticed(tmp_path):
    edits = [
        ("cuda/vector.cuh", "kVectorSize, true>", "kVectorSize, false>"),
        ("cuda/kernel.cuh", "(kThreads, resident_blocks<Element, T>())", "(kThreads, 8)"),
        ("scalars.h", "= Real(momentum_coef)", "= float(momentum_coef)"),
    ]
    kernels, _ = compile_kernels(altered_sources(tmp_path, edits, "f64"), "9.0", tmp_path)
    mixing = [
        k for k in kernels if set(k.types) == {"double"} and k.element in ("Momentum", "Adam")
    ]
    assert len(mixing) == 2
    for fault in (has_narrow_accesses, uses_the_stack, rounds_to_fp32):
        assert all(map(fault, mixing)), fault


@pytest.mark.thorough
def test_a_planted_copy_of_the_table_is_noticed(tmp_path):
    # Writing to an argument is one way to make each thread keep its own.
    edits = [
        ("cuda/kernel.cuh", "const Launch __grid_constant__ launch", "Launch launch"),
        (
            "cuda/kernel.cuh",
            "  const bool has_chunk",
            "  launch.tensors[threadIdx.x].row = 0;\n  const bool has_chunk",
        ),
    ]
    kernels, _ = compile_kernels(altered_sources(tmp_path, edits, "f32"), "9.0", tmp_path)
    assert all(kernel.stack_bytes > 30_000 for kernel in kernels if kernel.element != "offset")
