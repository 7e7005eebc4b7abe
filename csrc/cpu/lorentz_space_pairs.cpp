// All distances on the hyperboloid, and the contrastive loss over them.
#include "cpu/all_pairs.h"
#include "cpu/log_sum_exp.h"
#include "generated/calls/lorentz_space_cdist.h"
#include "generated/calls/lorentz_space_contrastive_loss.h"
#include "math/lorentz_close.h"

namespace fmgnn::FMGNN_TARGET {

void lorentz_space_cdist(const LorentzSpaceCdistCall& call, int threads) {
  all_pairs<lorentz_space::Geodesic, lorentz_space::CloseGeodesic>(call, threads);
}

void lorentz_space_contrastive_loss(const LorentzSpaceContrastiveLossCall& call, int threads) {
  contrastive_loss<lorentz_space::Geodesic>(call, threads);
}

}  // namespace fmgnn::FMGNN_TARGET
