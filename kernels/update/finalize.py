"""The end of a launch. One program runs it, once no other reads the ledger any more."""

import triton.language as tl

from sgdhess_fused.kernels.device_function import helper
from sgdhess_fused.kernels.update.records import (
    ACCUMULATE,
    APPLY,
    MEASURE,
    UPDATE,
    Totals,
    load_group,
    load_row,
    load_signals,
    load_step,
    load_tensor,
    load_totals,
    store_row,
    store_totals,
)
from sgdhess_fused.kernels.update.scalars import advance, committed_row, committed_totals, judge

SUMS_AT_ONCE = tl.constexpr(512)
ROWS_AT_ONCE = tl.constexpr(128)  # one a thread


@helper
def sum_over_chunks(chunk_sums: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    count = tl.num_programs(0).to(tl.int64)
    momentum = tl.full((SUMS_AT_ONCE,), 0, tl.float64)
    gradient = momentum
    start = tl.full((), 0, tl.int64)
    while start < count:
        chunks = start + tl.arange(0, SUMS_AT_ONCE)
        inside = chunks < count
        # Volatile, because other programs wrote these and this one's L1 cache may not know.
        momentum += tl.load(chunk_sums + chunks, mask=inside, other=0, volatile=True)
        gradient += tl.load(chunk_sums + count + chunks, mask=inside, other=0, volatile=True)
        start += SUMS_AT_ONCE
    return tl.sum(momentum), tl.sum(gradient)


@helper
def add_chunk_sums(
    totals: Totals, chunk_sums: tl.tensor, first_launch: tl.tensor, SUMS: tl.constexpr
) -> Totals:
    momentum = tl.where(first_launch, 0, totals.momentum_sum)
    gradient = tl.where(first_launch, 0, totals.gradient_sum)
    if SUMS:
        more_momentum, more_gradient = sum_over_chunks(chunk_sums)
        momentum += more_momentum
        gradient += more_gradient
    return Totals(
        momentum,
        gradient,
        totals.past_squared_norms,
        totals.last_squared_norm,
        totals.skips,
        totals.momentum_norm,
        totals.clip_factor,
    )


@helper
def settle(
    table: tl.tensor,
    ledger: tl.tensor,
    signals_at: tl.tensor,
    chunk_sums: tl.tensor,
    columns: tl.tensor,
    height: tl.tensor,
    begin: tl.tensor,
    end: tl.tensor,
    SWEEP: tl.constexpr,
    SUMS: tl.constexpr,
    RULE: tl.constexpr,
    REAL: tl.constexpr,
) -> None:
    # Loaded anew: holding these through the sweep would cost every program registers.
    step, signals, totals = load_step(table), load_signals(signals_at), load_totals(ledger)
    verdict = judge(step, signals, totals, SWEEP)
    if SWEEP != APPLY and SWEEP != UPDATE:
        totals = add_chunk_sums(totals, chunk_sums, begin == 0, SUMS)

    if SWEEP != ACCUMULATE and SWEEP != MEASURE:
        start = tl.where(verdict.skip, end, begin)
        while start < end:
            positions = start + tl.arange(0, ROWS_AT_ONCE)
            tensors = load_tensor(columns, height, tl.minimum(positions, end - 1))
            rows = load_row(ledger, tensors.row)
            new = advance(step, totals, verdict, load_group(table, tensors.group), rows, RULE, REAL)
            tl.debug_barrier()  # every thread has read the rows
            committed = committed_row(rows, new, tensors.active != 0)
            store_row(ledger, tensors.row, committed, positions < end)
            start += ROWS_AT_ONCE
        if end == height:
            totals = committed_totals(step, signals, totals, verdict, RULE)

    tl.debug_barrier()  # every thread has read the totals, which one of them writes
    store_totals(ledger, totals)
