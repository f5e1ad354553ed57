"""Cross-entropy of rows of logits z. With p = softmax(z), a row's gradient is p less 1 at the
target, and its derivative along ż is p∘(ż − p·ż).
"""

from typing import NamedTuple

import torch
from torch import Tensor

from sgdhess_fused.torch_private.autograd import softmax_tangent


class RowResults(NamedTuple):
    loss: Tensor  # each row's, or given ż its derivative
    z_grad: Tensor | None = None  # given the losses' gradient
    z_grad_dot: Tensor | None = None  # given both


def by_rows(
    z: Tensor, z_dot: Tensor | None, target: Tensor, loss_grad: Tensor | None
) -> RowResults:
    dtype, target = torch.promote_types(z.dtype, torch.float32), target[:, None]
    log_p = z.log_softmax(1, dtype=dtype)
    loss = -log_p.gather(1, target)[:, 0]
    if loss_grad is None:
        return RowResults(loss)
    p, loss_grad, z_grad_dot = log_p.exp_(), loss_grad[:, None], None
    if z_dot is not None:
        z_dot = z_dot.to(dtype)
        loss = torch.linalg.vecdot(p, z_dot) - z_dot.gather(1, target)[:, 0]
        z_grad_dot = softmax_tangent(z_dot, p).mul_(loss_grad).to(z.dtype)
    z_grad = p.scatter_add_(1, target, torch.full_like(loss_grad, -1)).mul_(loss_grad)
    return RowResults(loss, z_grad.to(z.dtype), z_grad_dot)
