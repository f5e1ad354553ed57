// The plain data that crosses from Python. In sgdhess_fused/update/, `backends/table.py` packs
// these records and `scalars.py` owns the device scalars.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define SGDHESS_INLINE __host__ __device__ __forceinline__
#else
#define SGDHESS_INLINE inline __attribute__((always_inline))
#endif

namespace sgdhess {

// Sums are taken chunk by chunk and then in chunk order, so no thread count can change them.
constexpr int64_t kChunk = 16384;

SGDHESS_INLINE int64_t chunks_in(int64_t numel) { return (numel + kChunk - 1) / kChunk; }

enum class Rule : int64_t { sgd, normalized, adaptive, adam };

// A step is one of: single; accumulate then apply; measure then update. With max_grad_norm, a
// gradient sweep comes before these.
enum class Sweep : int64_t {
  single,      // the whole step, when nothing in it depends on a sum
  accumulate,  // write m and sum it
  apply,       // clip or normalize, and move x
  measure,     // sum the m that would be written, so that the step can still be skipped
  update,      // the whole step, given the sums
  gradient,    // sum u = g + c·h, to clip it by, and to skip the step if it is not finite
};

SGDHESS_INLINE bool computes_sums(Sweep sweep) {
  return sweep != Sweep::apply && sweep != Sweep::update;
}

SGDHESS_INLINE bool ends_step(Sweep sweep) {
  return sweep != Sweep::accumulate && sweep != Sweep::measure && sweep != Sweep::gradient;
}

// The dtype of the weights, and of g and h where that is wider.
enum class Format : int64_t { f32, f64, bf16, f16, bf16_f32, f16_f32 };

struct Sums {
  double momentum;  // ‖m‖², which a single sweep has no use for; in the gradient sweep, ‖u‖²
  double gradient;  // ‖g‖²; under Adam ‖v‖², which serves only to reveal an overflow
};

// Device scalars of one parameter.
struct ParamScalars {
  double step;             // steps taken
  double step_scale;       // d = step_scale × direction
  double lookahead_scale;  // the weights rest lookahead_scale × direction ahead of the iterate
  double step_eps;         // Adam's direction is m / (√v + step_eps)
  double eta;
  double alpha;
};

// Device scalars of the whole optimizer. A row of ParamScalars for each parameter follows it.
struct GlobalScalars {
  Sums sums;
  Sums gradient_sums;  // those of the gradient sweep
  double past_squared_norms;  // Σ G² up to two steps ago
  double last_squared_norm;
  double skips;
  double momentum_norm;
  double clip_factor;
  double grad_norm;
};

SGDHESS_INLINE ParamScalars* param_scalars(GlobalScalars* scalars) {
  return reinterpret_cast<ParamScalars*>(scalars + 1);
}

// Inputs that are known only on the device.
struct DeviceInputs {
  double grad_scale;
  double hvp_scale;
  double found_inf;
  double may_be_state_init;  // a first step at lr 0, which leaves no trace if g is zero too
  double squared_norm;       // G², if grad_is_corrected
};

struct Step {
  GlobalScalars* scalars;
  const DeviceInputs* inputs;
  Rule rule;
  Sweep sweep;
  int64_t grad_is_corrected;  // g already holds g + c·h
  int64_t lookahead;
  int64_t skip_nonfinite;
  int64_t rounds_state;  // the moments are in bf16
  double max_norm;       // infinite for none
  double max_grad_norm;  // 0 for none
};

SGDHESS_INLINE Sums& sums_of(const Step& step) {
  return step.sweep == Sweep::gradient ? step.scalars->gradient_sums : step.scalars->sums;
}

struct Group {
  double lr;
  double momentum_coef;  // the weight of m
  double grad_coef;      // the weight of g
  double weight_decay;
  double correction;
  double sign;
  double nesterov;
  double K;
  double w;
  double beta2;
  double eps;
  const void* lr_address;  // a device scalar that stands in for lr
  int64_t lr_bytes;        // its size, or 0
};

// All of one length and one element order. Null stands for an absent buffer, or for h = 0.
struct Buffers {
  void* weight;
  const void* grad;
  const void* hvp;
  void* momentum;
  void* second;  // Nesterov's direction, or Adam's v
  void* compensation;
};

struct Tensor {
  Buffers buffers;
  int64_t numel;  // 0 if not active
  int64_t row;    // of its ParamScalars
  int64_t group;
  Format format;
  int64_t active;    // it has a gradient
  int64_t replicas;  // ranks that add this same shard to the sums
  int64_t position;  // among all of the optimizer's parameters; it seeds the rounding
};

// One sweep's arguments, in host memory.
struct Work {
  Step step;
  const Group* groups;
  const Tensor* tensors;  // sorted by format
  int64_t tensor_count;
};

template <class WeightType, class GradType, class RealType, class StateType = RealType>
struct Types {
  using Weight = WeightType;
  using Grad = GradType;
  using Real = RealType;    // arithmetic
  using State = StateType;  // the moments
  static constexpr bool kRoundsState = sizeof(State) == 2;

  template <class Other>
  using WithState = Types<Weight, Grad, Real, Other>;
};

// Calls visit(Types<...>{}). Each platform brings its own 16-bit types.
template <class BFloat16, class Float16, class Visitor>
inline void with_types(Format format, Visitor&& visit) {
  switch (format) {
    case Format::f32: return visit(Types<float, float, float>{});
    case Format::f64: return visit(Types<double, double, double>{});
    case Format::bf16: return visit(Types<BFloat16, BFloat16, float>{});
    case Format::f16: return visit(Types<Float16, Float16, float>{});
    case Format::bf16_f32: return visit(Types<BFloat16, float, float>{});
    case Format::f16_f32: return visit(Types<Float16, float, float>{});
  }
}

}  // namespace sgdhess
