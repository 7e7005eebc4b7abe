// cdist: one kernel forward; backward, one for the pairs and one for each gradient that is wanted.
#include <algorithm>
#include <numeric>

#include "cuda/cdist_pairs.h"
#include "cuda/cdist_pull.h"
#include "cuda/partials.h"

namespace fmgnn::gpu {
namespace {

template <class S, bool Backward>
void run_pairs(PairsPlan<S> plan, const Context& context) {
  const Launcher<PairsPlan<S>> launch(context, pairs_kernel<S, Backward>, kTileThreads,
                                      sizeof(PairsMemory<S>));
  const int64_t tiles = plan.call.batches * plan.x_tiles * plan.y_tiles;
  int blocks = std::min<int64_t>(tiles, launch.resident_blocks());
  // A step with no factor in common deals the short last tile of y to every block in turn.
  while (blocks < tiles && std::gcd(blocks, plan.y_tiles) > 1) --blocks;

  double* const grad_k = Backward ? plan.call.grad_k : nullptr;
  if (grad_k) plan.partials = context.workspace<double>(blocks);
  launch(blocks, plan);
  if (grad_k) sum_partials({plan.partials, blocks, 1, 1, {grad_k, DType::float64}}, context);
}

template <class S>
void run_pull(const PairsPlan<S>& pairs, bool owns_x, const Context& context) {
  const CdistCall& call = pairs.call;
  const Rows& gradient = owns_x ? call.grad_x : call.grad_y;
  if (!gradient.data) return;
  const Side x{call.x, call.rows, pairs.x_tiles}, y{call.y, call.columns, pairs.y_tiles};
  PullPlan<S> plan{.call = call,
                   .owns_x = owns_x,
                   .own = owns_x ? x : y,
                   .other = owns_x ? y : x,
                   .pull = pairs.pull,
                   .radial = owns_x ? pairs.x_radial : pairs.y_radial,
                   .slabs = ceil_div<int64_t>(call.width, kTile),
                   .splits = 1,
                   .result = gradient};

  // Few own points and many others, as with a coreset, would leave most of the device idle.
  const Launcher<PullPlan<S>> launch(context, pull_kernel<S>, kTileThreads, sizeof(PullMemory<S>));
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

template <class S>
void run(const CdistCall& call, const Context& context) {
  PairsPlan<S> plan{};
  plan.call = call;
  plan.x_tiles = ceil_div<int64_t>(call.rows, kTile);
  plan.y_tiles = ceil_div<int64_t>(call.columns, kTile);
  if (!call.grad.data) return run_pairs<S, false>(plan, context);

  plan.pull = context.workspace<S>(call.batches * call.rows * call.columns);
  plan.x_radial = context.workspace<S>(call.batches * plan.y_tiles * call.rows);
  plan.y_radial = context.workspace<S>(call.batches * plan.x_tiles * call.columns);
  run_pairs<S, true>(plan, context);
  run_pull(plan, true, context);
  run_pull(plan, false, context);
}

}  // namespace

void cdist(const CdistCall& call, const Context& context) {
  if (call.batches * call.rows * call.columns == 0) throw std::invalid_argument("no pairs");
  if (call.x.dtype == DType::float64) return run<double>(call, context);
  run<float>(call, context);
}

}  // namespace fmgnn::gpu
