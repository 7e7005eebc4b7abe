// Python's way into the calls of calls.h, shared by the CPU and CUDA modules. A function takes its
// back end's context and a dict of the call's fields. Memory arrives as plain addresses, so the
// modules need no torch to build and serve every version of it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <string>

#include "calls.h"
#include "generated/row_op_names.h"

namespace fmgnn {

namespace nb = nanobind;

// Rows come as (address, dtype, stride), a pointer as an address, and an enumerator by its name.
template <class Field>
Field from_python(nb::handle value) {
  if constexpr (std::is_same_v<Field, Rows>) {
    const auto [address, dtype, stride] = nb::cast<std::tuple<uintptr_t, int, int64_t>>(value);
    return {.data = reinterpret_cast<void*>(address), .dtype = DType(dtype), .stride = stride};
  } else if constexpr (std::is_pointer_v<Field>) {
    return reinterpret_cast<Field>(nb::cast<uintptr_t>(value));
  } else if constexpr (std::is_enum_v<Field>) {
    static constexpr auto names = names_of(Field{});
    const auto name = nb::cast<std::string_view>(value);
    const auto found = std::find(names.begin(), names.end(), name);
    if (found == names.end()) throw std::invalid_argument("unknown name: " + std::string(name));
    return Field(found - names.begin());
  } else {
    return nb::cast<Field>(value);
  }
}

template <class Call, class Context>
void bind_call(nb::module_& module, const char* name, void (*run)(const Call&, Context)) {
  module.def(name, [run](Context context, const nb::dict& fields) {
    Call call;
    for (const auto& field : fields) {
      const auto key = nb::cast<std::string_view>(field.first);
      const auto assign = [&]<class Field>(Field& to) { to = from_python<Field>(field.second); };
      if (!call.with_field(key, assign)) {
        throw std::invalid_argument("unknown field: " + std::string(key));
      }
    }
    nb::gil_scoped_release release;
    run(call, context);
  });
}

}  // namespace fmgnn
