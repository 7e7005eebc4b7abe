// The distance of fmgnn_fast.Index, in the form that usearch calls. usearch gives a metric no state
// of its own, so each record carries all that is needed. fmgnn_fast/index/_records.py writes them:
//
//     RecordHead
//     a RecordScale for each factor
//     in a product, each factor's curvature, as a double
//     each factor's stereographic coordinates, as floats or as doubles
#pragma once

#include <cstddef>
#include <cstdint>

namespace fmgnn {

struct RecordHead {
  int32_t row;  // which orders equal points; -1 marks a query
  int32_t factors;
};

// Each stands in for 1/√(1 + k‖x‖²). The first is that number, and serves when one of the two
// records is a query. The second serves between two stored points, which is how links are chosen.
struct RecordScale {
  float to_search, to_link;
};

// A number that rises with the distance of two records, each of which has `words` times 4 bytes.
using IndexMetric = float (*)(const void* a, const void* b, size_t words);

struct IndexMetrics {
  IndexMetric of[2][2];  // by whether the space is a product, and the coordinates are doubles
};

}  // namespace fmgnn
