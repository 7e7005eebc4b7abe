// The one skeleton of the ops on all pairs. A sweep packs a chunk of y, multiplies each block of x
// with it, and hands the tile to a reduction while it is in cache:
//
//     all_pairs.h      stores it
//     log_sum_exp.h    a running log-sum-exp by row and by column
//     top_k.h          a running top-k for each row
//     closer_rows.h    counts the columns that are closer than a row's targets
//
// entity_sweep.h has the reductions for rows that each have their own curvature.
//
// A backward pass is another sweep, which recomputes the tiles. Each op cuts its pairs into tasks
// so that no two add to the same sums.
#pragma once

#include <bit>
#include <memory>
#include <vector>

#include "cpu/pair_tile.h"
#include "cpu/parallel.h"

namespace fmgnn::FMGNN_TARGET {

struct PairInputs {
  Rows x, y;
  Rows bias;        // absent, or a number for each row of y that is added to its pairs' values
  const double* k;  // one for each factor
  int64_t width;
  int64_t factors = 1;  // of a product of spaces, whose points lie side by side in a row
};

// The rows from `first` to `end`, or those that `index` names at these places.
struct Span {
  int64_t first = 0, end = 0;
  const int64_t* index = nullptr;

  int64_t size() const { return end - first; }
  int64_t row_at(int64_t place) const { return index ? index[place] : place; }
  // The part of this number, if each is `length` long.
  Span part(int64_t number, int64_t length) const {
    return {smaller(first + number * length, end), smaller(first + (number + 1) * length, end),
            index};
  }
  bool operator==(const Span&) const = default;
};

// For the gradient of a count. `rows` is contiguous, or absent.
inline void clear_rows(const Rows& rows, int64_t count) {
  if (rows.data) memset(rows.data, 0, count * rows.stride * element_size(rows.dtype));
}

// A reduction has `take(sweep, rows, columns, ahead)`, which is called for each tile. It may
// replace these defaults.
struct Reduction {
  ProductForm form() const { return ProductForm::by_matrices; }
  // Memory to fetch while the tile of these rows is multiplied.
  Prefetcher::Range reads_or_writes(Span) const { return {}; }
  Prefetcher::Range also_writes(Span) const { return {}; }
  template <class Sweep>
  void finish_chunk(Sweep&, Span) const {}
};

// A thread keeps one for all its tasks, since faulting in a new one costs as much as using it. A
// top-k gives it a PairScreen as its tile, and the ops on entities an EntityTile.
template <template <class> class Function, class S, class Tile = PairTile<Function, S>>
class PairSweep {
  static constexpr int lanes = kLanes<S>;

 public:
  // `chunk` is the most columns of a tile. A tile gets `more` after its usual arguments.
  template <class... More>
  PairSweep(const PairInputs& inputs, int64_t chunk, const More&... more)
      : inputs_(inputs),
        chunk_(chunk),
        pitch_(padded<S>(inputs.width)),
        x_(inputs.x, inputs.factors, inputs.width),
        bias_(inputs.bias.data ? padded<S>(chunk) : 0),
        of_factor_(inputs.factors > 1 ? lanes * padded<S>(chunk) : 0) {
    for (int64_t factor = 0; factor < inputs.factors; ++factor) {
      tiles_.push_back(std::make_unique<Tile>(chunk, inputs.width, inputs.k + factor, more...));
      if constexpr (kIsDouble<S> && HasSpareDigits<Tile>) {
        if (inputs.x.dtype != DType::float64) tiles_.back()->use_spare_digits();
      }
    }
  }

  template <class Reduce>
  void run(Span rows, Span columns, Reduce& reduction) {
    for (int64_t number = 0; number * chunk_ < columns.size(); ++number) {
      const Span chunk = columns.part(number, chunk_);
      if (chunk.index || chunk != packed_) pack(chunk, reduction.form());
      for (int64_t first = rows.first; first < rows.end; first += lanes) {
        const Span block{first, smaller(first + lanes, rows.end), rows.index};
        Prefetcher ahead(block.end < rows.end ? next_rows(block, rows) : next_chunk(chunk, columns),
                         reduction.reads_or_writes(block), reduction.also_writes(block));
        multiply(block, reduction.form(), ahead);
        reduction.take(*this, block, chunk, ahead);
      }
      reduction.finish_chunk(*this, chunk);
    }
  }

  // What follows is for a reduction's `take`.

  Tile& tile() const { return *tiles_[0]; }
  const S* bias() const { return bias_; }  // of the chunk, or null

  // With the bias. In a product, a value is the root of the sum of the factors' squares.
  void write_values(const Block<S>& out) const {
    if (tiles_.size() == 1) {
      tile().write_values(out);
    } else {
      write_squares(out);
      update(out, [](Vec<S> square, int, int64_t) { return root(square); });
    }
    if (!bias()) return;
    update(out, [&](Vec<S> value, int, int64_t c) { return value + load<S>(bias_ + c); });
  }

  // The sums of the factors' squared values.
  void write_squares(const Block<S>& out) const {
    tile().write_values(out);
    update(out, [](Vec<S> value, int, int64_t) { return value * value; });
    for (size_t factor = 1; factor < tiles_.size(); ++factor) {
      const Block<S> values = Block<S>::strided(of_factor_, padded<S>(chunk_), out.count);
      tiles_[factor]->write_values(values);
      update(out, [&](Vec<S> sum, int r, int64_t c) {
        const Vec<S> value = load<S>(values.row[r] + c);
        return sum + value * value;
      });
    }
  }

 private:
  Prefetcher::Range next_rows(Span block, Span rows) const {
    return rows.index ? Prefetcher::Range{} : x_.range(block.end, rows.end);
  }

  Prefetcher::Range next_chunk(Span chunk, Span columns) const {
    const Rows& y = inputs_.y;
    if (columns.index || y.stride != inputs_.factors * inputs_.width) return {};
    const char* const data = static_cast<const char*>(y.data);
    const int64_t bytes = y.stride * element_size(y.dtype);
    return {data + chunk.end * bytes, data + smaller(chunk.end + chunk_, columns.end) * bytes};
  }

  // Points `y.rows` at a factor of the chunk: where it lies if it has their form, else at a copy.
  void read_chunk(Span chunk, int64_t factor, Landmarks<S>& y) const {
    const Rows from = inputs_.y;
    const int64_t width = y.width, pitch = y.pitch;
    y.resize(chunk.size());
    if (!chunk.index && element_size(from.dtype) == sizeof(S) && from.stride == pitch &&
        width == pitch && inputs_.factors == 1) {
      y.rows = static_cast<S*>(from.data) + chunk.first * pitch;
      return;
    }
    S* to = y.rows = y.own_rows;
    with_element(from.dtype, [&]<class E>() {
      for (int64_t place = chunk.first; place < chunk.end; ++place, to += pitch) {
        const E* row = static_cast<E*>(from.data) + chunk.row_at(place) * from.stride;
        row += factor * width;
        int64_t c = 0;
        for (; c + lanes <= width; c += lanes) store(to + c, load<S>(row + c));
        if (c < width) store(to + c, load<S>(row + c, width - c));
      }
    });
  }

  __attribute__((noinline)) void pack(Span chunk, ProductForm form) {
    for (size_t factor = 0; factor < tiles_.size(); ++factor) {
      read_chunk(chunk, factor, tiles_[factor]->y);
      tiles_[factor]->pack(form);
    }
    with_element(inputs_.bias.dtype, [&]<class E>() {
      const E* const from = static_cast<E*>(inputs_.bias.data);
      for (int64_t j = 0; from && j < chunk.size(); ++j) {
        bias_[j] = load<S>(from + chunk.row_at(chunk.first + j) * inputs_.bias.stride, 1)[0];
      }
    });
    packed_ = chunk;
  }

  __attribute__((noinline)) void multiply(Span rows, ProductForm form, Prefetcher& ahead) {
    if constexpr (requires { tile().multiply(rows, ahead); }) {  // it has its own copy of x
      tile().multiply(rows, ahead);
    } else {
      const Block<S> x = rows.index ? gather(rows) : x_.read(rows.first, rows.size());
      for (size_t factor = 0; factor < tiles_.size(); ++factor) {
        tiles_[factor]->multiply(x.shifted(factor * pitch_), ahead, form);
      }
    }
  }

  // A matrix product needs its rows at even steps, so these suit only `ProductForm::direct`.
  Block<S> gather(Span rows) { return x_.gather(rows.index + rows.first, rows.size()); }

  // Replaces each vector of `out` by `change(vector, row, its first column)`.
  template <class Change>
  FMGNN_INLINE void update(const Block<S>& out, Change change) const {
    for (int r = 0; r < out.count; ++r) {
      S* const row = out.row[r];
      for (int64_t c = 0, end = packed_.size(); c < end; c += lanes) {
        store(row + c, change(load<S>(row + c), r, c));
      }
    }
  }

  PairInputs inputs_;
  int64_t chunk_, pitch_;
  Stage<S> x_;
  Buffer<S> bias_, of_factor_;
  std::vector<std::unique_ptr<Tile>> tiles_;  // one for each factor
  Span packed_;
};

// The share of the pairs that a tile in float would redo one by one, from an even sample. It is 0
// for a call that is too small for a sample to pay.
template <template <class> class Function>
double unfit_share(const PairInputs& inputs, int64_t rows, int64_t columns) {
  constexpr int64_t kRows = 16, kColumns = 64;
  if (rows < kRows || columns < kColumns || rows * columns < 64 * kRows * kColumns) return 0;
  PairInputs sample = inputs;
  sample.x.stride *= rows / kRows, sample.y.stride *= columns / kColumns;
  struct : Reduction {
    int64_t fitting = 0;

    void take(PairSweep<Function, float>& sweep, Span, Span, Prefetcher&) {
      for (int i = 0; i < kColumns; ++i) {
        const auto fit = sweep.tile().fit_at(i % kLanes<float>, i / kLanes<float>);
        fitting += std::popcount(lane_bits(fit));
      }
    }
  } count;
  PairSweep<Function, float>(sample, kColumns).run({0, kRows}, {0, kColumns}, count);
  return 1 - double(count.fitting) / (kRows * kColumns);
}

// Tiles in double take about twice as long, so narrower input takes them only above this share.
inline constexpr double kMostUnfit = 1.0 / 8;

template <template <class> class Function>
bool needs_double(const PairInputs& inputs, int64_t rows, int64_t columns) {
  if (inputs.x.dtype == DType::float64) return true;
  if constexpr (HasSpareDigits<Function<double>>) {
    return unfit_share<Function>(inputs, rows, columns) > kMostUnfit;
  }
  return false;
}

// A chunk of columns that is whole panels, and stays in the L2 cache with all that goes with it.
template <class S>
int64_t chunk_for(int64_t columns, int64_t width) {
  constexpr int64_t panel = Landmarks<S>::kPanel;
  return larger(1, smaller(columns, larger(1, smaller(256, (1 << 15) / width) / panel) * panel));
}

// The tasks of a search. Its result is exact, so unlike a sum it may be cut by the number of
// threads: into runs of rows and, where those are too few, into parts of the columns.
template <class S>
struct SearchTasks {
  static constexpr int64_t kMostRows = 1024, kLeastRows = 128;  // that share the cost of packing

  int64_t rows, columns, chunk, rows_each, columns_each, parts, tasks;

  // The reduction keeps up to `kept` entries for each row of a task.
  SearchTasks(const PairInputs& inputs, int64_t rows, int64_t columns, int64_t kept, int threads)
      : rows(rows), columns(columns) {
    const int64_t width = inputs.factors * inputs.width;
    chunk = chunk_for<S>(columns, width);
    const double work = double(rows + 16) * columns * (width + 16) / (64 * kTaskWork);
    const int64_t wanted = threads > 1 ? int64_t(std::clamp(work, 1.0, 2.0 * threads)) : 1;
    const int64_t most_rows = smaller(kMostRows, ceil_div(1 << 18, kept));
    rows_each = padded<S>(smaller(most_rows, larger(kLeastRows, ceil_div(rows, wanted))));
    const int64_t runs = ceil_div(rows, rows_each);
    const int64_t share = larger(4 * kept, ceil_div(columns, ceil_div(wanted, runs)));
    columns_each = ceil_div(share, chunk) * chunk;
    parts = larger(1, ceil_div(columns, columns_each));
    tasks = runs * parts;
  }

  Span rows_of(int64_t task, const int64_t* index = nullptr) const {
    return Span{0, rows, index}.part(task / parts, rows_each);
  }
  Span columns_of(int64_t task) const { return Span{0, columns}.part(task % parts, columns_each); }
};

}  // namespace fmgnn::FMGNN_TARGET
