// The nearest rows of y for each row of x.
#include "cpu/top_k.h"
#include "math/lorentz_space.h"

namespace fmgnn::FMGNN_TARGET {

void nearest(const NearestCall& call, int threads) {
  const bool on_hyperboloid = call.manifold == Manifold::lorentz && call.k;
  on_hyperboloid ? top_k<lorentz_space::Geodesic>(call, threads) : top_k<Geodesic>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
