// The scalar half of the rules, for the CPU and the GPU alike: from options and the ledger to the
// coefficients of a sweep, and from a finished step back to the ledger. All of it is in fp64.
#pragma once

#include <float.h>
#include <math.h>

#include "layout.h"

namespace sgdhess {

// A folded gradient divides h by the weight of g, so that weight cannot be zero. This one is
// below rounding. `sgdhess_fused/plan.py` has its twin.
constexpr double kLeastTake = 0x1p-50;

// What the sums decide for the whole step. Before they are known, only the signals count.
struct Verdict {
  bool overflow;
  bool skip;
  double norm;  // ‖m‖ before the clip
  double clip;
};

SGDHESS_INLINE Verdict judge(const Step& step) {
  const bool overflow = step.signals->found_inf != 0;
  Verdict verdict{overflow, overflow, 0, 1};
  if (sums_up(step.sweep)) return verdict;

  const Sums sums = step.ledger->sums;
  if (step.skip_nonfinite && !(sums.momentum + sums.gradient <= DBL_MAX)) verdict.overflow = true;
  verdict.skip = verdict.overflow || (step.signals->may_be_blank != 0 && sums.gradient == 0);
  verdict.norm = sqrt(sums.momentum);
  if (verdict.norm > step.max_norm) verdict.clip = step.max_norm / verdict.norm;
  return verdict;
}

SGDHESS_INLINE double learning_rate(const Group& group) {
  if (group.lr_bytes == 4) return *static_cast<const float*>(group.lr_address);
  if (group.lr_bytes == 8) return *static_cast<const double*>(group.lr_address);
  return group.lr;
}

// lr/‖m‖ leaves Real's range once m has decayed into the subnormals.
template <class Real>
SGDHESS_INLINE double within_range(double scale) {
  const double least = sizeof(Real) == 4 ? -0x1p126 : -0x1p1022;
  return scale < least ? least : scale;
}

// A parameter's row as this step will leave it.
template <class Real>
SGDHESS_INLINE Row advance(const Step& step, const Group& group, const Verdict& verdict,
                           const Row& row) {
  Row next{row.step + 1, 0, 0, 0, learning_rate(group), group.take};
  if (step.rule == Rule::adaptive) {
    next.eta /= cbrt(group.w + step.ledger->past_squared_norms);
    next.alpha = fmin(1.0, 2 * group.K * row.eta * next.eta);
  }
  double scale = -next.eta;
  if (step.rule == Rule::normalized) scale = verdict.norm == 0 ? 0 : scale / verdict.norm;
  if (step.rule == Rule::adam) {
    const double root = sqrt(1 - pow(group.beta2, next.step));
    scale *= root / (1 - pow(group.keep, next.step));
    next.step_eps = group.eps * root;
  }
  next.step_scale = within_range<Real>(scale);
  if (step.lookahead) {
    next.lead_scale = within_range<Real>(group.correction * group.keep / group.take * scale);
  }
  return next;
}

// The numbers that `element.h` multiplies by. It does not read an operand whose weight is zero.
template <class Real>
struct Coefficients {
  Real unscale;    // from .grad to g
  Real keep;       // weight of m
  Real take;       // weight of g
  Real hessian;    // weight of h: in m, or under Adam in u
  Real decay;      // λ; under Adam lr·λ
  Real pull;       // weight of x in m
  Real drift;      // weight of the last direction in m: the decay's own Hessian term
  Real clip;
  Real ahead_g;    // a stored direction is ahead_g·g + ahead_m·m
  Real ahead_m;
  Real stride;     // x += stride × direction
  Real retreat;    // x −= retreat × last direction
  Real keep_v;
  Real take_v;
  Real eps;
  Real last_eps;
  bool sums_g;     // someone will read ‖g‖²
};

template <class Real>
SGDHESS_INLINE Coefficients<Real> resolve(const Step& step, const Group& group,
                                          const Verdict& verdict, const Row& row) {
  const Row next = advance<Real>(step, group, verdict, row);
  const bool adam = step.rule == Rule::adam;
  const bool starts = row.step == 0 && !adam;
  const double take = starts ? 1 : next.alpha;
  const double keep = starts ? 0 : step.rule == Rule::adaptive ? 1 - take : group.keep;
  const double carry = step.lookahead ? 0 : group.correction * keep;

  Coefficients<Real> c;
  c.unscale = Real(group.sign / step.signals->grad_scale);
  c.keep = Real(keep);
  c.take = Real(step.folded ? fmax(take, kLeastTake) : take);
  c.hessian = Real(group.sign / step.signals->hvp_scale * (adam ? carry / take : carry));
  c.decay = Real(adam ? next.eta * group.decay : group.decay);
  c.pull = Real(take * group.decay);
  c.drift = Real(carry * group.decay * row.step_scale);
  c.clip = Real(verdict.clip);
  c.ahead_g = Real(group.nesterov);
  c.ahead_m = Real(group.nesterov != 0 ? group.keep : 1);
  c.stride = Real(next.step_scale + next.lead_scale);
  c.retreat = Real(row.lead_scale);
  c.keep_v = Real(group.beta2);
  c.take_v = Real(1 - group.beta2);
  c.eps = Real(next.step_eps);
  c.last_eps = Real(row.step_eps);
  c.sums_g = step.sweep == Sweep::measure || (step.rule == Rule::adaptive && !step.folded);
  return c;
}

// Call once nothing reads the row any more, and before commit_step.
template <class Real>
SGDHESS_INLINE void commit_row(const Step& step, const Group& group, const Verdict& verdict,
                               bool active, Row& row) {
  if (verdict.skip) return;
  const Row next = advance<Real>(step, group, verdict, row);
  // A parameter that was passed over made no step, but its group's η went on.
  row = active ? next : Row{row.step, 0, row.lead_scale, row.step_eps, next.eta, next.alpha};
}

SGDHESS_INLINE void commit_step(const Step& step, const Verdict& verdict) {
  Ledger& ledger = *step.ledger;
  if (verdict.overflow) ledger.skips += 1;
  if (verdict.skip) return;
  ledger.momentum_norm = sqrt(ledger.sums.momentum);
  ledger.clip_factor = verdict.clip;
  if (step.rule == Rule::adaptive) {
    ledger.past_squared_norms += ledger.last_squared_norm;
    ledger.last_squared_norm = step.folded ? step.signals->squared_norm : ledger.sums.gradient;
  }
}

}  // namespace sgdhess
