// Distances from sin_k(d/2)², for a tile's bundles of floats. `Arc` takes a root, a division and a
// logarithm or an arctangent, which together cost as much as a product of width 64. With
// u = |k| sin_k(d/2)², the distance is 2 asinh(√u)/√-k in a ball and 2 asin(√u)/√k on a sphere, and
// here those are polynomials. They hold only for the pairs that fit.
#pragma once

#include <array>

#include "cpu/bundle.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

// Each function below is then right to 4e-8, which is under the rounding of a float.
inline constexpr int kArcTerms = 8;

// The coefficients of the polynomial that meets `function` at Chebyshev's nodes in [low, high].
template <class Function>
std::array<double, kArcTerms> interpolate(Function function, double low, double high) {
  constexpr int n = kArcTerms;
  std::array<double, n> nodes, terms;
  for (int i = 0; i < n; ++i) {
    nodes[i] = (high + low) / 2 + (high - low) / 2 * std::cos(kPi * (i + 0.5) / n);
    terms[i] = function(nodes[i]);
  }
  for (int j = 1; j < n; ++j) {  // Newton's divided differences
    for (int i = n - 1; i >= j; --i) {
      terms[i] = (terms[i] - terms[i - 1]) / (nodes[i] - nodes[i - j]);
    }
  }
  for (int j = n - 2; j >= 0; --j) {  // from Newton's basis to powers
    for (int i = j; i < n - 1; ++i) terms[i] -= nodes[j] * terms[i + 1];
  }
  return terms;
}

// Σ term(i) t^i
template <class T, class Term>
FMGNN_INLINE T arc_series(T t, Term term) {
  T sum = t * term(kArcTerms - 1) + term(kArcTerms - 2);
  FMGNN_UNROLL
  for (int i = kArcTerms - 3; i >= 0; --i) sum = sum * t + term(i);
  return sum;
}

// Each kind of arcs has `write(sin2, distances)`, which returns true if it has seen that all the
// squares lie in the range of pairs that fit.

class FlatArcs {
 public:
  explicit FlatArcs(const Metric<float>& metric) : scale_(2 * metric.unit) {}

  template <class T>
  FMGNN_INLINE bool write(T sin2, T& distances) const {
    distances = scale_ * root_of_normal(sin2);
    return false;
  }

 private:
  float scale_;
};

// asin(√u) is √u times a polynomial up to u = 1/2, and π/2 - asin(√(1 - u)) from there on.
class SphereArcs {
 public:
  explicit SphereArcs(const Metric<float>& metric)
      : k_(metric.k), inverse_k_(1 / k_), antipode_(kPi * metric.inverse_root_k) {
    static const auto terms =
        interpolate([](double u) { return 2 * std::asin(std::sqrt(u)) / std::sqrt(u); }, 0, 0.5);
    for (int i = 0; i < kArcTerms; ++i) terms_[i] = terms[i];
  }

  template <class T>
  FMGNN_INLINE bool write(T sin2, T& distances) const {
    const T cos2 = 1 - k_ * sin2;
    const auto is_past_equator = cos2 < 0.5f;
    const T lesser = select(is_past_equator, inverse_k_ * cos2, sin2);
    const T arc =
        root_of_normal(lesser) * arc_series(k_ * lesser, [&](int i) { return terms_[i]; });
    distances = select(is_past_equator, antipode_ - arc, arc);
    return false;
  }

 private:
  float k_, inverse_k_, antipode_, terms_[kArcTerms];
};

#ifdef __AVX512F__
// asinh(√u) has a polynomial in u's mantissa for each of 32 exponents. One permutation of two
// registers looks up a coefficient for all lanes.
class BallArcs {
  using V = Vec<float>;
  using Words = VectorOf<uint32_t, kLanes<float>>;    // they may wrap around, as for a negative u
  static constexpr int kOctaves = 32, kLowest = -12;  // distances from 0.03 to 15 at k = -1
  static constexpr int kShift = kMantissaBits<float>;

 public:
  explicit BallArcs(const Metric<float>& metric)
      : size_(-metric.k),
        octave_(kLn2 * metric.inverse_root_k),
        fitting_(size_ > 0x1p-30f && size_ < 0x1p30f ? kOctaves << kShift : 0) {
    static const Table table = tabulate();
    for (int i = 0; i < kArcTerms; ++i) {
      for (int half : {0, 1}) {
        terms_[i][half] = metric.inverse_root_k * load<float>(&table[i][half * kLanes<float>]);
      }
    }
  }

  // Whether all lie in the table, and so in the range of pairs that fit.
  template <int N>
  FMGNN_INLINE bool covers(Bundle<V, N> sin2) const {
    const __m512i all = __m512i(any_bits(offset_of(sin2)));
    return !_mm512_cmpge_epu32_mask(all, _mm512_set1_epi32(fitting_));
  }

  template <int N>
  FMGNN_INLINE Bundle<V, N> of_covered(Bundle<V, N> sin2) const {
    return look_up(offset_of(sin2), offset_of(sin2) >> kShift);
  }

  template <int N>
  FMGNN_INLINE bool write(Bundle<V, N> sin2, Bundle<V, N>& distances) const {
    using T = Bundle<V, N>;
    const T u = size_ * sin2;
    const Bits<T> offset = offset_of(sin2), octave = offset >> kShift;
    const Bits<V> highest = splat<Bits<V>>(kOctaves - 1);
    const Bits<T> last = FMGNN_EACH(octave.part[i] < highest ? octave.part[i] : highest);
    distances = look_up(offset, last);
    if (covers(sin2)) return true;
    // Above the table the distance grows by ln 2 in an octave. Below it two terms of a series do.
    const T beyond = FMGNN_EACH(__builtin_convertvector(octave.part[i] - last.part[i], V));
    distances = distances + octave_ * beyond;
    if (lane_bits(any_bits(offset))) {
      distances = select(octave < 0, root_of_normal(sin2) * (2 - u * (1.0f / 3)), distances);
    }
    return false;
  }

 private:
  using Table = std::array<std::array<float, kOctaves>, kArcTerms>;

  // The bits of u, less those of the table's start.
  template <int N>
  FMGNN_INLINE Bundle<Bits<V>, N> offset_of(Bundle<V, N> sin2) const {
    constexpr uint32_t lowest = (kExponentBias<float> + kLowest) << kShift;
    return FMGNN_EACH(Bits<V>(Words(size_ * sin2.part[i]) - lowest));
  }

  template <int N>
  static FMGNN_INLINE Bits<V> any_bits(Bundle<Bits<V>, N> bits) {
    Bits<V> any = bits.part[0];
    FMGNN_UNROLL
    for (int i = 1; i < N; ++i) any |= bits.part[i];
    return any;
  }

  static Table tabulate() {
    Table table;
    for (int octave = 0; octave < kOctaves; ++octave) {
      const auto arc = [=](double t) {
        return 2 * std::asinh(std::sqrt(std::ldexp(1.5 + t, kLowest + octave)));
      };
      const auto terms = interpolate(arc, -0.5, 0.5);
      for (int i = 0; i < kArcTerms; ++i) table[i][octave] = terms[i];
    }
    return table;
  }

  template <int N>
  FMGNN_INLINE Bundle<V, N> look_up(Bundle<Bits<V>, N> bits, Bundle<Bits<V>, N> octave) const {
    constexpr int32_t mantissa = (1 << kShift) - 1, one = kExponentBias<float> << kShift;
    const auto t = FMGNN_EACH(bit_cast<V>((bits.part[i] & mantissa) | one) - 1.5f);
    return arc_series(t, [&](int power) __attribute__((always_inline)) {
      const V* const halves = terms_[power];
      return FMGNN_EACH(V(_mm512_permutex2var_ps(halves[0], __m512i(octave.part[i]), halves[1])));
    });
  }

  float size_, octave_;  // |k|, and the distance that a doubling of u adds
  int32_t fitting_;      // pairs with a lower offset surely fit; at an extreme k, none is sure to
  V terms_[kArcTerms][2];
};
#else
// Narrower vectors cannot hold the table, and their roots and divisions cost less.
class BallArcs {
 public:
  explicit BallArcs(const Metric<float>& metric) : metric_(metric) {}

  template <class T>
  FMGNN_INLINE bool write(T sin2, T& distances) const {
    if (metric_.flat || !(metric_.k < 0)) __builtin_unreachable();
    distances = Arc<T>(sin2, 1 - metric_.k * sin2).value(metric_);
    return false;
  }

 private:
  Metric<float> metric_;
};
#endif

}  // namespace fmgnn::FMGNN_TARGET
