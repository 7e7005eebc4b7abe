#pragma once

#include <cstdint>

namespace fmgnn {

// Asks for huge pages under a fresh buffer: faulting in small ones costs more than most kernels.
void advise_huge_pages(void* start, int64_t bytes);

}  // namespace fmgnn
