// With sin_k(d/2)² = ‖x - y‖²/((1 + k‖x‖²)(1 + k‖y‖²)), one space needs no function of an angle.
#include "cpu/index.h"

#include <algorithm>

#include "cpu/parallel.h"
#include "cpu/prefetch.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

// usearch does not align its records.
template <class T>
FMGNN_INLINE T read(const char* from, int64_t place = 0) {
  T value;
  memcpy(&value, from + place * sizeof(T), sizeof(T));
  return value;
}

// Adds the halves of a vector until one lane is left, for a short chain of dependent steps.
template <class S, int Lanes>
FMGNN_INLINE S folded(VectorOf<S, Lanes> parts) {
  if constexpr (Lanes == 2) {
    return parts[0] + parts[1];
  } else {
    VectorOf<S, Lanes / 2> half[2];
    memcpy(half, &parts, sizeof parts);
    return folded<S, Lanes / 2>(half[0] + half[1]);
  }
}

template <class S, class E>
FMGNN_INLINE S sum_of_squares(const E* x, const E* y, int64_t width) {
  constexpr int lanes = kLanes<S>;
  const auto square = [&](int64_t first, int64_t count) {
    const Vec<S> difference = load<S>(x + first, count) - load<S>(y + first, count);
    return difference * difference;
  };
  Vec<S> even{}, odd{};
  int64_t i = 0;
  for (; i + 2 * lanes <= width; i += 2 * lanes) {
    even += square(i, lanes), odd += square(i + lanes, lanes);
  }
  for (; i < width; i += lanes) even += square(i, smaller(lanes, width - i));
  return folded<S, lanes>(even + odd);
}

// ‖x - y‖². A sum that leaves the range of a float is redone in double.
template <class E>
FMGNN_INLINE double square_difference(const char* a, const char* b, int64_t width) {
  const E *x = reinterpret_cast<const E*>(a), *y = reinterpret_cast<const E*>(b);
  if constexpr (!kIsDouble<E>) {
    const float sum = sum_of_squares<float>(x, y, width);
    if (sum > 1e-30f && sum < 1e30f) return sum;
  }
  return sum_of_squares<double>(x, y, width);
}

// (d/2)², from sin_k(d/2)².
FMGNN_INLINE double half_arc_squared(double sin2, double k) {
  const double z = std::abs(k) * sin2, sine = std::sqrt(z);
  if (z < 1e-9) return sin2;
  const double arc = k < 0 ? std::log(sine + std::sqrt(1 + z)) : std::asin(at_most(sine, 1));
  return arc * arc / std::abs(k);
}

// usearch compares floats. The upper half of a positive double, read as a float, has the double's
// order over its whole range, and keeps 20 bits of it.
FMGNN_INLINE float in_same_order(double value) {
  return bit_cast<float>(uint32_t(bit_cast<uint64_t>(at_most(value, 1e300)) >> 32));
}

template <class E, bool IsProduct>
FMGNN_INLINE float metric(const void* first, const void* second, size_t words) {
  const char *a = static_cast<const char*>(first), *b = static_cast<const char*>(second);
  const auto of_a = read<RecordHead>(a), of_b = read<RecordHead>(b);
  const bool is_search = of_a.row < 0 || of_b.row < 0;
  const int64_t factors = IsProduct ? of_a.factors : 1;
  const int64_t curvatures = sizeof(RecordHead) + factors * sizeof(RecordScale);
  const int64_t coordinates = curvatures + IsProduct * factors * sizeof(double);
  const int64_t bytes = (4 * words - coordinates) / factors;

  double total = 0;
  for (int64_t f = 0; f < factors; ++f) {
    const auto x = read<RecordScale>(a + sizeof(RecordHead), f);
    const auto y = read<RecordScale>(b + sizeof(RecordHead), f);
    const double scale =
        is_search ? double(x.to_search) * y.to_search : double(x.to_link) * y.to_link;
    const int64_t start = coordinates + f * bytes;
    const double sin2 =
        square_difference<E>(a + start, b + start, bytes / sizeof(E)) * scale * scale;
    total += IsProduct ? half_arc_squared(sin2, read<double>(a + curvatures, f)) : sin2;
  }
  // Equal points are strung out on a minute line, in the order of their rows. At a distance of 0
  // none would stand in for another, and they would fill each other's lists of links.
  if (total == 0) total = 1e-300 * std::abs(double(of_a.row) - of_b.row);
  return in_same_order(total);
}

template <class E, bool IsProduct>
void scan(const ScanCall& call, int threads) {
  constexpr int64_t kQueriesInTask = 8, kBytesAhead = 4096;
  constexpr uint64_t kNone = UINT64_MAX;
  const int64_t bytes = 4 * call.words;
  in_parallel(threads, ceil_div(call.rows, kQueriesInTask), [&](TaskQueue& queue) {
    for (int64_t task; queue.next(task);) {
      const int64_t first = task * kQueriesInTask;
      for (int64_t i = first; i < smaller(call.rows, first + kQueriesInTask); ++i) {
        // The result begins as a heap of the metric's bits above the row's, with the worst on top.
        uint64_t* const best = reinterpret_cast<uint64_t*>(call.out + i * call.count);
        uint64_t* const end = best + call.count;
        std::fill(best, end, kNone);
        for (int64_t probe = 0; probe < call.probes; ++probe) {
          auto [record, size] = call.cells[i * call.probes + probe];
          for (; size > 0; --size, record += bytes) {
            if (size * bytes > kBytesAhead + bytes) prefetch(record + kBytesAhead, bytes);
            const float value = metric<E, IsProduct>(call.queries + i * bytes, record, call.words);
            const uint64_t key =
                uint64_t{bit_cast<uint32_t>(value)} << 32 | read<RecordHead>(record).row;
            if (key >= *best) continue;
            std::pop_heap(best, end);
            end[-1] = key;
            std::push_heap(best, end);
          }
        }
        for (uint64_t* key = best; key < end; ++key) *key = *key == kNone ? kNone : uint32_t(*key);
      }
    }
  });
}

template <class E, bool IsProduct>
constexpr IndexKernels kKernelsOf{metric<E, IsProduct>, scan<E, IsProduct>};

}  // namespace

extern const IndexKernelTable kIndexKernels{{
    {kKernelsOf<float, false>, kKernelsOf<double, false>},
    {kKernelsOf<float, true>, kKernelsOf<double, true>},
}};

}  // namespace fmgnn::FMGNN_TARGET
