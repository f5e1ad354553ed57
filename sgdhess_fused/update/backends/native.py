"""The native backend, which runs the C++/CUDA extension built from csrc/."""

import os
import struct
from array import array

import torch
from torch import Tensor

from sgdhess_fused.update.atomic import call_once
from sgdhess_fused.update.backends import extension
from sgdhess_fused.update.backends.fused import FORMAT_CODES, FusedRunner
from sgdhess_fused.update.plan import Plan, Step, Sweep
from sgdhess_fused.update.rule import storage_code

STEP_RECORD = struct.Struct("8q2d")  # `Step` in csrc/layout.h
INSTRUCTION_SET = "SGDHESS_FUSED_CPU_ISA"


def instruction_set() -> str:
    return os.environ.get(INSTRUCTION_SET) or extension.load().module.cpu_instruction_sets()[0]


def why_unavailable(device: torch.device) -> str | None:
    built = extension.load()
    if built.problem:
        return built.problem
    if device.type == "cpu":
        if (name := instruction_set()) not in (available := built.module.cpu_instruction_sets()):
            return f"{INSTRUCTION_SET} is {name!r}; unset it or choose from {available}"
        return None
    if device.type != "cuda" or torch.version.hip:
        return "it has kernels for the CPU and for NVIDIA GPUs only"
    if not built.report["cuda"]:
        cause = built.report["no_cuda"]
        return f"it was built without CUDA kernels ({cause}); fix that and reinstall sgdhess_fused"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    with torch.cuda.device(device):
        cause = built.module.why_cuda_unavailable(torch.cuda.current_device())
    if cause:
        return (
            f"its kernels ({built.report['cuda']}) do not run on this GPU ({cause}); reinstall "
            "with a toolkit that the driver supports and this GPU in TORCH_CUDA_ARCH_LIST"
        )
    return None


def write_displacements(
    records: array, factor: Tensor, dtype: torch.dtype, state_dtype: torch.dtype
) -> None:
    work = records, factor.data_ptr(), dtype == torch.float64, storage_code(state_dtype)
    _call("displacements", factor.device, *work)


def sweep_offsets(
    device: torch.device,
    dtype: torch.dtype,
    state_dtype: torch.dtype,
    records: array,
    sums: Tensor,
    sign: int,
) -> None:
    kinds = FORMAT_CODES[dtype, dtype], storage_code(state_dtype)
    _call("offsets", device, records, sums.data_ptr() if sign >= 0 else 0, sign, *kinds)


def _call(name: str, device: torch.device, *work: object) -> None:
    """Call the extension's function of this name for the CPU, or queue it on the current stream."""
    function = getattr(extension.load().module, f"{name}_{device.type}")
    if device.type == "cpu":
        function(*work, instruction_set(), torch.get_num_threads())
        return
    with torch.cuda.device(device):
        function(*work, device.index, torch.cuda.current_stream(device).cuda_stream)


class Runner(FusedRunner):
    def __init__(self, plan: Plan, step: Step) -> None:
        super().__init__(plan, step)
        self.module = extension.load().module
        self.instruction_set = instruction_set() if plan.device.type == "cpu" else None
        if not self.instruction_set:
            size = self.module.cuda_scratch_bytes(self.records)
            self.scratch = torch.zeros(size, dtype=torch.uint8, device=plan.device)

    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        self._launch(self.launched, [sweep], step, inputs, None)

    def check_and_run(
        self, done: dict[int, bool], step: Step, sweeps: list[Sweep], inputs: Tensor, check: tuple
    ) -> None:
        """Check the plan, find the operands and run all sweeps, in one call of the extension.

        `check` comes from `PlanCache.check_for_extension`. `done` gets a value that says whether
        the step was taken. If it was not, nothing has changed.
        """
        self._temporaries = []
        self.bind_groups(step)
        self._launch(done, sweeps, step, inputs, (*check, list(step.grads), list(step.hvps)))

    def _launch(
        self, done: dict, sweeps: list[Sweep], step: Step, inputs: Tensor, unchecked: tuple | None
    ) -> None:
        device, rule, key = self.plan.device, step.rule, int(sweeps[0])
        first = self.plan.scalars.values.data_ptr(), inputs.data_ptr(), rule.kernel
        flags = step.grad_is_corrected, step.lookahead, step.skip_nonfinite
        rest = *flags, storage_code(rule.rounded_dtype), step.max_norm, step.max_grad_norm
        steps = b"".join([STEP_RECORD.pack(*first, sweep, *rest) for sweep in sweeps])
        work = steps, self.groups, self.records, unchecked
        if self.instruction_set:
            where = self.instruction_set, torch.get_num_threads()
            call_once(done, key, self.module.sweep_cpu, *work, *where)
            return
        with torch.cuda.device(device):
            stream = torch.cuda.current_stream(device).cuda_stream
            on_gpu = self.scratch.data_ptr(), device.index, stream
            call_once(done, key, self.module.sweep_cuda, *work, *on_gpu)
