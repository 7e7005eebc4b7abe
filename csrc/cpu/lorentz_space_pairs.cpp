// All distances on the hyperboloid, and the contrastive loss over them.
//
// With the logits L_ij = -scale · d(x_i, y_j), pair i has two losses:
//
//     log(1 + Σ_{j ≠ i} exp(L_ij - L_ii))        log(1 + Σ_{j ≠ i} exp(L_ji - L_ii))
//
// The rows of x and of y are cut into as many bands. In round s, task t takes band t of y and band
// t + s of x. So no two tasks of a round add to the same sums, and none needs a copy of them.
#include <optional>
#include <vector>

#include "cpu/all_pairs.h"
#include "math/lorentz_space.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using Call = LorentzSpaceContrastiveLossCall;

// Σ exp(logit) for each lane, as exp(peak) · sum.
template <class V>
struct ExpSum {
  static constexpr int lanes = kLanes<Scalar<V>>;
  V peak, sum;

  static ExpSum empty() { return {splat<V>(-1e30), V{}}; }

  __attribute__((noinline)) void add(const V (&logits)[lanes]) {
    V top = peak;
    for (const V& logit : logits) top = select(logit > top, logit, top);
    V added{};
    for (const V& logit : logits) added += exp_nonpositive(logit - top);
    sum = sum * exp_nonpositive(peak - top) + added, peak = top;
  }

  // log(1 + Σ exp(logit - matched)). The sum is at least 1 unless it is empty.
  V loss(V matched) const {
    const V lead = peak - matched, small = exp_nonpositive(-magnitude(lead));
    return at_least(lead, 0) + log_one_plus(select(lead > 0, sum - 1 + small, sum * small));
  }
};

// A gradient that is summed in S: in its own place if it has that type and no ragged rows.
template <class S>
class GradientSums {
 public:
  GradientSums(const Rows& gradient, int64_t rows, int64_t width)
      : gradient_(gradient),
        width_(width),
        pitch_(padded<S>(width)),
        staged_(gradient.data && (element_size(gradient.dtype) != sizeof(S) || pitch_ != width)),
        buffer_(staged_ ? rows * pitch_ : 0) {}

  // Null if the gradient is not wanted.
  S* row(int64_t r) const {
    return gradient_.data ? (staged_ ? buffer_ : static_cast<S*>(gradient_.data)) + r * pitch_
                          : nullptr;
  }
  Prefetcher::Range range(int64_t first, int64_t count) const {
    return {reinterpret_cast<char*>(row(first)), reinterpret_cast<char*>(row(first + count))};
  }
  void clear(int64_t first, int64_t count) const {
    if (gradient_.data) memset(row(first), 0, count * pitch_ * sizeof(S));
  }
  void flush(int64_t rows) const {
    for (int64_t r = 0; staged_ && r < rows; ++r) write_row<S>(gradient_, r, 0, width_, row(r));
  }

 private:
  Rows gradient_;
  int64_t width_, pitch_;
  bool staged_;
  Buffer<S> buffer_;
};

template <class S>
class ContrastiveLoss {
  using V = Vec<S>;
  using Tile = PairTile<lorentz_space::Geodesic, S>;
  static constexpr int lanes = kLanes<S>;
  static constexpr int64_t kChunk = 128;  // rows of y in a tile; at d = 512 it about fills an L2

 public:
  ContrastiveLoss(const Call& call, int threads)
      : call_(call),
        threads_(threads),
        pitch_(padded<S>(call.width)),
        padded_rows_(padded<S>(call.rows)),
        scale_(S(call.k[1])),
        matched_(padded_rows_),
        losses_(2 * padded_rows_) {
    // Up to 8 bands are one chunk high. Past that they grow, which spreads the cost of packing.
    const int64_t chunks = ceil_div(call.rows, kChunk);
    band_rows_ = kChunk * smaller(ceil_div(chunks, 8), larger(4, ceil_div(chunks, kMaxTasks)));
    bands_ = ceil_div(call.rows, band_rows_);
    measure_matched();
  }

  void forward() {
    find_losses();
    for (int64_t i = 0; i < call_.rows; ++i) {
      const S both[lanes + 1] = {losses_[i], losses_[padded_rows_ + i]};
      write_row(call_.out, i, 0, 2, both);
    }
  }

  void backward() {
    const Buffer<S> grads(2 * padded_rows_);
    read_both(call_.grad, grads);
    // A half has too few digits for an exponent.
    const bool is_kept = call_.result.data && element_size(call_.result.dtype) == sizeof(S);
    is_kept ? read_both(call_.result, losses_) : find_losses();

    const GradientSums<S> d_x(call_.grad_x, call_.rows, call_.width);
    const GradientSums<S> d_y(call_.grad_y, call_.rows, call_.width);
    const TaskSums<double> d_scalars(bands_, 2);
    for_tiles([&](Tile& tile, int64_t column, Band band) {
      double* const scalars = d_scalars.of(column / band_rows_);
      double* const d_k = call_.grad_k ? scalars : nullptr;
      if (band.is_first_round) d_y.clear(column, tile.y.count);
      if (band.is_first_round && column == band.first) d_x.clear(column, band.end - column);
      const Buffer<S> own(lanes * pitch_);
      for_blocks(tile, band, [&](int64_t row, const Block<S>& distances) {
        scalars[1] += to_gradients(distances, row, column, tile.y.count, grads);
        S* const sums = d_x.row(row);
        Prefetcher ahead(d_x.range(row, distances.count), {}, {});
        tile.backward(distances, Block<S>::strided(own, pitch_, distances.count), d_y.row(column),
                      d_k, ahead);
        for (int64_t c = 0; sums && c < distances.count * pitch_; c += lanes) {
          add_to(sums + c, load<S>(own + c));
        }
      });
      tile.finish_task(d_y.row(column), d_k);
    });
    d_x.flush(call_.rows), d_y.flush(call_.rows);
    if (call_.grad_k) d_scalars.total(0, 2, call_.grad_k);
  }

 private:
  // Of the rows of x.
  struct Band {
    int64_t first, end;
    bool is_first_round;
  };

  void measure_matched() {
    const lorentz_space::Geodesic<S> geodesic(call_.k);
    const Split split(call_.rows, 2 * (call_.width + 64));
    in_parallel(threads_, split.tasks, [&](TaskQueue& queue) {
      Stage<S> x(call_.x, 1, call_.width), y(call_.y, 1, call_.width);
      for (int64_t task; queue.next(task);) {
        split.for_blocks<S>(task, [&](int64_t first, int count) {
          const Block<S> a = x.read(first, count), b = y.read(first, count);
          for (int r = 0; r < count; ++r) {
            matched_[first + r] =
                S(geodesic.exact_value(pair_products(a.row[r], b.row[r], pitch_)));
          }
        });
      }
    });
  }

  void find_losses() {
    const int64_t blocks = padded_rows_ / lanes;
    const Buffer<ExpSum<V>> sums(2 * blocks);  // by row, then by column
    for (int64_t i = 0; i < 2 * blocks; ++i) sums[i] = ExpSum<V>::empty();
    for_tiles([&](Tile& tile, int64_t column, Band band) {
      for_blocks(tile, band, [&](int64_t row, const Block<S>& distances) {
        for (int64_t c = 0; c < tile.y.count; c += lanes) {
          V logits[lanes];
          for (int r = 0; r < lanes; ++r) {
            logits[r] = logits_at(load<S>(distances.row[r] + c), row + r, column + c);
          }
          sums[blocks + (column + c) / lanes].add(logits);
          transpose(logits);
          sums[row / lanes].add(logits);
        }
      });
    });
    for (int64_t i = 0; i < 2 * blocks; ++i) {
      store(losses_ + i * lanes, sums[i].loss(-scale_ * load<S>(matched_ + i % blocks * lanes)));
    }
  }

  // Replaces each distance by its gradient, and returns the block's share of that of the scale.
  __attribute__((noinline)) double to_gradients(const Block<S>& distances, int64_t row,
                                                int64_t column, int64_t columns,
                                                const S* grads) const {
    V d_scale{};
    for (int r = 0; r < distances.count; ++r) {
      const int64_t i = row + r;
      for (int64_t c = 0; c < columns; c += lanes) {
        const int64_t j = column + c, by_column = padded_rows_ + j;
        const V distance = load<S>(distances.row[r] + c);
        const V row_lead = matched_[i] - distance, column_lead = load<S>(matched_ + j) - distance;
        const V of_row = grads[i] * exp_nonpositive(scale_ * row_lead - losses_[i]);
        const V of_column = load<S>(grads + by_column) *
                            exp_nonpositive(scale_ * column_lead - load<S>(losses_ + by_column));
        const Bits<V> counts = are_negatives(i, j);
        d_scale += select(counts, of_row * row_lead + of_column * column_lead, V{});
        store(distances.row[r] + c, select(counts, -scale_ * (of_row + of_column), V{}));
      }
      if (i < column || i >= column + columns) continue;
      const auto share = [&](int64_t at) { return grads[at] * std::expm1(-losses_[at]); };
      distances.row[r][i - column] = -scale_ * (share(i) + share(padded_rows_ + i));
    }
    return lane_sum(d_scale);
  }

  // For the columns from j: whether their pairs with row i exist and are not matched.
  FMGNN_INLINE Bits<V> are_negatives(int64_t i, int64_t j) const {
    const V lane = lane_numbers<S>();
    return (lane != S(i - j)) & (lane < S(i < call_.rows ? call_.rows - j : 0));
  }

  FMGNN_INLINE V logits_at(V distances, int64_t i, int64_t j) const {
    return select(are_negatives(i, j), -scale_ * distances, splat<V>(-INFINITY));
  }

  // Calls `run(tile, its first row of y, band)` for each chunk of y and each band of x.
  template <class Run>
  void for_tiles(Run run) const {
    const auto end_of = [&](int64_t first) { return smaller(first + band_rows_, call_.rows); };
    // Each thread keeps its tile, since faulting in a new one costs about as much as using it.
    std::vector<std::optional<Tile>> tiles(threads_);
    for (int64_t round = 0; round < bands_; ++round) {
      std::atomic<int> taken = 0;
      in_parallel(threads_, bands_, [&](TaskQueue& queue) {
        std::optional<Tile>& kept = tiles[taken++];
        for (int64_t task; queue.next(task);) {
          const int64_t first = (task + round) % bands_ * band_rows_, start = task * band_rows_;
          for (int64_t column = start; column < end_of(start); column += kChunk) {
            const int64_t count = smaller(kChunk, call_.rows - column);
            Tile& tile =
                kept && kept->y.count == count ? *kept : kept.emplace(count, call_.width, call_.k);
            for (int64_t j = 0; j < count; ++j) {
              read_row<S>(call_.y, column + j, 0, call_.width, tile.y.rows + j * pitch_);
            }
            tile.pack();
            run(tile, column, Band{first, end_of(first), round == 0});
          }
        }
      });
    }
  }

  // Calls `run(its first row, distances)` for each block of the band.
  template <class Run>
  void for_blocks(Tile& tile, Band band, Run run) const {
    Stage<S> x(call_.x, 1, call_.width);
    alignas(kCacheLine) S values[lanes * kChunk];
    for (int64_t row = band.first; row < band.end; row += lanes) {
      const int count = int(smaller(lanes, band.end - row));
      const Block<S> distances = Block<S>::strided(values, kChunk, count);
      Prefetcher ahead(x.range(row + count, band.end), {}, {});
      tile.multiply(x.read(row, count), ahead);
      tile.write_values(distances);
      run(row, distances);
    }
  }

  // From [rows][2] to [2][padded rows].
  void read_both(const Rows& from, S* to) const {
    for (int64_t i = 0; i < call_.rows; ++i) {
      S both[lanes + 1];
      read_row(from, i, 0, 2, both);
      to[i] = both[0], to[padded_rows_ + i] = both[1];
    }
  }

  const Call& call_;
  int threads_;
  int64_t pitch_, padded_rows_, band_rows_, bands_;
  S scale_;
  Buffer<S> matched_, losses_;  // d(x_i, y_i); the losses by row, then by column
};

template <class S>
void contrastive_loss_in(const Call& call, int threads) {
  ContrastiveLoss<S> loss(call, threads);
  call.grad.data ? loss.backward() : loss.forward();
}

}  // namespace

void lorentz_space_cdist(const LorentzSpaceCdistCall& call, int threads) {
  all_pairs<lorentz_space::Geodesic>(call, threads);
}

void lorentz_space_contrastive_loss(const Call& call, int threads) {
  if (call.x.dtype == DType::float64) return contrastive_loss_in<double>(call, threads);
  contrastive_loss_in<float>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
