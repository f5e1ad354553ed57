"""HessianCorrected's update, which runs around the steps of other optimizers."""

from collections.abc import Sequence, Set
from functools import partial
from typing import NamedTuple

from torch import Tensor

from sgdhess_fused.distributed.dtensor import PLAIN_TYPES
from sgdhess_fused.torch_private.optim import foreach_copies
from sgdhess_fused.update import offsets
from sgdhess_fused.update.atomic import Write
from sgdhess_fused.update.fused_update import FusedUpdate
from sgdhess_fused.update.plan import DeviceInputs, Operands, Step, Sweep
from sgdhess_fused.update.plan_cache import Groups
from sgdhess_fused.update.rule import GroupOptions, State


class Part(NamedTuple):
    """One wrapped optimizer, or several whose steps are recorded together."""

    positions: range  # its parameters' indices among all of the wrapper's
    take_step: Write
    note_finished: Write  # is called once its step has been recorded, and can no longer be undone


class TrackedUpdate(FusedUpdate):
    """Tracks d in the rule's momentum, and never runs the rule's maths."""

    _edits_without_offset: int | None = None  # `edits` after the last step, if it added no offset

    def around(
        self,
        parts: Sequence[Part],
        groups: Groups,
        state: State,
        is_planned: bool,
        options: Sequence[GroupOptions],
        lookahead: bool,
    ) -> None:
        """Move to the iterate. Then step each part, record its d, and add its push and new offset.

        Only one part's weights are copied at a time. So if anything raises, the parts that have
        finished keep their step, and the weights and the state of the others are put back.
        """
        params = [param for group in groups for param in group["params"]]
        has_new = any(p.grad is not None and not state.get(p) for p in params)
        waiting = {
            i: p.detach()
            for part in parts
            for i in part.positions
            if (p := params[i]).grad is not None or (p.requires_grad and state.get(p))
        }
        watched = frozenset(i for i in waiting if params[i].grad is None)
        coefs = [lookahead * float(self._rule.correction_coef(each, {})) for each in options]
        # The backends compute c as correction × momentum_coef / grad_coef.
        options = [
            each._replace(correction=coef, momentum_coef=1.0, grad_coef=1.0)
            for each, coef in zip(options, coefs, strict=True)
        ]
        hvps, inputs = [None] * len(params), DeviceInputs()
        step = Step(self._rule, options, (), hvps, inputs, lookahead=True, watched=watched)
        earlier: dict[int, Tensor] = {}
        at_iterate: set[int] = set()

        def run(
            sweep: Sweep, operands: dict[int, Tensor], part: range, is_planned: bool, then: Write
        ) -> None:
            grads: Operands = list(map(operands.get, range(len(params))))
            this = step._replace(wrapper_sweep=sweep, grads=grads, part=part)
            self.run(this, groups, state, is_planned, then)

        def finish(part: Part) -> None:
            part.note_finished()
            at_iterate.difference_update(part.positions)
            earlier.clear()

        had_no_offset = self._edits_without_offset == self.edits
        self._edits_without_offset = None
        try:
            # This also creates missing state, which can fail, before another optimizer steps.
            if has_new or not (had_no_offset and is_planned):
                moved = partial(at_iterate.update, waiting)
                run(Sweep.TO_ITERATE, waiting, range(len(params)), is_planned, moved)
            for part in parts:
                earlier.update(_copies(params, waiting.keys() & part.positions))
                part.take_step()
                # The other optimizer may have replaced a parameter's `.data`.
                is_planned = self.notice_edits(groups, params, state)
                run(Sweep.RECORD_STEP, earlier, part.positions, is_planned, partial(finish, part))
        except BaseException:
            for position, old in earlier.items():
                params[position].copy_(old)
            offsets.add_offsets(self._rule, state, [params[i] for i in sorted(at_iterate)])
            raise
        self._stepped = [params[position] for position in waiting]
        self._edits_without_offset = None if any(coefs) else self.edits


def _copies(params: Sequence[Tensor], positions: Set[int]) -> dict[int, Tensor]:
    weights = [params[position].detach() for position in positions]
    is_plain = weights and PLAIN_TYPES.issuperset(map(type, weights))
    copies = foreach_copies(weights) if is_plain else [weight.clone() for weight in weights]
    return dict(zip(positions, copies, strict=True))
