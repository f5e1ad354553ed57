"""The rules of docs/algorithms.md in NumPy float64, written apart from the package.

It keeps what the package avoids: an explicit d, the iterate apart from the look-ahead point, the
whole history of G, and Adam's bias corrections in their textbook places.
"""

import numpy as np
import torch

from sgdhess_fused import AdamHess, AdaptiveSGDHess, HessianCorrected, NormalizedSGDHess, SGDHess

CLASSES = {
    "sgd": SGDHess,
    "normalized": NormalizedSGDHess,
    "adaptive": AdaptiveSGDHess,
    "adam": AdamHess,
}
# An extrapolation that shows within a few steps.
PUSHED = dict(extrapolation=0.6, extrapolation_beta=0.5, extrapolation_start=1)


def wrapped_sgd(params, momentum=0.8, **options):
    """With this dampening its c is SGDHess's, so one oracle serves both."""
    ours = {"correction", "lookahead", "max_correction", "backend", "state_dtype", *PUSHED}
    ours = {name: options.pop(name) for name in ours & options.keys()}
    inner = torch.optim.SGD(params, momentum=momentum, dampening=momentum, **options)
    return HessianCorrected(inner, **ours)


def as_array(tensor):
    return None if tensor is None else tensor.detach().cpu().to(torch.float64).numpy().copy()


def norm(arrays):
    return np.sqrt(sum(float(np.sum(a * a)) for a in arrays))


class Oracle:
    """Follows `optimizer`, whose groups it reads for the options and for nothing else."""

    def __init__(self, rule, optimizer):
        self.rule, self.optimizer = rule, optimizer
        self.x, self.d, self.lead = {}, {}, {}
        self.m, self.v, self.count = {}, {}, {}
        self.norms, self.last_eta = [], {}
        self.trend, self.push, self.trend_steps, self.largest_lr = {}, {}, {}, {}
        self.add_parameters()

    def members(self):
        groups = self.optimizer.param_groups
        return [(p, group, n) for n, group in enumerate(groups) for p in group["params"]]

    def add_parameters(self):
        for p, _, _ in self.members():
            if p not in self.x:
                self.x[p] = as_array(p)
                self.d[p] = self.lead[p] = np.zeros(p.shape)

    def weight(self, p):
        return self.x[p] + self.lead[p]

    def step(self, grads, hvps):
        """`grads` and `hvps` are lists of arrays; None passes over, or stands for zero."""
        active, rates = {}, {}
        for (p, group, n), g, h in zip(self.members(), grads, hvps, strict=True):
            rates[n] = self.rates(group, n)
            if g is not None:
                sign = -1 if group["maximize"] else 1
                h = 0 * g if h is None or group["lookahead"] else h
                active[p] = group, rates[n], sign * g, sign * h
        self.norms.append(norm(g for _, _, g, _ in active.values()))
        if limit := self.optimizer.param_groups[0].get("max_grad_norm"):
            self.grad_norm = norm(self.corrected(p, *entry) for p, entry in active.items())
            factor = min(1.0, limit / (self.grad_norm + 1e-6))
            active = {p: (*rest, factor * g, factor * h) for p, (*rest, g, h) in active.items()}
        self.last_eta = {n: eta for n, (eta, _, _) in rates.items()}

        before = dict(self.x)
        steps = self.adam(active) if self.rule == "adam" else self.momentum(active)
        for p, group, n in self.members():
            self.d[p] = steps.get(p, np.zeros(p.shape))
            if p in steps or p in self.trend:
                self.largest_lr[n] = max(self.largest_lr.get(n, 0), rates[n][0])
            if p in steps:
                lr, keep, take = rates[n]
                self.x[p] = self.x[p] + self.d[p]
                if group.get("extrapolation"):
                    self.extrapolate(p, group, self.x[p] - before[p], lr, self.largest_lr[n])
                ahead = group["correction"] * keep / take if group["lookahead"] else 0
                self.lead[p] = ahead * self.d[p]

    def extrapolate(self, p, group, change, lr, largest):
        rho, t = group["extrapolation_beta"], self.trend_steps.get(p, 0) + 1
        trend = rho * self.trend.get(p, 0) + (1 - rho) * (change + self.push.get(p, 0))
        has_started = t > group["extrapolation_start"] and largest
        push = group["extrapolation"] * lr / largest * trend if has_started else 0
        self.trend[p], self.push[p], self.trend_steps[p] = trend, push, t
        self.x[p] = self.x[p] + push

    def corrected(self, p, group, rates, g, h):
        """u. A momentum that starts from g has no use for h."""
        _, keep, take = rates
        if self.rule != "adam" and p not in self.m:
            return g
        return g + group["correction"] * keep / max(take, 2.0**-50) * h

    def rates(self, group, n):
        """η, and the weights of m and of g."""
        lr = max(float(group["lr"]), 0.0)
        if self.rule == "adaptive":
            eta = lr / np.cbrt(group["w"] + sum(G**2 for G in self.norms[:-1]))
            alpha = min(1.0, 2 * group["K"] * self.last_eta.get(n, 0.0) * eta)
            return eta, 1 - alpha, alpha
        keep = group["betas"][0] if self.rule == "adam" else group["momentum"]
        if self.rule in ("sgd", "wrapped"):
            return lr, keep, 1 - group["dampening"] if keep else 1.0
        return lr, keep, 1 - keep

    def momentum(self, active):
        decayed = {}
        for p, (group, (_, keep, take), g, h) in active.items():
            g = decayed[p] = g + group["weight_decay"] * self.weight(p)
            if not group["lookahead"]:
                h = h + group["weight_decay"] * self.d[p]
            carried = p in self.m
            if self.rule == "wrapped":  # torch's SGD knows only what it is handed
                g, h = g + group["correction"] * keep / (1 - keep) * h, 0
            self.m[p] = keep * (self.m[p] + group["correction"] * h) + take * g if carried else g

        size = norm(self.m[p] for p in active)
        limit = self.optimizer.param_groups[0].get("max_norm")
        steps = {}
        for p, (group, (eta, keep, _), _, _) in active.items():
            if limit is not None and size > limit:
                self.m[p] = self.m[p] * (limit / size)
            direction = decayed[p] + keep * self.m[p] if group.get("nesterov") else self.m[p]
            if self.rule == "normalized":
                direction = direction / size if size else 0 * direction
            steps[p] = -eta * direction
        return steps

    def adam(self, active):
        steps = {}
        for p, (group, (lr, _, _), g, h) in active.items():
            b1, b2 = group["betas"]
            t = self.count[p] = self.count.get(p, 0) + 1
            u = g + group["correction"] * b1 / (1 - b1) * h
            self.m[p] = b1 * self.m.get(p, 0) + (1 - b1) * u
            self.v[p] = b2 * self.v.get(p, 0) + (1 - b2) * u**2
            root = np.sqrt(self.v[p] / (1 - b2**t))
            steps[p] = -lr * self.m[p] / (1 - b1**t) / (root + group["eps"])
            self.x[p] = self.x[p] * (1 - lr * group["weight_decay"])
        return steps
