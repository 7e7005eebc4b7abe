// All distances between the rows of x and of y.
#include "cuda/all_pairs.h"
#include "math/distance.h"

namespace fmgnn::gpu {

void cdist(const CdistCall& call, const Context& context) { all_pairs<Geodesic>(call, context); }

}  // namespace fmgnn::gpu
