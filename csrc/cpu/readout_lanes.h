// The readout of a block with one node in each lane, in float32, for fixed landmarks and k.
//
// A lift only scales a vector: x = a v, and y_j = s_j c_j. So
//
//     ‖x - y_j‖² = ‖x‖² + ‖y_j‖² + a cross_j,    cross_j = -2 s_j <v, c_j>
//
// and one copy of the coreset, which stays in the first-level cache, serves all manifolds. No
// lifted point is ever written, and backward's lift is two numbers for each node. With the nodes
// across the lanes no landmark is padding, and no sum over the landmarks needs a shuffle.
//
// That form cancels for a node close to a landmark. Such nodes, and those near an antipode or out
// of range, are reported, and the caller redoes them with readout_rows.h.
#pragma once

#include "cpu/arcs.h"
#include "cpu/lane_block.h"
#include "cpu/masks.h"
#include "cpu/product.h"
#include "generated/calls/coreset_readout.h"
#include "math/attention.h"

namespace fmgnn::FMGNN_TARGET {

// The landmarks, and what each manifold makes of them. All threads share it.
struct SharedCoreset {
  static constexpr int kGroup = kRegisters == 32 ? 4 : 2;  // landmarks side by side

  struct Lifted {
    float of_product, norm2, term;  // -2 s, ‖y‖² and 1/(1 + k‖y‖²)
  };

  // In few dimensions most nodes are close to some landmark. The limits keep a block's numbers in
  // the second-level cache, and the sums over the landmarks short.
  static bool suits(const CoresetReadoutCall& call) {
    return call.v.dtype != DType::float64 && !call.grad_coreset.data && !call.grad_k &&
           call.width > 16 && call.width <= 512 && call.landmarks <= 512;
  }

  explicit SharedCoreset(const CoresetReadoutCall& call)
      : count(call.landmarks),
        grouped(ceil_div(count, kGroup) * kGroup),
        width(call.width),
        pitch(padded<float>(width)),
        rows(count * pitch),
        lifted(call.manifolds * grouped),
        params(make_params<float>(call.k, call.manifolds, call.v.dtype)),
        centered(call.attention == Attention::centered) {
    params.temperature = attention_temperature<float>(call.attention, count);
    for (int64_t j = 0; j < count; ++j)
      read_row<float>(call.coreset, j, 0, width, rows + j * pitch);
    for (int64_t j = 0; j < grouped; ++j) {  // the last group is filled up with the last landmark
      const double length2 = square(rows + smaller(j, count - 1) * pitch);
      for (int m = 0; m < call.manifolds; ++m) {
        const double k = params.k[m], scale = limited_exp(k * length2, reach_limit()).value;
        const double norm2 = scale * scale * length2;
        lifted[m * grouped + j] = {float(-2 * scale), float(norm2), float(1 / (1 + k * norm2))};
        in_range &= length2 < kLargest && norm2 < kLargest;
        least_norm2 = at_most(least_norm2, float(norm2));
      }
    }
  }

  // Squares within these keep every pair in the range of arcs.h.
  static constexpr float kLargest = 1e12f, kLeast = 1e-10f;

  int64_t count, grouped, width, pitch;
  Buffer<float> rows;     // [count][pitch]
  Buffer<Lifted> lifted;  // [M][grouped]
  Params<float> params;
  bool centered, in_range = true;
  float least_norm2 = kLargest;

 private:
  double square(const float* row) const {
    Vec<double> sums{};
    for (int64_t c = 0; c < pitch; c += kLanes<double>) {
      sums += load<double>(row + c) * load<double>(row + c);
    }
    return lane_sum(sums);
  }
};

// Both passes return a bit for each node that must be redone.
template <int M>
class LaneReadout {
  using V = Vec<float>;
  static constexpr int lanes = kLanes<float>, N = SharedCoreset::kGroup;

 public:
  LaneReadout(const SharedCoreset& coreset, bool backward)
      : y_(coreset),
        coordinates_(coreset.pitch),
        products_(padded<float>(coreset.count)),
        distances_(backward * padded<float>(coreset.count)),
        slopes_(backward * coreset.grouped),
        d_e_(backward * padded<float>(coreset.count)) {}

  unsigned forward(const Block<float>& v, const Block<float>& e, Prefetcher& ahead) {
    const unsigned unfit = measure<false>(v, ahead);
    RowState<Forward<Attend<M>>, V> state;
    attend(products_, state);
    write_embeddings(products_, state.coefficients[0], e);
    return unfit;
  }

  // It writes the embeddings too, unless `e` is null.
  unsigned backward(const Block<float>& v, const Block<float>* e, const Block<float>& d_e,
                    const Block<float>& d_v, Prefetcher& ahead) {
    const unsigned unfit = measure<true>(v, ahead);
    for (int64_t j = 0; j < y_.count; j += lanes) read_transposed(d_e, j, d_e_ + j, 1);
    RowState<Backward<Attend<M>>, V> state;
    const V mean_d_e = attend(distances_, state);
    if (e) {
      V shares[M];
      for (int m = 0; m < M; ++m) shares[m] = state.coefficients[m][M];
      write_embeddings(distances_, shares, *e);
    }
    V of_own[M];
    find_weights(state.coefficients, mean_d_e, of_own);
    for (int m = 0; m < M; ++m) {
      const Block<float> from = v.shifted(m * y_.pitch), to = d_v.shifted(m * y_.pitch);
      for (int r = 0; r < v.count; ++r) {
        const float *const row = from.row[r], factor = of_own[m][r];
        float* const d_row = to.row[r];
        for (int64_t c = 0, end = y_.pitch; c < end; c += lanes) {
          store(d_row + c, factor * load<float>(row + c));
        }
      }
      const Matrix<float> weights{numbers(slopes_) + m * lanes, 1, M * lanes};
      const Matrix<float> landmarks{y_.rows, y_.pitch}, sums = Matrix<float>::of(to);
      Product<float>{weights, landmarks, sums, v.count, y_.count, y_.pitch, true}.run(ahead);
    }
    return unfit;
  }

 private:
  using Group = Bundle<V, N>;
  using Table = Buffer<V[M]>;  // for each coordinate or landmark, a vector for each manifold
  using Entries = V (*)[M];

  // A manifold's nodes: ‖v‖², the lift a, ‖x‖² and 1/(1 + k‖x‖²).
  struct Nodes {
    V length2;
    Factor<V> lift;
    V norm2, term;
  };

  static float* numbers(const Table& table) { return reinterpret_cast<float*>(&table[0][0]); }

  // Vector i of `to`, at this stride, gets column `first + i` of the rows. Returns their squares.
  __attribute__((noinline)) static V read_transposed(const Block<float>& rows, int64_t first, V* to,
                                                     int stride) {
    V square[lanes], sums[2] = {};
    FMGNN_UNROLL
    for (int r = 0; r < lanes; ++r) square[r] = load<float>(rows.row[r] + first);
    transpose(square);
    FMGNN_UNROLL
    for (int i = 0; i < lanes; ++i)
      to[i * stride] = square[i], sums[i % 2] += square[i] * square[i];
    return sums[0] + sums[1];
  }

  // Forward, the distances replace the products.
  template <bool Backward>
  unsigned measure(const Block<float>& v, Prefetcher& ahead) {
    Bits<V> fit = y_.in_range ? ~Bits<V>{} : Bits<V>{};
    for (int m = 0; m < M; ++m) {
      Nodes& x = nodes_[m];
      x.length2 = V{};
      for (int64_t c = 0; c < y_.pitch; c += lanes) {
        x.length2 += read_transposed(v, m * y_.pitch + c, &coordinates_[c][m], M);
      }
      const float k = y_.params.k[m];
      x.lift = limited_exp(k * x.length2, reach_limit());
      x.norm2 = x.lift.value * (x.lift.value * x.length2);
      x.term = 1 / (1 + k * x.norm2);
      fit &= (x.length2 + x.norm2 < y_.kLargest) & (x.norm2 + y_.least_norm2 > y_.kLeast) &
             (magnitude(k) * x.length2 < y_.kLargest);
    }
    constexpr int64_t kDepth = 64;  // sums of this length bound the rounding error
    for (int64_t c = 0; c < y_.width; c += kDepth) {
      const Matrix<float> landmarks{y_.rows + c, y_.pitch}, to{numbers(products_), M * lanes};
      const Matrix<float> nodes{numbers(coordinates_) + c * M * lanes, M * lanes};
      const int64_t depth = smaller(kDepth, y_.width - c);
      Product<float>{landmarks, nodes, to, y_.count, depth, M * lanes, c > 0}.run(ahead);
    }
    for (int64_t j = y_.count; j < y_.grouped; ++j) {
      for (int m = 0; m < M; ++m) products_[j][m] = products_[j - 1][m];
    }
    for (int m = 0; m < M; ++m) {
      const Metric<float> metric(y_.params.k[m], false);
      fit &= metric.flat    ? find_distances<Backward, FlatArcs>(m, metric)
             : metric.k < 0 ? find_distances<Backward, BallArcs>(m, metric)
                            : find_distances<Backward, SphereArcs>(m, metric);
    }
    return lane_bits(~fit) & ((1u << v.count) - 1);
  }

  // For backward it also leaves `cross` in place of each product, and the slope ∂d/∂‖x - y‖².
  // Returns the nodes whose pairs all keep their digits.
  template <bool Backward, class Arcs>
  __attribute__((noinline)) Bits<V> find_distances(int m, const Metric<float> metric) {
    constexpr bool is_flat = std::is_same_v<Arcs, FlatArcs>;
    const Arcs arcs(metric);
    const Nodes x = nodes_[m];
    const Entries products = products_, slopes = slopes_,
                  distances = Backward ? distances_ : products_;
    const SharedCoreset::Lifted* y = y_.lifted + m * y_.grouped;
    AllPositive<float> margins;
    V most_sin2{};
    for (int64_t j = 0, end = y_.grouped; j < end; j += N, y += N) {
      Group sin2, terms, values;
      FMGNN_UNROLL
      for (int i = 0; i < N; ++i) {
        const V cross = y[i].of_product * products[j + i][m], norms2 = x.norm2 + y[i].norm2;
        const V difference2 = norms2 + x.lift.value * cross;
        if (Backward) products[j + i][m] = cross;
        // Above an eighth of ‖x‖² + ‖y‖², ‖x - y‖² loses three bits at most.
        margins.add(8 * difference2 - norms2);
        terms.part[i] = is_flat ? splat<V>(1) : x.term * y[i].term;
        sin2.part[i] = difference2 * terms.part[i];
        if (std::is_same_v<Arcs, SphereArcs>) {
          most_sin2 = select(sin2.part[i] > most_sin2, sin2.part[i], most_sin2);
        }
      }
      if constexpr (Backward) {
        const Arc<Group> arc(sin2, is_flat ? terms : 1 - metric.k * sin2);
        const Group slope = arc.by_sin2_if_fitting(metric) * terms;
        FMGNN_UNROLL
        for (int i = 0; i < N; ++i) slopes[j + i][m] = slope.part[i];
      }
      arcs.write(sin2, values);
      FMGNN_UNROLL
      for (int i = 0; i < N; ++i) distances[j + i][m] = values.part[i];
    }
    return margins.lanes() & (1 - metric.k * most_sin2 > 1.0f / 64);
  }

  // Adds up `Count` numbers over the landmarks, to which `add(j, sums)` adds those of landmark j.
  // Short runs are summed apart, for less rounding.
  template <int Count, class Add>
  FMGNN_INLINE void sum_over_landmarks(V (&totals)[Count], Add add) const {
    constexpr int64_t kRun = 12;
    FMGNN_UNROLL
    for (V& total : totals) total = V{};
    for (int64_t first = 0, count = y_.count; first < count; first += kRun) {
      V sums[Count] = {};
      for (int64_t j = first, end = smaller(count, first + kRun); j < end; ++j) add(j, sums);
      FMGNN_UNROLL
      for (int i = 0; i < Count; ++i) totals[i] += sums[i];
    }
  }

  // Centers the distances if that is asked for, and finds the attention's coefficients. In backward
  // it returns what centering takes from the incoming gradient.
  template <class Pass>
  __attribute__((noinline)) V attend(Entries distances, RowState<Pass, V>& state) const {
    constexpr int sources = Pass::sources;
    const V* const d_e = d_e_;
    V origins[M] = {}, means[sources] = {};
    if (y_.centered) {
      // Summing from the first distance keeps the digits that centering is about to expose.
      FMGNN_UNROLL
      for (int m = 0; m < M; ++m) origins[m] = distances[0][m];
      sum_over_landmarks(means, [&](int64_t j, auto& sums) __attribute__((always_inline)) {
        FMGNN_UNROLL
        for (int m = 0; m < M; ++m) sums[m] += distances[j][m] - origins[m];
        if constexpr (Pass::backward) sums[M] += d_e[j];
      });
      FMGNN_UNROLL
      for (V& mean : means) mean /= float(y_.count);
    }
    V dots[M * sources];
    sum_over_landmarks(dots, [&](int64_t j, auto& sums) __attribute__((always_inline)) {
      V rows[sources];
      FMGNN_UNROLL
      for (int m = 0; m < M; ++m)
        distances[j][m] = rows[m] = distances[j][m] - origins[m] - means[m];
      if constexpr (Pass::backward) rows[M] = d_e[j];
      for_pairs<Pass>([&](int a, int b) { sums[a * sources + b] += rows[a] * rows[b]; });
    });
    for_pairs<Pass>([&](int a, int b) { state.dots[a][b] = dots[a * sources + b]; });
    scalar_stage(y_.params, state);
    return Pass::backward ? means[sources - 1] : V{};
  }

  // Lanes past the block's count repeat its last node, so they may be written too.
  __attribute__((noinline)) void write_embeddings(Entries distances, const V (&shares)[M],
                                                  const Block<float>& e) const {
    for (int64_t j = 0, count = y_.count; j < count; j += lanes) {
      V square[lanes];
      FMGNN_UNROLL
      for (int i = 0; i < lanes; ++i) {
        square[i] = shares[0] * distances[j + i][0];
        FMGNN_UNROLL
        for (int m = 1; m < M; ++m) square[i] += shares[m] * distances[j + i][m];
      }
      transpose(square);
      FMGNN_UNROLL
      for (int r = 0; r < lanes; ++r) store(e.row[r] + j, square[r]);
    }
  }

  // The gradient of a node's v is of_own v + Σ_j weight_j c_j. The weights replace the slopes.
  // `mix` gives the gradients of the distances, from the distances themselves and from d_e.
  __attribute__((noinline)) void find_weights(const V (&mix)[M][M + 1], V mean_d_e,
                                              V (&of_own)[M]) {
    const V* const d_e = d_e_;
    const Entries distances = distances_, crosses = products_, slopes = slopes_;
    const SharedCoreset::Lifted* const lifted = y_.lifted;
    const int64_t grouped = y_.grouped;
    V totals[3 * M];  // of g, g ‖y‖² and g cross, with g the gradient of ‖x - y‖²
    sum_over_landmarks(totals, [&](int64_t j, auto& sums) __attribute__((always_inline)) {
      V sources[M + 1];
      FMGNN_UNROLL
      for (int n = 0; n <= M; ++n) sources[n] = n < M ? distances[j][n] : d_e[j] - mean_d_e;
      FMGNN_UNROLL
      for (int m = 0; m < M; ++m) {
        V d_distance = mix[m][0] * sources[0];
        FMGNN_UNROLL
        for (int n = 1; n <= M; ++n) d_distance += mix[m][n] * sources[n];
        const SharedCoreset::Lifted& y = lifted[m * grouped + j];
        const V g = d_distance * slopes[j][m];
        sums[3 * m] += g, sums[3 * m + 1] += g * y.norm2, sums[3 * m + 2] += g * crosses[j][m];
        slopes[j][m] = g * nodes_[m].lift.value * y.of_product;
      }
    });
    for (int m = 0; m < M; ++m) {
      const Nodes& x = nodes_[m];
      const float k = y_.params.k[m];
      const V a = x.lift.value, *const sums = totals + 3 * m;
      // ‖x‖² acts on each ‖x - y‖², and on the term that multiplies them all.
      const V d_norm2 = sums[0] - k * x.term * (sums[0] * x.norm2 + sums[1] + a * sums[2]);
      const V d_lift = 2 * d_norm2 * (a * x.length2) + sums[2];
      of_own[m] = 2 * (d_norm2 * a * a + d_lift * x.lift.slope * k);
    }
  }

  const SharedCoreset& y_;
  Nodes nodes_[M];
  Table coordinates_, products_, distances_, slopes_;
  Buffer<V> d_e_;
};

}  // namespace fmgnn::FMGNN_TARGET
