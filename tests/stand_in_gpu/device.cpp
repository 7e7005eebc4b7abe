// What torch asks of a device in C++: memory, a guard for streams, and generators.
// Each storage on the device owns a storage on the host, which holds its bytes.

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/TensorImpl.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <cstdlib>
#include <mutex>
#include <set>

namespace {

using c10::DataPtr;
using c10::DeviceIndex;
using c10::Storage;

const c10::Device gpu(c10::kCUDA, 0);

DataPtr owning(const Storage& host) {
  const auto release = [](void* owned) { delete static_cast<Storage*>(owned); };
  return {const_cast<void*>(host.data()), new Storage(host), release, gpu};
}

struct Memory : c10::Allocator {
  void copy_data(void* to, const void* from, size_t size) const override {
    default_copy_data(to, from, size);
  }
};

struct DeviceMemory : Memory {
  DataPtr allocate(size_t size) override {
    return owning(Storage(Storage::use_byte_size_t(), size, c10::GetCPUAllocator(), true));
  }
} device_memory;

struct PinnedMemory : Memory {
  static inline std::mutex mutex;
  static inline auto& blocks = *new std::set<const void*>;  // tensors may outlive the statics

  DataPtr allocate(size_t size) override {
    const std::scoped_lock lock(mutex);
    void* block = std::malloc(size + 1);
    blocks.insert(block);
    return {block, block, release, c10::kCPU};
  }
  static void release(void* block) {
    const std::scoped_lock lock(mutex);
    blocks.erase(block);
    std::free(block);
  }
  static bool holds(const void* block) {
    const std::scoped_lock lock(mutex);
    return blocks.contains(block);
  }
} pinned_memory;

// All work is done when it is issued, so there is one stream and nothing to order.
struct Guard : c10::impl::NoOpDeviceGuardImpl<c10::kCUDA> {
  c10::Device exchangeDevice(c10::Device) const override { return gpu; }
  c10::Device getDevice() const override { return gpu; }
  c10::Stream getStream(c10::Device) const noexcept override {
    return c10::Stream(c10::Stream::DEFAULT, gpu);
  }
  c10::Stream exchangeStream(c10::Stream) const noexcept override { return getStream(gpu); }
  void record(void**, const c10::Stream&, DeviceIndex, c10::EventFlag) const override {}
  void block(void*, const c10::Stream&) const override {}
};

struct DeviceGenerator : at::CPUGeneratorImpl {
  DeviceGenerator() { device_ = gpu; }
};

struct Hooks : at::CUDAHooksInterface {
  explicit Hooks(at::CUDAHooksArgs) {}
  void init() const override {}
  std::string showConfig() const override { return ""; }
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  c10::Allocator* getPinnedMemoryAllocator() const override { return &pinned_memory; }
  bool isPinnedPtr(const void* block) const override { return PinnedMemory::holds(block); }
  at::Generator getNewGenerator(DeviceIndex) const override {
    return at::make_generator<DeviceGenerator>();
  }
};

REGISTER_ALLOCATOR(c10::kCUDA, &device_memory)
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

}  // namespace

namespace at {
C10_REGISTER_CLASS(CUDAHooksRegistry, CUDAHooks, Hooks)
}

// Makes `alias` a view of the bytes of `tensor`, on the other device.
extern "C" void alias_across(c10::TensorImpl* alias, const c10::TensorImpl* tensor) {
  const Storage& storage = tensor->storage();
  alias->set_storage_keep_dtype(tensor->is_cuda()
                                    ? *static_cast<Storage*>(storage.data_ptr().get_context())
                                    : Storage(Storage::use_byte_size_t(), storage.nbytes(),
                                              owning(storage), &device_memory, true));
  alias->_change_backend_component_keys(alias->device());
  alias->set_sizes_and_strides(tensor->sizes(), tensor->strides(), tensor->storage_offset());
  alias->_set_neg(tensor->is_neg());
}
