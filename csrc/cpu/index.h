// The kernels of fmgnn_fast.Index. usearch gives a metric no state of its own, so a point's record
// carries all that its distances need. fmgnn_fast/index/_records.py writes the records:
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

// Adjacent records.
struct Cell {
  const char* records;
  int64_t size;
};

struct ScanCall {
  const char* queries;  // `rows` records
  const Cell* cells;    // [rows, probes]: where each query searches
  int64_t rows, words, probes, count;
  int64_t* out;  // [rows, count]: the nearest rows in any order, and -1 where there are too few
};

struct IndexKernels {
  IndexMetric metric;
  void (*scan)(const ScanCall&, int threads);
};

struct IndexKernelTable {
  IndexKernels of[2][2];  // by whether the space is a product, and the coordinates are doubles
};

}  // namespace fmgnn
