"""The Triton backend, which runs kernels/update/. It needs no nvcc, and it also runs on ROCm.

The records reach the device as a table that is sent page by page, in the arguments of a small
kernel. The driver copies arguments at the launch, so no host buffer has to outlive a step or a
CUDA graph, and the stream orders each upload after the sweeps that read the old page.
"""

import functools
import itertools
import struct
from array import array
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.runtime import devices
from sgdhess_fused.update.atomic import call_once, signals_held
from sgdhess_fused.update.backends import fused
from sgdhess_fused.update.backends.fused import CHUNK, WIDTH, Field, Format
from sgdhess_fused.update.plan import Plan, Step, Sweep

HEADER = struct.Struct("4q2d")  # the ticket counter and `Step` of kernels/update/records.py
# The table has a column for each field. Those that can change come first, to touch few pages.
VARYING = (Field.GRAD, Field.HVP, Field.WEIGHT)
FIXED = tuple(field for field in Field if field not in (*VARYING, Field.FORMAT))
why_unavailable = devices.why_triton_unavailable


class Span(NamedTuple):
    """The records of one format, which one launch sweeps."""

    format: Format
    begin: int
    end: int
    programs: int
    has_extra: bool  # whether any of them has a trend, or a buffer for Nesterov's direction


class Workspace:
    """The device memory that the sweeps on one stream use."""

    def __init__(self, device: torch.device, stream: int, table_words: int, programs: int) -> None:
        self.stream, self._uploaded = stream, array("q")
        self.table = torch.empty(table_words, dtype=torch.int64, device=device)
        self.chunk_sums = torch.empty(2 * programs, dtype=torch.float64, device=device)

    def upload(self, words: array, page_words: int, launch: Callable[..., None]) -> None:
        """Queue an upload of each page that differs from what was queued last."""
        if words == self._uploaded:
            return
        old, self._uploaded = self._uploaded, array("q")  # If a launch raises, trust no page.
        for start in range(0, len(words), page_words):
            page = slice(start, start + page_words)
            if words[page] != old[page]:
                launch(self.table, start, tuple(words[page]), stream=self.stream)
        self._uploaded = words


class Runner(fused.FusedRunner):
    def __init__(self, plan: Plan, step: Step) -> None:
        from sgdhess_fused.update.backends import triton_launch  # This imports Triton.

        super().__init__(plan, step)
        self._kernels, records = triton_launch, self.records
        self.height = len(records) // WIDTH
        self.columns_at = (HEADER.size + len(step.groups) * fused.GROUP_RECORD.size) // 8
        self._fixed = array("q", itertools.chain(*(records[field::WIDTH] for field in FIXED)))
        self._spans: list[Span] = []
        extra = Field.TREND if step.rule.offers_extrapolation else Field.SECOND
        numels, extras, end = records[Field.NUMEL :: WIDTH], records[extra::WIDTH], 0
        for code, members in itertools.groupby(records[Field.FORMAT :: WIDTH]):
            begin, end = end, end + len(list(members))
            *first_chunks, chunks = _first_chunks(numels[begin:end])
            self._fixed.extend(first_chunks)
            has_extra = any(extras[begin:end])
            # A launch with no elements still needs one program, to update the device scalars.
            self._spans.append(Span(list(Format)[code], begin, end, max(chunks, 1), has_extra))
        self._fixed.extend([0] * self.height)  # The kernels add up the checksums here.
        used = self.columns_at + len(VARYING) * self.height + len(self._fixed)
        self._fixed.extend([0] * (-used % triton_launch.SIZES.page_words))

        self._upload = triton_launch.upload().launcher(plan.device, 1)
        self._launchers: dict[Sweep, list[Callable[..., None]]] = {}
        self._kept: Workspace | None = None
        if step.inputs.may_be_state_init is not None:
            # The next step takes other sweeps, and a CUDA graph may be capturing by then.
            later = step._replace(inputs=step.inputs._replace(may_be_state_init=None))
            self._compile(step, later.sweeps(plan))

    def bind(self, step: Step, sweeps: list[Sweep]) -> None:
        super().bind(step, sweeps)
        with _on(self.device):
            self._compile(step, sweeps)
            words = self.table_words(step)
            self._workspace = self._choose_workspace(len(words))
            self._workspace.upload(words, self._kernels.SIZES.page_words, self._upload)

    def _compile(self, step: Step, sweeps: list[Sweep]) -> None:
        """Load the kernels of all `sweeps` before any runs, so a failure leaves no half step."""
        rule = step.rule
        for sweep in sweeps:
            if sweep not in self._launchers:
                self._launchers[sweep] = [
                    self._kernels.sweep(
                        sweep, rule.kernel, span.format, span.has_extra, rule.rounded_dtype
                    ).launcher(self.device, span.programs)
                    for span in self._spans
                ]

    def table_words(self, step: Step) -> array:
        flags = step.grad_is_corrected, step.lookahead, step.skip_nonfinite
        words = array("q", HEADER.pack(0, *flags, step.max_norm, step.max_grad_norm) + self.groups)
        for field in VARYING:
            words += self.records[field::WIDTH]
        return words + self._fixed

    def _choose_workspace(self, table_words: int) -> Workspace:
        stream, is_capturing = _current_stream(self.device)
        # The allocator protects freed memory only on the stream that it was allocated on.
        if not is_capturing and self._kept is not None and self._kept.stream == stream:
            return self._kept
        programs = max(span.programs for span in self._spans)
        workspace = Workspace(self.device, stream, table_words, programs)
        # A CUDA graph gets a workspace from its own pool and refills it at every replay, so it
        # depends neither on this runner nor on eager steps in between.
        if not is_capturing:
            self._kept = workspace
        return workspace

    def sweep(self, sweep: Sweep, step: Step, inputs: Tensor) -> None:
        workspace = self._workspace
        buffers = workspace.table, self.plan.scalars.values, inputs, workspace.chunk_sums
        # Triton launches from Python, so after an interrupt we could not tell if the kernel ran.
        with _on(self.device), nullcontext() if sweep in fused.READ_ONLY else signals_held():
            for span, launch in zip(self._spans, self._launchers[sweep], strict=True):
                on_stream = functools.partial(launch, stream=workspace.stream)
                arguments = *buffers, self.columns_at, self.height, span.begin, span.end
                call_once(self.launched, (int(sweep), span.begin), on_stream, *arguments)


def write_displacements(
    records: array, factor: Tensor, dtype: torch.dtype, state_dtype: torch.dtype
) -> None:
    from sgdhess_fused.update.backends import triton_launch  # This imports Triton.

    _sweep_records(triton_launch.displacement(dtype, state_dtype), factor.device, records, factor)


def sweep_offsets(
    device: torch.device,
    dtype: torch.dtype,
    state_dtype: torch.dtype,
    records: array,
    sums: Tensor,
    sign: int,
) -> None:
    from sgdhess_fused.update.backends import triton_launch  # This imports Triton.

    _sweep_records(triton_launch.offset(dtype, state_dtype), device, records, sums, sign)


def _sweep_records(kernel: Any, device: torch.device, records: array, *arguments: Any) -> None:
    """Launch a kernel on records of seven words, the last of which is the number of elements."""
    from sgdhess_fused.update.backends import triton_launch  # This imports Triton.

    page_words = triton_launch.SIZES.page_words
    *first_chunks, programs = _first_chunks(records[6::7])
    if not programs:
        return
    words = array("q", first_chunks) + records
    words.extend([0] * (-len(words) % page_words))
    workspace = Workspace(device, _current_stream(device)[0], len(words), 0)
    launch = kernel.launcher(device, programs)
    with _on(device):
        workspace.upload(words, page_words, triton_launch.upload().launcher(device, 1))
        launch(workspace.table, len(first_chunks), *arguments, stream=workspace.stream)


def _first_chunks(numels: Iterable[int]) -> Iterable[int]:
    """Yield the index of each tensor's first chunk, and then the total number of chunks."""
    return itertools.accumulate((-(-numel // CHUNK) for numel in numels), initial=0)


def _on(device: torch.device) -> AbstractContextManager[object]:
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()


def _current_stream(device: torch.device) -> tuple[int, bool]:
    """Return the current stream's handle, and whether a CUDA graph is capturing it."""
    if device.type == "cpu":
        return 0, False
    return torch.cuda.current_stream(device).cuda_stream, devices.is_capturing()
