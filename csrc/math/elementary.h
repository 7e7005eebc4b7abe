// tan, tanh, atan, log and exp from series, since libm does not vectorise.
#pragma once

#include "math/lanes.h"

namespace fmgnn::FMGNN_TARGET {

inline constexpr double kPi = 3.14159265358979323846;
inline constexpr double kLn2 = 0.69314718055994530942;
inline constexpr double kSqrt2 = 1.41421356237309504880;

// A function's value and its derivative. The compiler drops the slope where only forward runs.
template <class T>
struct Factor {
  T value, slope;
};

// Σ Series::at(i) z^(i - First) over First <= i < Terms, by Horner's rule.
template <class Series, int Terms, int First = 0, class T>
FMGNN_INLINE Factor<T> polynomial(T z) {
  constexpr auto coefficient = Scalar<T>(Series::at(First));
  if constexpr (First + 1 == Terms) {
    return {splat<T>(coefficient), T{}};
  } else {
    const auto rest = polynomial<Series, Terms, First + 1>(z);
    if constexpr (First + 2 == Terms) return {rest.value * z + coefficient, rest.value};
    return {rest.value * z + coefficient, rest.slope * z + rest.value};
  }
}

// The even (Parity 0) or odd half of the numerator of the Padé approximant to exp(2r), in z = -r².
template <int Order, int Parity>
struct PadeSeries {
  static FMGNN_INLINE constexpr double at(int power) {
    double c = power % 2 ? -1 : 1;
    for (int i = 0; i < 2 * power + Parity; ++i) c *= 2.0 * (Order - i) / (2 * Order - i) / (i + 1);
    return c;
  }
};

struct ArtanTailSeries {
  static FMGNN_INLINE constexpr double at(int power) {
    return (power % 2 ? -1.0 : 1.0) / (2 * power + 3);
  }
};

struct ExpSeries {
  static FMGNN_INLINE constexpr double at(int power) {
    double c = 1;
    for (int i = 2; i <= power; ++i) c /= i;
    return c;
  }
};

// tan(√z)/√z, which is tanh(√-z)/√-z below 0. One rational function is exact to rounding on
// -4 <= z <= 1, so nothing special happens at the origin or at k = 0.
template <class T>
FMGNN_INLINE Factor<T> tan_ratio(T z) {
  constexpr int order = kIsDouble<T> ? 13 : 7;
  const auto odd = polynomial<PadeSeries<order, 1>, (order + 1) / 2>(z);
  const auto even = polynomial<PadeSeries<order, 0>, (order + 1) / 2>(z);
  const T inverse = 1 / even.value, value = odd.value * inverse;
  return {value, (odd.slope - value * even.slope) * inverse};
}

// (1 - atan(√z)/√z)/z = 1/3 - z/5 + ..., for |z| <= tan²(π/8).
inline constexpr double kArtanTailRange = 0.1716;
template <class T>
FMGNN_INLINE T artan_tail(T z) {
  return polynomial<ArtanTailSeries, kIsDouble<T> ? 19 : 7>(z).value;
}

// 1.5 * 2^mantissa: adding it rounds to an integer and leaves that integer in the low bits.
template <class T>
inline constexpr Scalar<T> kRounder = Scalar<T>(3 * (int64_t{1} << (kMantissaBits<T> - 1)));

// log(1 + u) for u >= 0: e ln 2 + 2 artanh(t), with 2^e the power of two nearest to 1 + u.
template <class T>
FMGNN_INLINE T log_one_plus(T u) {
  using S = Scalar<T>;
  const Bits<T> exponent = bit_cast<Bits<T>>(u * S(kSqrt2) + S(kSqrt2)) >> kMantissaBits<T>;
  const T power = bit_cast<T>(exponent << kMantissaBits<T>);
  const T e = bit_cast<T>(exponent | bit_cast<Bits<T>>(splat<T>(kRounder<T>))) -
              (kRounder<T> + kExponentBias<T>);
  const T t = (u - (power - 1)) / (u + (power + 1)), z = -t * t;  // |z| < 0.03: a short series
  const T tail = polynomial<ArtanTailSeries, kIsDouble<T> ? 10 : 3>(z).value;
  return e * S(kLn2) + t * (2 - 2 * z * tail);
}

// The angle in [0, π] with this sine and 1 - cosine. It is measured from the nearest of 0, π/2
// and π by the tangent of half the difference, which keeps its digits everywhere.
template <class T>
FMGNN_INLINE T circular_angle(T sine, T versine) {
  using S = Scalar<T>;
  const T cosine = 1 - versine, size = magnitude(cosine);
  const auto upright = size < sine;
  const T rise = select(upright, -cosine, select(cosine < 0, -sine, sine));
  const T t = rise / (1 + select(upright, sine, size)), z = t * t;
  const T base = select(upright, splat<T>(kPi / 2), select(cosine < 0, splat<T>(S(kPi)), T{}));
  return base + t * (2 - 2 * z * artan_tail(z));
}

// The same on either kind of manifold; in a ball the arguments are sinh and cosh - 1.
template <class T>
FMGNN_INLINE T angle(T sine, T versine, bool ball) {
  return ball ? log_one_plus(sine + versine) : circular_angle(sine, versine);
}

// The same where `ball` is a mask, as the lanes have curvatures of their own.
template <class T, class Mask>
  requires(!std::is_integral_v<Mask>)
FMGNN_INLINE T angle(T sine, T versine, Mask ball) {
  T found{};
  if (!all_lanes(ball == 0)) found = log_one_plus(sine + versine);
  if (!all_lanes(ball)) found = select(ball, found, circular_angle(sine, versine));
  return found;
}

// exp(x) for x <= 0, cut to 0 well before it turns subnormal.
template <class T>
FMGNN_INLINE T exp_nonpositive(T x) {
  using S = Scalar<T>;
  constexpr S cutoff = kIsDouble<T> ? -400 : -50;
  const T rounded = at_least(x, cutoff) * S(1 / kLn2) + kRounder<T>;
  const Bits<T> n = bit_cast<Bits<T>>(rounded) - bit_cast<Bits<T>>(splat<T>(kRounder<T>));
  const T power = bit_cast<T>((n + kExponentBias<T>) << kMantissaBits<T>);
  const T rest = x - (rounded - kRounder<T>)*S(kLn2);
  return select(x < cutoff, T{}, power * polynomial<ExpSeries, kIsDouble<T> ? 14 : 8>(rest).value);
}

}  // namespace fmgnn::FMGNN_TARGET
