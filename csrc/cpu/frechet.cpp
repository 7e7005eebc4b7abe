// The Fréchet mean by conjugate gradients. One pass over the points gives both the direction of
// descent and the Hessian's product with the search direction p. So each pass ends in Newton's step
// along p, and in a next p that is conjugate to it. Backward takes the same passes at the fixed
// mean to solve one system in the Hessian, and a last one to write the gradients.
#include "math/frechet.h"

#include "cpu/frechet_lanes.h"

namespace fmgnn::FMGNN_TARGET {
namespace frechet {
namespace {

constexpr int kMostPasses = 256;  // spread points by the boundary take 40 in float64

// A pass's sums lie in one array: two vectors, and then these numbers.
enum Sum { kWeight, kDiagonal, kSpread, kBend, kNumbers };

class Solver {
 public:
  // With `threads` for each pass, which is then cut into `parts`.
  Solver(const FrechetMeanCall& call, int threads, int64_t parts)
      : call_(call),
        width_(call.width),
        pitch_(padded<double>(width_)),
        k_(*call.k <= 0 ? *call.k + (*call.k - *call.k) : NAN),
        is_double_(call.x.dtype == DType::float64),
        threads_(threads),
        split_(Bundle::groups(call), kWide * width_, parts),
        window_(call),
        mean_(pitch_),
        direction_(pitch_),
        solution_(call.grad.data ? pitch_ : 0),
        residual_(call.grad.data ? pitch_ : 0),
        sums_(2 * width_ + kNumbers) {}

  void forward(const Bundle& bundle) {
    find_mean(bundle);
    bundle.write_sets(call_.out, width_, mean_);
  }

  // Returns the bundle's share of the gradient in k.
  double backward(const Bundle& bundle) {
    if (call_.result.data && element_size(call_.result.dtype) >= 4) {
      bundle.read_sets(call_.result, width_, mean_);
    } else {  // a half has too few digits
      find_mean(bundle);
    }
    solve_hessian(bundle);
    const Frame<V> frame = frame_for(solution_);
    const TaskSums<double> by_k(split_.tasks, 1);
    for_parts([&](int64_t part, Window& window) {
      Buffer<V> gradient(pitch_);
      split_.for_blocks<double, kGroups>(part, [&](int64_t first, int) {
        *by_k.of(part) += write_gradients(bundle, first, window.at(bundle, first), frame, gradient);
      });
    });
    double total;
    by_k.total(0, 1, &total);
    return total;
  }

 private:
  V dot(const V* a, const V* b) const {
    V even{}, odd{};
    int64_t c = 0;
    for (; c + 1 < width_; c += 2) even += a[c] * b[c], odd += a[c + 1] * b[c + 1];
    return c < width_ ? even + odd + a[c] * b[c] : even + odd;
  }

  // to = a u + b v
  void combine(V* to, V a, const V* u, V b, const V* v) const {
    for (int64_t c = 0; c < width_; ++c) to[c] = a * u[c] + b * v[c];
  }

  Frame<V> frame_for(const V* vector) const {
    return {k_, Conformal<V>(k_ * dot(mean_, mean_)), dot(mean_, vector)};
  }

  // Calls `run(part, window)` for each part of a pass.
  template <class Run>
  void for_parts(Run run) {
    if (split_.tasks == 1) return run(0, window_);
    in_parallel(threads_, split_.tasks, [&](TaskQueue& queue) {
      Window own(call_);
      for (int64_t part; queue.next(part);) run(part, own);
    });
  }

  // ‖x - μ‖² and ⟨x - μ, vector⟩ for each group.
  FMGNN_INLINE void measure(const V* x, const V* vector, V* difference2, V* along) const {
    for (int64_t c = 0; c < width_; ++c) {
      FMGNN_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const V difference = x[g * pitch_ + c] - mean_[c];
        difference2[g] += difference * difference, along[g] += difference * vector[c];
      }
    }
  }

  __attribute__((noinline)) void add_groups(const Window::Groups& groups, const Frame<V>& frame,
                                            V* __restrict sums) const {
    V difference2[kGroups] = {}, along[kGroups] = {}, pull[kGroups], bend[kGroups];
    measure(groups.x, direction_, difference2, along);
    V* const numbers = sums + 2 * width_;
    FMGNN_UNROLL
    for (int g = 0; g < kGroups; ++g) {
      const Term<V> term(frame, groups.norm2[g], difference2[g], along[g]);
      const V of_log = groups.weight[g] * term.ratio.value;
      const V of_hessian = groups.weight[g] * term.ratio.slope * term.along;
      pull[g] = of_log * term.own.inverse, bend[g] = of_hessian * term.own.inverse;
      numbers[kWeight] += groups.weight[g], numbers[kDiagonal] += of_log * (1 - 2 * k_ * term.s);
      numbers[kSpread] += of_log * term.s, numbers[kBend] += of_hessian * term.s;
    }
    for (int64_t c = 0; c < width_; ++c) {
      V pulled{}, bent{};
      FMGNN_UNROLL
      for (int g = 0; g < kGroups; ++g) {
        const V difference = groups.x[g * pitch_ + c] - mean_[c];
        pulled += pull[g] * difference, bent += bend[g] * difference;
      }
      sums[c] += pulled, sums[width_ + c] += bent;
    }
  }

  // What a pass finds, for weights that add up to 1.
  struct Pass {
    V *descent, *product;
    V diagonal;  // the Hessian's eigenvalues lie between 1 and this
    V spread;    // about a quarter of the variance
    V share;     // of a weight of 1
  };

  Pass take_pass(const Bundle& bundle, const Frame<V>& frame) {
    const int64_t size = 2 * width_ + kNumbers;
    const auto add_part = [&](int64_t part, Window& window, V* sums) {
      split_.for_blocks<double, kGroups>(
          part, [&](int64_t first, int) { add_groups(window.at(bundle, first), frame, sums); });
    };
    sums_.clear();
    if (split_.tasks == 1) {
      add_part(0, window_, sums_);
    } else {
      const Buffer<V> of_parts(split_.tasks * size);
      for_parts([&](int64_t part, Window& own) { add_part(part, own, of_parts + part * size); });
      for (int64_t part = 0; part < split_.tasks; ++part) {
        for (int64_t i = 0; i < size; ++i) sums_[i] += of_parts[part * size + i];
      }
    }
    for (int64_t i = 0; bundle.is_one_set() && i < size; ++i) {
      sums_[i] = splat<V>(lane_sum(sums_[i]));
    }

    const V* const numbers = sums_ + 2 * width_;
    const auto is_empty = numbers[kWeight] == 0;
    const V share = select(is_empty, V{}, 1 / numbers[kWeight]);
    const V diagonal = select(is_empty, splat<V>(1), share * numbers[kDiagonal]);
    const Pass pass{sums_, sums_ + width_, diagonal, share * numbers[kSpread], share};
    combine(pass.descent, 2 * share, pass.descent, 2 * k_ * pass.spread, mean_);
    combine(pass.product, splat<V>(1), pass.product, k_ * numbers[kBend], mean_);
    combine(pass.product, -2 * k_ * share, pass.product, diagonal, direction_);
    return pass;
  }

  // Returns the length of Newton's step along the search direction, and takes that step's effect
  // off the residual. `turn` gets the multiple of this direction that makes the next conjugate.
  V step_along(const Pass& pass, V* residual, V& turn) const {
    const V curvature = dot(direction_, pass.product);
    const V inverse = select(curvature > 1e-290, 1 / curvature, V{});
    const V length = dot(residual, direction_) * inverse;
    combine(residual, splat<V>(1), residual, -length, pass.product);
    turn = -dot(residual, pass.product) * inverse;
    return length;
  }

  void find_mean(const Bundle& bundle) {
    const double tolerance = is_double_ ? 0x1p-46 : 0x1p-26;
    mean_.clear(), direction_.clear();
    auto is_active = V{} == 0;
    for (int passes = 0; passes < kMostPasses && !all_lanes(is_active == 0); ++passes) {
      const Frame<V> frame = frame_for(direction_);
      const Pass pass = take_pass(bundle, frame);
      V *const residual = pass.descent, *const step = pass.product, turn;
      const V length = step_along(pass, residual, turn);

      // A bound on the distance that is left once the residual has had a cautious step too.
      const V residual2 = dot(residual, residual), mean2 = dot(mean_, mean_);
      const V step2 = length * length * dot(direction_, direction_);
      const V left = root(residual2) * (1 - 1 / pass.diagonal) +
                     std::sqrt(-k_) * pass.diagonal * (step2 + residual2);
      const V scale = root(mean2) * frame.of_mean.inverse + root(pass.spread);
      const auto goes_on = left > 2 * tolerance * scale;
      const V cautious = 1 / pass.diagonal;
      combine(step, length, direction_, passes ? select(goes_on, V{}, cautious) : cautious,
              residual);
      // After a long step the Hessian is another, and the last direction says little.
      combine(direction_, splat<V>(1), residual, select(-k_ * step2 > 0.25, V{}, turn), direction_);

      // μ ⊕ y = μ + ρ(μ) (y - k‖y‖² μ)/(1 - 2k⟨μ, y⟩ + k²‖μ‖²‖y‖²)
      const V z = k_ * dot(step, step), factor = passes ? damped_step(z) : first_step(z);
      const V moved_z = z * factor * factor;
      const V below = 1 - 2 * k_ * factor * dot(mean_, step) + k_ * mean2 * moved_z;
      const V gain = 1 / (frame.of_mean.inverse * below);
      for (int64_t c = 0; c < width_; ++c) {
        const V moved = mean_[c] + gain * (factor * step[c] - moved_z * mean_[c]);
        mean_[c] = select(is_active, moved, mean_[c]);
      }
      is_active &= goes_on;
    }
  }

  // The solution is the Hessian's inverse times the incoming gradient, over the sum of the weights.
  void solve_hessian(const Bundle& bundle) {
    const double tolerance = is_double_ ? 0x1p-46 : 0x1p-22;
    bundle.read_sets(call_.grad, width_, residual_);
    const V to_frame = 0.5 / frame_for(residual_).of_mean.inverse;
    for (int64_t c = 0; c < width_; ++c) direction_[c] = residual_[c] *= to_frame;
    solution_.clear();
    auto is_active = V{} == 0;
    for (int passes = 0; passes < kMostPasses && !all_lanes(is_active == 0); ++passes) {
      const Pass pass = take_pass(bundle, frame_for(direction_));
      V turn;
      const V length = select(is_active, step_along(pass, residual_, turn), V{});
      combine(solution_, splat<V>(1), solution_, length * pass.share, direction_);
      combine(direction_, splat<V>(1), residual_, turn, direction_);
      const V left = root(dot(residual_, residual_)) * (1 - 1 / pass.diagonal) * pass.share;
      const auto goes_on = left > tolerance * root(dot(solution_, solution_));
      const V cautious = select(is_active & ~goes_on, pass.share / pass.diagonal, V{});
      combine(solution_, splat<V>(1), solution_, cautious, residual_);
      is_active &= goes_on;
    }
  }

  double write_gradients(const Bundle& bundle, int64_t first, const Window::Groups& groups,
                         const Frame<V>& frame, V* gradient) const {
    V difference2[kGroups] = {}, along[kGroups] = {}, by_k{};
    measure(groups.x, solution_, difference2, along);
    for (int g = 0; g < kGroups; ++g) {
      const Adjoint<V> d(frame, groups.weight[g], groups.norm2[g], difference2[g], along[g]);
      const V* const x = groups.x + g * pitch_;
      for (int64_t c = 0; c < width_; ++c) {
        gradient[c] =
            d.of_vector * solution_[c] + d.of_difference * (x[c] - mean_[c]) + d.of_point * x[c];
      }
      bundle.write(call_.grad_x, first + g, width_, gradient);
      gradient[0] = d.by_weight;
      bundle.write(call_.grad_weights, first + g, 1, gradient);
      by_k += d.by_k;
    }
    return lane_sum(by_k);
  }

  const FrechetMeanCall& call_;
  int64_t width_, pitch_;
  double k_;
  bool is_double_;
  int threads_;
  Split split_;
  Window window_;
  Buffer<V> mean_, direction_, solution_, residual_, sums_;
};

}  // namespace
}  // namespace frechet

void frechet_mean(const FrechetMeanCall& call, int threads) {
  using frechet::Bundle;
  if (call.points == 0) {  // every mean is the origin
    if (call.grad_k) *call.grad_k = 0;
    if (call.grad.data) return;
    return void(memset(call.out.data, 0, call.rows * call.width * element_size(call.out.dtype)));
  }
  // The threads share out the bundles, or if those are few, the points of each in turn.
  const int64_t bundles = Bundle::count(call), work = Bundle::groups(call) * call.width * 64;
  const bool are_few = bundles < 64 && work > 16 * kTaskWork;
  const int64_t each = are_few ? bundles : larger(kTaskWork / work, ceil_div(bundles, kMaxTasks));
  const int64_t tasks = ceil_div(bundles, each);
  const TaskSums<double> k_sums(tasks, 1);
  in_parallel(threads, tasks, [&](TaskQueue& queue) {
    frechet::Solver solver(call, threads, are_few ? 64 : 1);
    for (int64_t task; queue.next(task);) {
      for (int64_t i = task * each; i < smaller(bundles, (task + 1) * each); ++i) {
        if (call.grad.data) {
          *k_sums.of(task) += solver.backward(Bundle(call, i));
        } else {
          solver.forward(Bundle(call, i));
        }
      }
    }
  });
  if (call.grad_k) k_sums.total(0, 1, call.grad_k);
}

}  // namespace fmgnn::FMGNN_TARGET
