// For each row of x, the sum of |d/length - 1| over the rows of y, in a product of spaces. Each
// factor has a PairTile in double; their distances meet a block of rows at a time.
#include "generated/calls/distortion.h"

#include <deque>

#include "cpu/pair_tile.h"
#include "cpu/parallel.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {
namespace {

using V = Vec<double>;
constexpr int lanes = kLanes<double>;

// One factor's distances from a block of rows of x to all of y.
struct FactorTile {
  PairTile<Geodesic, double> tile;
  Buffer<double> x, distances;

  FactorTile(const DistortionCall& call, int64_t factor)
      : tile(call.columns, call.width, call.k + factor),
        x(lanes * tile.y.pitch),
        distances(lanes * tile.y.blocks * lanes) {
    for (int64_t j = 0; j < call.columns; ++j) {
      read_row<double>(call.y, j, factor * call.width, call.width, tile.y.rows + j * tile.y.pitch);
    }
    tile.pack();
  }

  // The tile writes whole groups of rows, so each lane needs a row of its own.
  Block<double> distance_rows() const {
    return Block<double>::strided(distances, tile.y.blocks * lanes, lanes);
  }
};

class BlockLoss {
 public:
  explicit BlockLoss(const DistortionCall& call)
      : call_(call),
        pitch_(padded<double>(call.width)),
        padded_columns_(padded<double>(call.columns)),
        lengths_(padded_columns_),
        d_x_(lanes * pitch_) {
    for (int64_t factor = 0; factor < call.factors; ++factor) factors_.emplace_back(call, factor);
  }

  void measure(int64_t first, int count) {
    first_ = first, count_ = count;
    for (int64_t start = 0; FactorTile& factor : factors_) {
      for (int r = 0; r < count; ++r) {
        read_row<double>(call_.x, first + r, start, call_.width, factor.x + r * pitch_);
      }
      Prefetcher nothing;
      factor.tile.multiply(Block<double>::strided(factor.x, pitch_, count), nothing);
      factor.tile.write_values(factor.distance_rows());
      start += call_.width;
    }
  }

  void write_sums() {
    V sums[lanes] = {};
    for_pairs([&](int r, int64_t, Bits<V> counts, V distance, V inverse_length) {
      const V error = distance * inverse_length - 1;
      sums[r] += select(counts, call_.squared ? error * error : magnitude(error), V{});
    });
    write_column(call_.out, first_, count_, lane_sums(sums));
  }

  // `d_y` is [factors][columns][pitch] and `d_k` is [factors]. Either may be null.
  void backward(double* d_y, double* d_k) {
    const V grad = read_column<double>(call_.grad, first_, count_);
    for_pairs([&](int r, int64_t j, Bits<V> counts, V distance, V inverse_length) {
      const V error = distance * inverse_length - 1;
      const V sign = select(error > 0, splat<V>(1), select(error < 0, splat<V>(-1), error));
      const V d_distance = grad[r] * (call_.squared ? 2 * error : sign) * inverse_length;
      const V per_distance = select(distance == 0, V{}, d_distance / distance);
      for (FactorTile& factor : factors_) {  // each distance makes way for its gradient
        double* const own = factor.distances + r * padded_columns_ + j;
        store(own, select(counts, per_distance * load<double>(own), V{}));
      }
      if (!call_.grad_lengths.data) return;
      store(lengths_ + j, select(counts, -d_distance * distance * inverse_length, V{}));
      if (j + lanes < padded_columns_) return;
      write_row<double>(call_.grad_lengths, first_ + r, 0, call_.columns, lengths_);
    });
    for (int64_t f = 0; f < call_.factors; ++f) {
      Prefetcher nothing;
      const auto grads = Block<double>::strided(factors_[f].distances, padded_columns_, count_);
      factors_[f].tile.backward(grads, Block<double>::strided(d_x_, pitch_, count_), of(f, d_y),
                                d_k ? d_k + f : nullptr, nothing);
      for (int r = 0; call_.grad_x.data && r < count_; ++r) {
        write_row<double>(call_.grad_x, first_ + r, f * call_.width, call_.width,
                          d_x_ + r * pitch_);
      }
    }
  }

  void finish_task(double* d_y, double* d_k) {
    for (int64_t f = 0; f < call_.factors; ++f) {
      factors_[f].tile.finish_task(of(f, d_y), d_k ? d_k + f : nullptr);
    }
  }

 private:
  double* of(int64_t factor, double* d_y) const {
    return d_y ? d_y + factor * call_.columns * pitch_ : nullptr;
  }

  // Calls `run(row, first column, which pairs count, distances, 1/lengths)`. The padding has the
  // length 0, so it does not count.
  template <class Run>
  FMGNN_INLINE void for_pairs(Run run) {
    for (int r = 0; r < count_; ++r) {
      read_row<double>(call_.lengths, first_ + r, 0, call_.columns, lengths_);
      for (int64_t j = 0; j < padded_columns_; j += lanes) {
        V distance{}, sum{};
        for (const FactorTile& factor : factors_) {
          distance = load<double>(factor.distances + r * padded_columns_ + j);
          sum += distance * distance;
        }
        const V length = load<double>(lengths_ + j);
        const Bits<V> counts = ~((length <= 0) | (length == INFINITY));
        run(r, j, counts, call_.factors > 1 ? root(sum) : distance, 1 / length);
      }
    }
  }

  const DistortionCall& call_;
  int64_t pitch_, padded_columns_, first_ = 0;
  int count_ = 0;
  std::deque<FactorTile> factors_;  // which cannot be moved
  Buffer<double> lengths_, d_x_;
};

}  // namespace

void distortion(const DistortionCall& call, int threads) {
  const int64_t width = call.width, pitch = padded<double>(width);
  const int64_t y_size = call.grad_y.data ? call.factors * call.columns * pitch : 0;
  // A task's sums for y cost as much as a few of its rows, so it takes at least 128.
  const int64_t max_tasks =
      smaller(max_tasks_keeping(y_size * sizeof(double)), ceil_div(call.rows, 128));
  const Split split(call.rows, call.factors * call.columns * (width + 16) / 16, max_tasks);
  const TaskSums<double> y_sums(split.tasks, y_size);
  const TaskSums<double> k_sums(split.tasks, call.grad_k ? call.factors : 0);

  in_parallel(threads, split.tasks, [&](TaskQueue& queue) {
    BlockLoss loss(call);
    for (int64_t task; queue.next(task);) {
      double* const d_y = y_size ? y_sums.of(task) : nullptr;
      double* const d_k = call.grad_k ? k_sums.of(task) : nullptr;
      split.for_blocks<double>(task, [&](int64_t first, int count) {
        loss.measure(first, count);
        call.grad.data ? loss.backward(d_y, d_k) : loss.write_sums();
      });
      if (call.grad.data) loss.finish_task(d_y, d_k);
    }
  });

  if (call.grad_k) k_sums.total(0, call.factors, call.grad_k);
  Buffer<double> total(y_size);
  y_sums.total(0, y_size, total);
  for (int64_t row = 0; row < y_size / pitch; ++row) {
    write_row<double>(call.grad_y, row % call.columns, row / call.columns * width, width,
                      total + row * pitch);
  }
}

}  // namespace fmgnn::FMGNN_TARGET
