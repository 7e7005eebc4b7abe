// The Fréchet mean's points, in double and with one in each lane. The lanes hold either the same
// point of several small sets, or several points of one set, so one loop serves both shapes.
#pragma once

#include "cpu/parallel.h"
#include "generated/calls/frechet_mean.h"

namespace fmgnn::FMGNN_TARGET::frechet {

using V = Vec<double>;
inline constexpr int kWide = kLanes<double>;
// A group is one point in each lane. So many are worked on together, to hide each other's latency.
inline constexpr int kGroups = 4;

// The sets that are solved together: one in each lane, or one in all.
class Bundle {
 public:
  Bundle(const FrechetMeanCall& call, int64_t index)
      : sets_(call.rows),
        points_(call.points),
        by_set_(has_a_set_per_lane(call)),
        first_set_(by_set_ ? index * kWide : index) {}

  static int64_t count(const FrechetMeanCall& call) {
    return has_a_set_per_lane(call) ? ceil_div(call.rows, kWide) : call.rows;
  }
  static int64_t groups(const FrechetMeanCall& call) {
    const int64_t filled = has_a_set_per_lane(call) ? call.points : ceil_div(call.points, kWide);
    return ceil_div(filled, kGroups) * kGroups;
  }

  int64_t first_set() const { return first_set_; }
  bool is_one_set() const { return !by_set_; }

  // 1 in the lanes of a group that hold a point, and 0 in the others.
  V presence(int64_t group) const {
    const V lanes = lane_numbers<double>();
    return select(lanes < double(filled(group)), splat<V>(1), V{});
  }

  // A group's points or weights, of `length` numbers each. Empty lanes repeat a real point.
  void read(const Rows& rows, int64_t group, int64_t length, V* to) const {
    const int64_t first = first_of(rows, group, length), step = by_set_ ? rows.stride : length;
    read_lanes(rows, first, step, larger(filled(group), by_set_ ? sets_here() : 1), length, to);
  }
  void write(const Rows& rows, int64_t group, int64_t length, const V* from) const {
    const int64_t first = first_of(rows, group, length), step = by_set_ ? rows.stride : length;
    write_lanes(rows, first, step, filled(group), length, from);
  }

  // The passes over one large set would otherwise wait for memory.
  void prefetch_points(const Rows& rows, int64_t group, int64_t length) const {
    if (by_set_ || filled(group) == 0) return;
    const int64_t size = element_size(rows.dtype);
    prefetch(static_cast<char*>(rows.data) + first_of(rows, group, length) * size,
             filled(group) * length * size);
  }

  // `read` and `write` for an operand with one vector for each set.
  void read_sets(const Rows& rows, int64_t length, V* to) const {
    read_lanes(rows, first_set_ * rows.stride, rows.stride, sets_here(), length, to);
  }
  void write_sets(const Rows& rows, int64_t length, const V* from) const {
    write_lanes(rows, first_set_ * rows.stride, rows.stride, sets_here(), length, from);
  }

 private:
  static bool has_a_set_per_lane(const FrechetMeanCall& call) {
    return call.points <= 8 * smaller(call.rows, kWide);
  }

  int64_t sets_here() const { return by_set_ ? smaller(kWide, sets_ - first_set_) : 1; }

  int64_t filled(int64_t group) const {
    if (by_set_) return group < points_ ? sets_here() : 0;
    return larger(0, smaller(kWide, points_ - group * kWide));
  }

  int64_t first_of(const Rows& rows, int64_t group, int64_t length) const {
    const int64_t point = smaller(by_set_ ? group : group * kWide, points_ - 1);
    return first_set_ * rows.stride + point * length;
  }

  // `to` has room for whole vectors' worth of coordinates.
  __attribute__((noinline)) static void read_lanes(const Rows& rows, int64_t first, int64_t step,
                                                   int64_t count, int64_t length, V* to) {
    with_element(rows.dtype, [&]<class E>() {
      const E* from[kWide];
      FMGNN_UNROLL
      for (int lane = 0; lane < kWide; ++lane) {
        from[lane] = static_cast<const E*>(rows.data) + first + smaller(lane, count - 1) * step;
      }
      V* const start = to;  // stores could alias what the lambda refers to
      for (int64_t c = 0, end = length; c < end; c += kWide) {
        const int64_t part = smaller(kWide, end - c);
        V square[kWide];
        FMGNN_UNROLL
        for (int lane = 0; lane < kWide; ++lane) square[lane] = load<double>(from[lane] + c, part);
        transpose(square);
        FMGNN_UNROLL
        for (int i = 0; i < kWide; ++i) start[c + i] = square[i];
      }
    });
  }

  __attribute__((noinline)) static void write_lanes(const Rows& rows, int64_t first, int64_t step,
                                                    int64_t count, int64_t length, const V* from) {
    if (!rows.data) return;
    with_element(rows.dtype, [&]<class E>() {
      E* const to = static_cast<E*>(rows.data) + first;
      const int64_t stride = step, lanes = count;
      for (int64_t c = 0, end = length; c < end; c += kWide) {
        const int64_t part = smaller(kWide, end - c);
        V square[kWide];
        FMGNN_UNROLL
        for (int i = 0; i < kWide; ++i) square[i] = from[c + i];
        transpose(square);
        FMGNN_UNROLL
        for (int lane = 0; lane < kWide; ++lane) {
          if (lane < lanes) store(to + lane * stride + c, square[lane], part);
        }
      }
    });
  }

  int64_t sets_, points_;
  bool by_set_;
  int64_t first_set_;
};

// A thread's copy of the points. A bundle that fits the cache is read once for all its passes.
class Window {
 public:
  struct Groups {
    V* x;  // [kGroups][pitch]
    const V *weight, *norm2;
  };

  explicit Window(const FrechetMeanCall& call)
      : call_(call),
        pitch_(padded<double>(call.width)),
        groups_(Bundle::groups(call)),
        room_(groups_ * pitch_ * int64_t{sizeof(V)} <= kMostBytes ? groups_ : kGroups),
        x_(room_ * pitch_),
        weights_(room_),
        norms_(room_),
        held_(room_ / kGroups) {}

  // The groups from `first` on, which is a multiple of kGroups.
  Groups at(const Bundle& bundle, int64_t first) {
    const int64_t slot = room_ == kGroups ? 0 : first;
    const int64_t name = 1 + bundle.first_set() * groups_ + first;
    if (std::exchange(held_[slot / kGroups], name) != name) {
      for (int g = 0; g < kGroups; ++g) fill(bundle, first + g, slot + g);
    }
    return {x_ + slot * pitch_, weights_ + slot, norms_ + slot};
  }

 private:
  static constexpr int64_t kMostBytes = 1 << 18;

  void fill(const Bundle& bundle, int64_t group, int64_t slot) {
    V* const x = x_ + slot * pitch_;
    bundle.read(call_.x, group, call_.width, x);
    bundle.prefetch_points(call_.x, group + kGroups, call_.width);
    V even{}, odd{};
    for (int64_t c = 0; c < call_.width; c += 2) even += x[c] * x[c], odd += x[c + 1] * x[c + 1];
    norms_[slot] = even + odd;
    weights_[slot] = bundle.presence(group);
    if (!call_.weights.data) return;
    V given[kWide];
    bundle.read(call_.weights, group, 1, given);
    weights_[slot] *= select(*given < 0, splat<V>(NAN), *given);
  }

  const FrechetMeanCall& call_;
  int64_t pitch_, groups_, room_;
  Buffer<V> x_, weights_, norms_;
  Buffer<int64_t> held_;  // which groups lie in each place, or 0 for none
};

}  // namespace fmgnn::FMGNN_TARGET::frechet
