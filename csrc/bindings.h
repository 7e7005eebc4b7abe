// Python's way into the calls of calls.h, shared by the CPU and CUDA modules. Each kernel has two
// functions, so that a call's fields are parsed once and not at every launch:
//
//     prepare_kernel(fields) -> bytes     a tensor is given by its position in a later list
//     kernel(context, bytes, tensors)     `context` is the back end's
//
// Of a tensor only `data_ptr()` is used, so the modules need no torch to build and serve every
// version of it.
#pragma once

#include <nanobind/nanobind.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/tuple.h>

#include <algorithm>
#include <cstring>
#include <string>

#include "calls.h"
#include "generated/row_op_names.h"

namespace fmgnn {

namespace nb = nanobind;

// A call that lacks only its addresses. It holds no pointer, so it can travel as bytes.
template <class Call>
class PreparedCall {
 public:
  explicit PreparedCall(const nb::dict& fields) {
    for (const auto& field : fields) {
      const auto key = nb::cast<std::string_view>(field.first);
      if (!call_.with_field(key, [&](auto& to) { assign(to, field.second); })) {
        throw std::invalid_argument("unknown field: " + std::string(key));
      }
    }
  }

  explicit PreparedCall(const nb::bytes& bytes) {
    if (bytes.size() != sizeof *this) throw std::invalid_argument("not a call of this kernel");
    memcpy(static_cast<void*>(this), bytes.c_str(), sizeof *this);
  }

  nb::bytes bytes() const { return nb::bytes(reinterpret_cast<const char*>(this), sizeof *this); }

  const Call& on(const nb::list& tensors) {
    static const nb::handle data_ptr = PyUnicode_InternFromString("data_ptr");
    for (int i = 0; i < slot_count_; ++i) {
      if (slots_[i].position >= tensors.size()) throw std::invalid_argument("a tensor is missing");
      const auto address = nb::cast<uintptr_t>(tensors[slots_[i].position].attr(data_ptr)());
      memcpy(reinterpret_cast<char*>(&call_) + slots_[i].offset, &address, sizeof address);
    }
    return call_;
  }

 private:
  struct Slot {
    uint16_t offset, position;  // of a pointer in the call, and of its tensor in the list
  };

  // Rows come as (position, dtype, stride), a pointer as a position, and an enumerator by its name.
  template <class Field>
  void assign(Field& to, nb::handle value) {
    if constexpr (std::is_same_v<Field, Rows>) {
      const auto [position, dtype, stride] = nb::cast<std::tuple<uint16_t, int, int64_t>>(value);
      to = {.dtype = DType(dtype), .stride = stride};
      add_slot(&to.data, position);
    } else if constexpr (std::is_pointer_v<Field>) {
      add_slot(&to, nb::cast<uint16_t>(value));
    } else if constexpr (std::is_enum_v<Field>) {
      static constexpr auto names = names_of(Field{});
      const auto name = nb::cast<std::string_view>(value);
      const auto found = std::find(names.begin(), names.end(), name);
      if (found == names.end()) throw std::invalid_argument("unknown name: " + std::string(name));
      to = Field(found - names.begin());
    } else {
      to = nb::cast<Field>(value);
    }
  }

  void add_slot(const void* pointer, uint16_t position) {
    const auto offset = static_cast<const char*>(pointer) - reinterpret_cast<const char*>(&call_);
    slots_[slot_count_++] = {uint16_t(offset), position};
  }

  Call call_;
  Slot slots_[sizeof(Call) / sizeof(void*)] = {};
  int slot_count_ = 0;
};

template <class Call, class Context>
void bind_call(nb::module_& module, const char* name, void (*run)(const Call&, Context)) {
  static_assert(std::is_trivially_copyable_v<PreparedCall<Call>>);
  module.def(("prepare_" + std::string(name)).c_str(),
             [](const nb::dict& fields) { return PreparedCall<Call>(fields).bytes(); });
  module.def(name, [run](Context context, const nb::bytes& bytes, const nb::list& tensors) {
    PreparedCall<Call> prepared(bytes);
    const Call& call = prepared.on(tensors);
    nb::gil_scoped_release release;
    run(call, context);
  });
}

}  // namespace fmgnn
