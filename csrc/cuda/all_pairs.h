// A pair function of all pairs of a row of x and a row of y. Forward is one kernel. Backward is one
// for the pairs, and one for each gradient that is wanted.
#pragma once

#include <algorithm>
#include <numeric>

#include "cuda/pair_tile.h"
#include "cuda/pair_tile_back.h"
#include "cuda/partials.h"

namespace fmgnn::gpu {

template <class Function, bool Backward, class S, class Call>
void run_pairs(PairsPlan<S, Call> plan, const Context& context) {
  const Launcher<PairsPlan<S, Call>> launch(context, pairs_kernel<Function, S, Call, Backward>,
                                            kTileThreads, sizeof(PairsMemory<Function, S>));
  const int64_t tiles = plan.call.batches * plan.x_tiles * plan.y_tiles;
  int blocks = std::min<int64_t>(tiles, launch.resident_blocks());
  // If the two counts share no factor, every block takes its turn at y's short last tile.
  while (blocks < tiles && std::gcd(blocks, plan.y_tiles) > 1) --blocks;

  double* const grad_k = Backward ? plan.call.grad_k : nullptr;
  if (grad_k) plan.partials = context.workspace<double>(blocks);
  launch(blocks, plan);
  if (grad_k) sum_partials({plan.partials, blocks, 1, 1, {grad_k, DType::float64}}, context);
}

template <class Function, class S, class Call>
void run_gradient(const PairsPlan<S, Call>& pairs, bool owns_x, const Context& context) {
  const Call& call = pairs.call;
  const Rows& gradient = owns_x ? call.grad_x : call.grad_y;
  if (!gradient.data) return;
  const Side x{call.x, call.rows, pairs.x_tiles}, y{call.y, call.columns, pairs.y_tiles};
  GradientPlan<S, Call> plan{.call = call,
                             .owns_x = owns_x,
                             .own = owns_x ? x : y,
                             .other = owns_x ? y : x,
                             .d_product = pairs.d_product,
                             .d_norm2 = owns_x ? pairs.d_x_norm2 : pairs.d_y_norm2,
                             .slabs = ceil_div<int64_t>(call.width, kTile),
                             .splits = 1,
                             .result = gradient};

  // Few own points and many others, as with a coreset, would leave most of the device idle.
  const Launcher<GradientPlan<S, Call>> launch(context, gradient_kernel<Function, S, Call>,
                                               kTileThreads, sizeof(GradientMemory<S>));
  const int64_t resident = launch.resident_blocks(), points = call.batches * plan.own.count;
  plan.splits = std::clamp<int64_t>(resident / plan.jobs(), 1, plan.other.tiles);
  double* partials = nullptr;
  if (plan.splits > 1) {
    partials = context.workspace<double>(plan.splits * points * call.width);
    plan.result = {partials, DType::float64, call.width};
  }
  launch(std::min(plan.jobs(), resident), plan);
  if (partials) sum_partials({partials, plan.splits, points, call.width, gradient}, context);
}

template <class Function, class S, class Call>
void all_pairs_in(const Call& call, const Context& context) {
  PairsPlan<S, Call> plan{};
  plan.call = call;
  plan.x_tiles = ceil_div<int64_t>(call.rows, kTile);
  plan.y_tiles = ceil_div<int64_t>(call.columns, kTile);
  if (!call.grad.data) return run_pairs<Function, false>(plan, context);

  plan.d_product = context.workspace<S>(call.batches * call.rows * call.columns);
  plan.d_x_norm2 = context.workspace<S>(call.batches * plan.y_tiles * call.rows);
  plan.d_y_norm2 = context.workspace<S>(call.batches * plan.x_tiles * call.columns);
  run_pairs<Function, true>(plan, context);
  run_gradient<Function>(plan, true, context);
  run_gradient<Function>(plan, false, context);
}

// `call` has the fields of a CdistCall.
template <template <class> class Function, class Call>
void all_pairs(const Call& call, const Context& context) {
  if (call.batches * call.rows * call.columns == 0) throw std::invalid_argument("no pairs");
  if (call.x.dtype == DType::float64) return all_pairs_in<Function<double>, double>(call, context);
  all_pairs_in<Function<float>, float>(call, context);
}

}  // namespace fmgnn::gpu
