// The records that Python passes to the kernels. They are packed in
// sgdhess_fused/update/backends/fused.py and native.py, and sgdhess_fused/update/scalars.py
// allocates the device scalars. The opening comment of sgdhess_fused/update/__init__.py defines the
// terms and symbols.
#pragma once

#include <cstdint>
#include <type_traits>

#if defined(__CUDACC__)
#define SGDHESS_INLINE __host__ __device__ __forceinline__
#else
#define SGDHESS_INLINE inline __attribute__((always_inline))
#endif

namespace sgdhess {

// Sums are taken within each chunk and then added in chunk order, so that the number of threads
// cannot change the result.
constexpr int64_t kChunk = 16384;

SGDHESS_INLINE int64_t chunks_in(int64_t numel) { return (numel + kChunk - 1) / kChunk; }

// With int8 state, each block of this many elements has a scale for each of three buffers. codes.h
// describes the format.
constexpr int kBlock = 32, kScalesPerBlock = 3;

SGDHESS_INLINE uint64_t scale_index(uint64_t element) { return element / kBlock * kScalesPerBlock; }

enum class Rule : int64_t { sgd, normalized, adaptive, adam };

// A sweep is one pass over all tensors. A step runs `single`, or `accumulate` and then `apply`, or
// `measure` and then `update`. With max_grad_norm, `gradient` runs before these. HessianCorrected
// runs `to_iterate` before the wrapped optimizer's step, and `record_step` after it.
enum class Sweep : int64_t {
  single,       // Takes the whole step, when no part of it depends on a global sum.
  accumulate,   // Writes the new momentum and sums its squares.
  apply,        // Clips or normalizes the momentum, and moves the weights.
  measure,      // Sums the squares of the new moments without writing, so the step can be skipped.
  update,       // Takes the whole step, given the sums of `measure`.
  gradient,     // Sums the squares of u = g + c·h, for max_grad_norm and skip_nonfinite.
  to_iterate,   // Subtracts the look-ahead offset from the weights, and changes no scalar.
  record_step,  // Stores d = weights − their earlier copy, and adds the new look-ahead offset.
};

SGDHESS_INLINE bool is_wrapper_sweep(Sweep sweep) { return sweep >= Sweep::to_iterate; }

SGDHESS_INLINE bool computes_sums(Sweep sweep) {
  return sweep != Sweep::apply && sweep != Sweep::update && !is_wrapper_sweep(sweep);
}

SGDHESS_INLINE bool ends_step(Sweep sweep) {
  return sweep != Sweep::accumulate && sweep != Sweep::measure && sweep != Sweep::gradient &&
         sweep != Sweep::to_iterate;
}

// The dtype of the weights, followed by the dtype of g and h if that is wider.
enum class Format : int64_t { f32, f64, bf16, f16, bf16_f32, f16_f32 };

// How the moments are stored. `full` is the type of the arithmetic.
enum class Storage : int64_t { full, bf16, int8 };

struct Sums {
  double momentum;  // ‖m‖², or ‖u‖² in the gradient sweep; the single sweep does not compute it
  double gradient;  // ‖g‖², or for Adam ‖v‖², which is used only to detect an overflow
};

// The scalars that are kept on the device for one parameter.
struct ParamScalars {
  double step;             // steps taken
  double step_scale;       // d = step_scale × direction
  double lookahead_scale;  // the look-ahead offset is lookahead_scale × direction
  double step_eps;         // Adam's direction is m / (√v + step_eps)
  double eta;
  double alpha;
  double push_scale;  // the last push was push_scale × trend
  double largest_lr;
  double checksum;  // of the weights, if they include a look-ahead offset, and otherwise zero
};

// The scalars that are kept on the device for the whole optimizer. In memory they are followed by
// one ParamScalars for each parameter.
struct GlobalScalars {
  Sums sums;
  Sums gradient_sums;  // the sums of the gradient sweep
  double past_squared_norms;  // the sum of ‖g‖² over all steps before the last one
  double last_squared_norm;
  double skips;
  double momentum_norm;
  double clip_factor;
  double grad_norm;
};

SGDHESS_INLINE ParamScalars* param_scalars(GlobalScalars* scalars) {
  return reinterpret_cast<ParamScalars*>(scalars + 1);
}

// Inputs that stay on the device, because reading them on the host would wait for it.
struct DeviceInputs {
  double grad_scale;
  double hvp_scale;
  double found_inf;
  double may_be_state_init;  // set on a first step with lr = 0, which is skipped if g is zero too
  double squared_norm;       // ‖g‖², if grad_is_corrected
};

struct Step {
  GlobalScalars* scalars;
  const DeviceInputs* inputs;
  Rule rule;
  Sweep sweep;
  int64_t grad_is_corrected;  // the gradients already hold g + c·h
  int64_t lookahead;
  int64_t skip_nonfinite;
  Storage storage;
  double max_norm;       // infinity turns this clip off
  double max_grad_norm;  // zero turns this clip off
};

SGDHESS_INLINE Sums& sums_of(const Step& step) {
  return step.sweep == Sweep::gradient ? step.scalars->gradient_sums : step.scalars->sums;
}

struct Group {
  double lr;
  double momentum_coef;  // the weight of the old momentum in the new one
  double grad_coef;      // the weight of g in the new momentum
  double weight_decay;
  double correction;
  double sign;
  double nesterov;
  double K;
  double w;
  double beta2;
  double eps;
  double extrapolation;
  double extrapolation_beta;
  double extrapolation_start;
  const void* lr_address;  // a device scalar that is read in place of lr
  int64_t lr_bytes;        // the size of that scalar, or 0 if there is none
};

// The buffers of one parameter, which have the same length and element order. A null pointer means
// that the parameter has no such buffer, or that h is zero.
struct Buffers {
  void* weight;
  const void* grad;  // for record_step, the weights as they were before the step
  const void* hvp;
  void* momentum;  // for the wrapper's sweeps, d
  void* second;  // Nesterov's direction, or Adam's v
  void* compensation;
  void* trend;
  uint8_t* block_scales;  // with int8 state
};

// What a sweep does with a parameter.
enum class Role : int64_t {
  idle,     // It has no gradient, and is left alone.
  steps,    // It has a gradient.
  watched,  // It has no gradient, but the wrapper records whatever its optimizer does to it.
};

struct Tensor {
  Buffers buffers;
  int64_t numel;  // 0 if idle
  int64_t row;    // the index of the parameter's ParamScalars
  int64_t group;
  Format format;
  Role role;
  int64_t replicas;  // how many ranks add this same shard to the sums
  int64_t position;  // the index among all of the optimizer's parameters; it seeds the rounding
};

// The arguments of one sweep, in host memory.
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
  using Real = RealType;    // the type of the arithmetic
  using State = StateType;  // the type in which the moments are stored
  static constexpr bool kRoundsState = sizeof(State) <= 2;
  static constexpr bool kIsCoded = sizeof(State) == 1;

  template <class Other>
  using WithState = Types<Weight, Grad, Real, Other>;
};

// Calls visit(Types<...>{}) with the types of `format`. The CPU and CUDA code each pass their own
// 16-bit types.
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

// Calls visit(Types<...>{}) with the types T, in which the moments have the type of `storage`.
template <class BFloat16, class T, class Visitor>
inline void with_storage(Storage storage, Visitor&& visit) {
  switch (storage) {
    case Storage::full: return visit(T{});
    case Storage::bf16: return visit(typename T::template WithState<BFloat16>{});
    case Storage::int8: return visit(typename T::template WithState<int8_t>{});
  }
}

// Rounded state is rare except for fp32 and bf16 weights with operands of the same type. Rare types
// may get smaller and slower kernels, which keeps the build short.
template <class BFloat16, class T>
constexpr bool kIsRare =
    T::kRoundsState && !(std::is_same_v<typename T::Weight, typename T::Grad> &&
                         (std::is_same_v<typename T::Weight, float> ||
                          std::is_same_v<typename T::Weight, BFloat16>));

}  // namespace sgdhess
