"""Prints the distinct weights after one Triton step from zero. Autotuning would take several."""

import torch

from sgdhess_fused import SGDHess

if __name__ == "__main__":
    param = torch.zeros(100_000, device="cuda", requires_grad=True)
    param.grad = torch.ones_like(param)
    SGDHess([param], lr=0.5, max_norm=1e6, backend="triton").step()
    print(param.detach().unique().tolist())
