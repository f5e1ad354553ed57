"""The Triton kernels of kernels/update/: no nvcc needed, and the only fused path on ROCm."""

import functools
import os
import shutil
import sysconfig
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

import torch
from torch import Tensor

from sgdhess_fused import devices
from sgdhess_fused.update.atomic import call_once, signals_held
from sgdhess_fused.update.backends.fused import FusedRunner, Sweep, sweeps_of
from sgdhess_fused.update.backends.triton_table import Layout, Workspace
from sgdhess_fused.update.plan import Plan, Step

LEAST_VERSION = (3, 6)
LEAST_CAPABILITY = (8, 0)


def why_unavailable(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it has kernels for NVIDIA and AMD GPUs only"
    try:
        import triton
        import triton.language as tl
    except ImportError as error:
        return f"Triton does not import ({error}); torch's CUDA and ROCm builds for Linux bring it"
    if tuple(map(int, triton.__version__.split(".")[:2])) < LEAST_VERSION:
        return f"it needs Triton 3.6 or later, and this is {triton.__version__}"

    # Triton's own library functions took one form or the other when they were imported.
    interpreted = not isinstance(tl.sum, triton.JITFunction)
    if interpreted != triton.knobs.runtime.interpret:
        return (
            "TRITON_INTERPRET changed after Triton was imported, which building any torch "
            "optimizer does; set it before Python starts"
        )
    if device.type == "cpu":
        return None if interpreted else "CPU tensors need Triton's interpreter (TRITON_INTERPRET=1)"
    if not torch.cuda.is_available():
        return "torch finds no GPU"
    if interpreted:
        return "Triton's interpreter cannot follow GPU addresses; unset TRITON_INTERPRET"
    return _why_gpu_unavailable(
        torch.cuda.current_device() if device.index is None else device.index
    )


@functools.cache
def _why_gpu_unavailable(index: int) -> str | None:
    from triton.runtime import driver

    if not torch.version.hip and torch.cuda.get_device_capability(index) < LEAST_CAPABILITY:
        name = torch.cuda.get_device_name(index)
        return f"Triton needs compute capability 8.0 or later, which the {name} lacks"
    try:
        with torch.cuda.device(index):
            driver.active.get_current_target()  # builds Triton's launcher
    except Exception as error:
        return _why_toolchain_unavailable() or f"Triton cannot reach the GPU's driver ({error})"
    return None


def _why_toolchain_unavailable() -> str | None:
    compilers = [os.environ["CC"]] if "CC" in os.environ else ["gcc", "clang"]
    if not any(map(shutil.which, compilers)):
        return f"Triton needs a C compiler for its launcher and finds no {' or '.join(compilers)}"
    if not Path(sysconfig.get_path("include"), "Python.h").is_file():
        return "Triton needs Python.h for its launcher; install Python's headers (python3-dev)"
    return None


class Runner(FusedRunner):
    def __init__(self, plan: Plan, step: Step) -> None:
        from sgdhess_fused.update.backends import triton_launch  # imports Triton

        super().__init__(plan, step)
        self._kernels = triton_launch
        self._layout = Layout(self.table, step, triton_launch.SIZES.page_words)
        self._upload = triton_launch.upload().launcher(plan.device, 1)
        self._launchers: dict[Sweep, list[Callable[..., None]]] = {}
        self._kept: Workspace | None = None
        self._compile(step)
        if step.inputs.may_be_state_init is not None:
            # The next step takes other sweeps, perhaps while a graph captures it.
            self._compile(step._replace(inputs=step.inputs._replace(may_be_state_init=None)))

    def bind(self, step: Step) -> None:
        super().bind(step)
        with self._on_device():
            self._compile(step)
            self._workspace = self._choose_workspace()
            self._workspace.hold(self._layout.words(step), self._upload)

    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        layout, workspace = self._layout, self._workspace
        buffers = workspace.table, self.plan.scalars.values, inputs, workspace.chunk_sums
        shape = layout.columns_at, layout.height
        # Triton launches from Python, where an interrupt would not tell whether the kernel ran.
        with self._on_device(), nullcontext() if sweep is Sweep.MEASURE else signals_held():
            for span, launch in zip(layout.spans, self._launchers[sweep], strict=True):
                on_stream = functools.partial(launch, stream=workspace.stream)
                arguments = *buffers, *shape, span.begin, span.end
                call_once(self.launched, (int(sweep), span.begin), on_stream, *arguments)

    def _on_device(self) -> AbstractContextManager[object]:
        device = self.plan.device
        return torch.cuda.device(device) if device.type == "cuda" else nullcontext()

    def _compile(self, step: Step) -> None:
        """Load all of the step's kernels before any runs, so that a failure leaves no half step."""
        kernel = step.rule.kernel
        for sweep in sweeps_of(step, self.plan):
            if sweep is not None and sweep not in self._launchers:
                self._launchers[sweep] = [
                    self._kernels.sweep(sweep, kernel, span.format, span.nesterov).launcher(
                        self.plan.device, span.programs
                    )
                    for span in self._layout.spans
                ]

    def _choose_workspace(self) -> Workspace:
        device = self.plan.device
        stream, capturing = _current_stream(device)
        if capturing:
            # It comes from the graph's own pool and each replay fills it, so it depends neither
            # on this runner's life nor on the eager steps in between.
            return Workspace(self._layout, device, stream)
        # The allocator guards freed memory only on the stream that it was allocated on.
        if self._kept is None or self._kept.stream != stream:
            self._kept = Workspace(self._layout, device, stream)
        return self._kept


def _current_stream(device: torch.device) -> tuple[int, bool]:
    """Its handle, and whether a CUDA graph is capturing it."""
    if device.type == "cpu":
        return 0, False
    return torch.cuda.current_stream(device).cuda_stream, devices.is_capturing()
