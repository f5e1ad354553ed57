"""The training loop's methods, which the four rules and HessianCorrected share.

corrector.py supplies each step's Hessian correction, and then the subclass applies the update:
base.py for the four rules, corrected.py for the wrapper.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from sgdhess_fused.distributed import wrappers
from sgdhess_fused.hessian.corrected_loss import Correction, check_loss, corrected_loss
from sgdhess_fused.hessian.fsdp.passes import passes_for, raising_on_all_ranks
from sgdhess_fused.optim import options
from sgdhess_fused.optim.corrector import PreparedStep, RuleInputs
from sgdhess_fused.optim.lookahead import _LookaheadMethods
from sgdhess_fused.optim.saving import _SavingMethods
from sgdhess_fused.runtime import devices
from sgdhess_fused.torch_private.optim import disable_dynamo, profiler_range
from sgdhess_fused.update import checks

Products = Iterable[Tensor | None]


class _OptimizerBase(_LookaheadMethods, _SavingMethods):
    """The base of all this package's optimizers."""

    @disable_dynamo
    def correct(self, loss: Tensor, weight: float = 1.0) -> Tensor:
        """Return a loss of the same value whose gradient includes the Hessian correction.

        Call `optimizer.correct(loss).backward()` in place of `loss.backward()`. The gradient is
        then g + weight·c·H·d. Under `torch.no_grad()` this returns `loss` itself.

        Args:
            loss: a tensor of one element.
            weight: a factor of at least 0 on this call's Hessian correction. If only one
                micro-batch in four is corrected, weight=4 keeps the correction unbiased.

        Raises:
            RuntimeError: the exact correction cannot be computed for this loss or these options.
        """

        def build(correction: Correction) -> Tensor:
            passes = passes_for(loss, correction.params, correction.displacements)
            with passes.together(correction.plan):
                return corrected_loss(passes, correction)

        with profiler_range("correct"), raising_on_all_ranks(loss, self._params):
            inputs = self._inputs_to_correct()
            check_loss(loss)
            if not (torch.is_grad_enabled() and loss.requires_grad):
                options.number("weight", weight)
                return loss
            return self._corrector.correct_by(build, weight, inputs, loss)

    def _inputs_to_correct(self) -> RuleInputs:
        inputs = self._inputs()
        if any(group.nesterov for group in inputs.groups):
            raise RuntimeError(
                "correct() does not work with nesterov=True, which needs the gradient without the "
                "Hessian correction. Set nesterov=False, or use lookahead=True instead of "
                "correct(). On a single rank, loss.backward(create_graph=True) also works."
            )
        if inputs.lookahead:
            raise RuntimeError(
                "Both correct() and lookahead=True supply the Hessian correction. Use only one: "
                "lookahead=True needs just a plain loss.backward()."
            )
        return inputs

    def _inputs(self, *, may_put_off_check: bool = False) -> RuleInputs:
        groups, params, state = self.param_groups, self._params(), self._rule_state()
        read, backend = self._options_now(), self._rule_option("backend")
        is_put_off = may_put_off_check and self._update.seems_unedited(groups, state)
        is_planned = is_put_off or self._notice_edits(params)
        rest = self._update.edits, backend, self._in_step, not is_put_off
        return RuleInputs(self.rule, groups, read, params, state, is_planned, *rest)

    def _check_state(self, inputs: RuleInputs) -> None:
        """Finish a check of the plan that `_inputs` has put off, and follow edited groups."""
        if not inputs.is_checked:
            inputs.is_planned = self._notice_edits(inputs.params)
            inputs.edits, inputs.is_checked = self._update.edits, True
        if not inputs.is_planned and not self._watched.is_current(
            inputs.params, lookahead=inputs.lookahead
        ):
            self._watch()

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Reset the gradients, and forget the calls of `correct()` since the last step.

        Args:
            set_to_none: if False, the gradients are filled with zeros instead of set to None.

        To drop a batch after `correct()`, call this rather than the model's `zero_grad()`.
        """
        super().zero_grad(set_to_none)
        self._corrector.clear(d_has_changed=False)
        self._deferred_clip = None

    @disable_dynamo
    def step(  # type: ignore[override]
        self, closure: Callable[[], Any] | None = None, *, hvps: Products | None = None
    ) -> Any:
        """Take one step, and return what `closure` returned. If it fails, nothing has changed.

        A signal such as Ctrl-C is no failure. Once the update has begun, it is completed before
        the signal takes effect, so go on with the next batch instead of calling `step()` again.

        Args:
            closure: computes the loss and its gradients.
            hvps: the Hessian-vector products H·d for `displacements()`, in the same order and
                without any loss scale. None stands for zero.

        Raises:
            RuntimeError: the Hessian correction is missing, was supplied in two modes, or cannot
                be computed exactly, or `.grad` was changed in a way that it cannot follow. If it
                is not finite, the error is a `NonfiniteTermError`.
            ValueError, TypeError: an option, a gradient or `hvps` is invalid.
        """
        try:
            loss = None
            if closure is not None:
                with torch.enable_grad():
                    loss = closure()
            with torch.no_grad():
                self._apply_step(self._prepare_step(hvps))
        except BaseException:
            self._forget_scaler()
            raise
        return loss

    def _prepare_step(self, hvps: Products | None) -> PreparedStep:
        if is_capturing := devices.is_capturing():
            self._check_capturable()
        inputs = self._inputs(may_put_off_check=self._update_checks_inputs and not is_capturing)
        scaler = self._calling_scaler()
        params, may_be_state_init = inputs.params, inputs.may_be_state_init()
        if self._is_in_eval_mode and not may_be_state_init:
            raise RuntimeError(
                "The optimizer is in eval mode, so these gradients were not computed at the "
                "look-ahead weights. Call optimizer.train() before the forward pass."
            )
        if self._corrector.steps == 0:
            wrappers.refuse_zero_redundancy()
        wrappers.check_parameters(params)
        grads = [param.grad for param in params]
        given = None if hvps is None else checks.listed_hvps(hvps, len(params))
        are_as_before = not inputs.is_checked and self._update.has_seen(grads)
        has_graph = not are_as_before and any(g.requires_grad for g in grads if g is not None)
        if not are_as_before or self._corrector.reads_state(inputs, given):
            self._check_state(inputs)
        # The update's own check is faster, but max_correction reads the products before that.
        is_checked_later = self._update_checks_inputs and inputs.max_correction is None
        if has_graph or (given and not is_checked_later):
            products = given or [None] * len(params)
            checks.check_operands(params, grads, products, checks.namer(self.param_groups))
        step = PreparedStep(inputs, grads, has_graph, scaler, may_be_state_init, given)
        return self._corrector.supply(step, bool(self._rule_option("skip_nonfinite")))

    def _end_step(self, step: PreparedStep) -> None:
        """An interrupt can make this run twice, so it must be harmless to repeat."""
        self._corrector.clear(d_has_changed=True)
        step.inputs.end_step()
        self._deferred_clip = None
        if step.has_graph:  # a parameter and its gradient's graph form a reference cycle
            for param in step.inputs.params:
                if param.grad is not None and param.grad.requires_grad:
                    param.grad = param.grad.detach()
