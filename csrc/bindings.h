// Python's way into the calls of calls.h, shared by the CPU and CUDA modules. A function takes its
// back end's context, then the call's fields in order. Memory arrives as plain addresses, so the
// modules need no torch to build and serve every version of it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <stdexcept>
#include <string>

#include "calls.h"

namespace fmgnn {

namespace nb = nanobind;

// How each kind of field comes from Python.
template <class Field>
struct FromPython {
  using Type = Field;
  static Field convert(Type value) { return value; }
};

template <class T>
struct FromPython<T*> {
  using Type = uintptr_t;
  static T* convert(Type address) { return reinterpret_cast<T*>(address); }
};

template <>
struct FromPython<Rows> {
  using Type = std::tuple<uintptr_t, int, int64_t>;
  static Rows convert(const Type& rows) {
    const auto [address, dtype, stride] = rows;
    return {reinterpret_cast<void*>(address), DType(dtype), stride};
  }
};

// An enumerator by its name; `names` is in the order of the enum.
template <class Enum>
Enum named(std::string_view name, std::initializer_list<std::string_view> names) {
  for (const auto& candidate : names) {
    if (candidate == name) return Enum(&candidate - names.begin());
  }
  throw std::invalid_argument("unknown name: " + std::string(name));
}

template <>
struct FromPython<RowOp> {
  using Type = std::string_view;
  static RowOp convert(Type name) {
    return named<RowOp>(name, {"expmap0", "logmap0", "project", "mobius_add", "dist", "fuse",
                               "fuse_tangent", "fuse_shared_tangent"});
  }
};

template <>
struct FromPython<Method> {
  using Type = std::string_view;
  static Method convert(Type name) {
    return named<Method>(
        name,
        {"mobius_sum", "expmap", "logmap", "transp", "transp0", "egrad2rgrad", "inner", "retr",
         "mobius_scalar_mul", "lorentz_inner", "lorentz_project", "lorentz_egrad2rgrad",
         "lorentz_expmap", "lorentz_dist", "lorentz_logmap", "lorentz_transp"});
  }
};

template <>
struct FromPython<Attention> {
  using Type = std::string_view;
  static Attention convert(Type name) {
    return named<Attention>(name, {"centered", "paper", "mean"});
  }
};

template <class... Fields, class Call, class Context>
void bind_call(nb::module_& module, const char* name, void (*run)(const Call&, Context)) {
  module.def(name, [run](Context context, typename FromPython<Fields>::Type... fields) {
    const Call call{FromPython<Fields>::convert(fields)...};
    nb::gil_scoped_release release;
    run(call, context);
  });
}

template <class Context>
void bind_row_op(nb::module_& module, void (*run)(const RowCall&, Context)) {
  bind_call<RowOp, int64_t, int64_t, int, Rows, Rows, double*, Rows, Rows, Rows, Rows, Rows,
            double*>(module, "row_op", run);
}

template <class Context>
void bind_cdist(nb::module_& module, void (*run)(const CdistCall&, Context)) {
  bind_call<int64_t, int64_t, int64_t, int64_t, Rows, Rows, double*, Rows, Rows, Rows, Rows,
            double*>(module, "cdist", run);
}

}  // namespace fmgnn
