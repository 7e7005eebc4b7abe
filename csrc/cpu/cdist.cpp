// All distances between the rows of x and of y.
#include "generated/calls/cdist.h"

#include "cpu/all_pairs.h"
#include "math/distance.h"

namespace fmgnn::FMGNN_TARGET {

void cdist(const CdistCall& call, int threads) { all_pairs<Geodesic>(call, threads); }

}  // namespace fmgnn::FMGNN_TARGET
