"""The table as kernels/update/records.py reads it, and its way to the device.

It travels page by page as the arguments of a small kernel, which the driver copies at the launch.
So no host buffer must outlive a step in flight or a CUDA graph, and the stream orders each write
after the sweeps that read the old words.
"""

import itertools
import struct
from array import array
from collections.abc import Callable
from typing import NamedTuple

import torch

from sgdhess_fused.update.backends.table import CHUNK, GROUP_RECORD, WIDTH, Field, Format, Table
from sgdhess_fused.update.plan import Step

HEADER = struct.Struct("4q2d")  # the ticket, which is zero between launches, and `Step`
# By column, with those that can change first, so that a step touches few pages.
VARYING = (Field.GRAD, Field.HVP, Field.WEIGHT)
FIXED = (
    *(Field.MOMENTUM, Field.SECOND, Field.COMPENSATION, Field.NUMEL),
    *(Field.ROW, Field.GROUP, Field.ACTIVE, Field.REPLICAS, Field.POSITION),
)


class Span(NamedTuple):
    """The tensors of one format, which one launch sweeps."""

    format: Format
    begin: int
    end: int
    programs: int
    nesterov: bool  # some of them store their direction


class Layout:
    def __init__(self, table: Table, step: Step, page_words: int) -> None:
        self._table = table
        records = table.records
        self.page_words = page_words
        self.height = len(records) // WIDTH
        self.columns_at = (HEADER.size + len(step.groups) * GROUP_RECORD.size) // 8

        self.spans: list[Span] = []
        first_chunks: list[int] = []
        seconds = records[Field.SECOND :: WIDTH]
        tensors = zip(records[Field.FORMAT :: WIDTH], records[Field.NUMEL :: WIDTH], strict=True)
        for format, members in itertools.groupby(tensors, key=lambda tensor: tensor[0]):
            chunks = (-(-numel // CHUNK) for _, numel in members)
            *starts, total = itertools.accumulate(chunks, initial=0)
            begin, end = len(first_chunks), len(first_chunks) + len(starts)
            first_chunks += starts
            nesterov = not step.rule.always_has_second and any(seconds[begin:end])
            # A launch with no elements still has the device scalars to update.
            self.spans.append(Span(Format(format), begin, end, max(total, 1), nesterov))

        self._fixed = array("q")
        for field in FIXED:
            self._fixed += records[field::WIDTH]
        self._fixed.extend(first_chunks)
        used = self.columns_at + len(VARYING) * self.height + len(self._fixed)
        padding = -used % page_words
        self._fixed.extend([0] * padding)
        self.size = used + padding

    def words(self, step: Step) -> array:
        """The table, which must be bound to `step`."""
        flags = step.grad_is_corrected, step.lookahead, step.skip_nonfinite
        words = array(
            "q", HEADER.pack(0, *flags, step.max_norm, step.max_grad_norm) + self._table.groups
        )
        for field in VARYING:
            words += self._table.records[field::WIDTH]
        return words + self._fixed


class Workspace:
    """The device memory of the sweeps on one stream."""

    def __init__(self, layout: Layout, device: torch.device, stream: int) -> None:
        self.stream = stream
        self.table = torch.empty(layout.size, dtype=torch.int64, device=device)
        programs = max(span.programs for span in layout.spans)
        self.chunk_sums = torch.empty(2 * programs, dtype=torch.float64, device=device)
        self._page_words = layout.page_words
        self._held = array("q")

    def hold(self, words: array, upload: Callable[..., None]) -> None:
        """Queue the pages that differ from what the device will hold by then."""
        if words == self._held:
            return
        held, self._held = self._held, array("q")  # unknown, if an upload raises
        for start in range(0, len(words), self._page_words):
            page = slice(start, start + self._page_words)
            if words[page] != held[page]:
                upload(self.table, start, tuple(words[page]), stream=self.stream)
        self._held = words
