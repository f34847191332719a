// Torch's PrivateUse1 device, in host memory. An operation runs the CPU's kernel on aliases of its tensors.
#include <ATen/EmptyTensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/PrivateUse1HooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/is_set_to_native.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <torch/library.h>

#include <mutex>

using namespace c10;
using at::Tensor;
using std::optional;

constexpr auto FAKE = DeviceType::PrivateUse1;
constexpr int DEVICES = 8;
static thread_local DeviceIndex current = 0;
static optional<at::Generator> generator;

static Device resolve(optional<Device> device) {
  return device && device->has_index() ? *device : Device(FAKE, current);
}

struct Guard : impl::DeviceGuardImplInterface {
  DeviceType type() const override { return FAKE; }
  Device exchangeDevice(Device d) const override { auto old = getDevice(); setDevice(d); return old; }
  Device getDevice() const override { return Device(FAKE, current); }
  void setDevice(Device d) const override { if (d.has_index()) current = d.index(); }
  void uncheckedSetDevice(Device d) const noexcept override { setDevice(d); }
  Stream getStream(Device d) const override { return Stream(Stream::DEFAULT, resolve(d)); }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const override { return s; }
  DeviceIndex deviceCount() const noexcept override { return DEVICES; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  bool queryStream(const Stream&) const override { return true; }
  void synchronizeStream(const Stream&) const override {}
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(PrivateUse1, Guard);

// Memory

static std::mutex counting;
static int64_t live[DEVICES], peak[DEVICES], reserved[DEVICES];

static void count(Device device, int64_t bytes) {
  std::lock_guard lock(counting);
  auto index = device.index();
  live[index] += bytes;
  peak[index] = std::max(peak[index], live[index]);
  reserved[index] = std::max(reserved[index], live[index]);
}

// Keeps a storage alive for an alias of it, and counts `bytes` on the alias's device meanwhile.
struct Loan {
  Storage storage;
  Device device;
  int64_t bytes;

  static void end(void* context) {
    auto* loan = static_cast<Loan*>(context);
    if (loan->bytes) count(loan->device, -loan->bytes);
    delete loan;
  }
};

// Host memory is counted when it first comes to the device. An alias of an alias has been counted already.
static DataPtr lend(const Storage& storage, Device device) {
  bool is_new = !device.is_cpu() && storage.data_ptr().get_deleter() != Loan::end;
  auto* loan = new Loan{storage, device, is_new ? int64_t(storage.nbytes()) : 0};
  if (is_new) count(device, loan->bytes);
  return DataPtr(storage.mutable_data(), loan, Loan::end, device);
}

static DataPtr allocate_on(Device device, size_t bytes) {
  return lend(Storage(Storage::use_byte_size_t(), bytes, GetDefaultCPUAllocator()), device);
}

static struct : Allocator {
  DataPtr allocate(size_t bytes) override { return allocate_on(Device(FAKE, current), bytes); }
  void copy_data(void* to, const void* from, size_t bytes) const override { default_copy_data(to, from, bytes); }
} allocator;

static void resize_storage(const Storage& storage, size_t bytes) {
  auto data = allocate_on(storage.device(), bytes);
  if (storage.data() && bytes) memcpy(data.get(), storage.data(), std::min(bytes, storage.nbytes()));
  storage.set_data_ptr_noswap(std::move(data));
  storage.set_nbytes(bytes);
}

struct Hooks : at::PrivateUse1HooksInterface {
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool isPinnedPtr(const void*) const override { return false; }
  Allocator* getPinnedMemoryAllocator() const override { return GetDefaultCPUAllocator(); }
  void resizePrivateUse1Bytes(const Storage& storage, size_t bytes) const override { resize_storage(storage, bytes); }
};

// The same memory, on another device.
static Tensor alias_on(const Tensor& tensor, Device device) {
  Allocator* owner = device.is_cpu() ? GetDefaultCPUAllocator() : &allocator;
  Storage storage(Storage::use_byte_size_t(), tensor.storage().nbytes(), lend(tensor.storage(), device), owner, true);
  DispatchKeySet keys(device.is_cpu() ? DispatchKey::CPU : DispatchKey::PrivateUse1);
  auto alias = at::detail::make_tensor<TensorImpl>(std::move(storage), keys, tensor.dtype());
  alias.unsafeGetTensorImpl()->set_sizes_and_strides(tensor.sizes(), tensor.strides(), tensor.storage_offset());
  return alias;
}

static Tensor host(const Tensor& tensor) { return tensor.is_cpu() ? tensor : alias_on(tensor, kCPU); }

static void reshape(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, int64_t offset) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_offset(offset);
  stride.size() == size.size() ? impl->set_sizes_and_strides(size, stride) : impl->set_sizes_contiguous(size);
  size_t bytes = at::detail::computeStorageNbytes(tensor.sizes(), tensor.strides(), tensor.itemsize(), offset);
  if (tensor.numel() && bytes > tensor.storage().nbytes()) resize_storage(tensor.storage(), bytes);
}

// Operations

template <class Function>
static void map_tensors(IValue& value, Function function) {
  if (value.isTensor()) {
    value = function(value.toTensor());
  } else if (value.isTensorList()) {
    List<Tensor> list;
    for (auto& tensor : value.toTensorVector()) list.push_back(function(tensor));
    value = list;
  } else if (value.isOptionalTensorList()) {
    List<optional<Tensor>> list;
    for (auto& tensor : value.toOptionalTensorVector()) list.push_back(tensor ? optional(function(*tensor)) : tensor);
    value = list;
  }
}

static void fallback(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  size_t arguments = schema.arguments().size(), base = stack->size() - arguments;
  optional<Device> device;
  bool has_host_tensor = false;
  std::vector<std::pair<Tensor, Tensor>> written;
  for (size_t i = 0; i < arguments; i++) {
    auto& value = (*stack)[base + i];
    const auto& argument = schema.arguments()[i];
    bool writes = argument.alias_info() && argument.alias_info()->isWrite();
    bool is_index = argument.name() == "indices" && value.isList();
    map_tensors(value, [&](const Tensor& tensor) {
      if (!tensor.defined()) return tensor;
      if (tensor.is_cpu()) {  // as with CUDA, scalars and indices may be on the host
        has_host_tensor |= (tensor.dim() || writes) && !is_index;
        return tensor;
      }
      TORCH_CHECK(!device || *device == tensor.device(), "Expected all tensors to be on the same device, but found ",
                  *device, " and ", tensor.device(), " in ", schema.name());
      device = tensor.device();
      auto alias = host(tensor);
      if (writes) written.emplace_back(tensor, alias);
      return alias;
    });
    if (value.isDevice() && value.toDevice().type() == FAKE) {
      device = resolve(value.toDevice());
      value = Device(kCPU);
    } else if (argument.name() == "generator") {
      TORCH_CHECK(value.isNone(), "Expected a 'fake' device type for generator");
      value = generator;
    }
  }
  TORCH_CHECK(!has_host_tensor, "Expected all tensors to be on the same device, but found fake and cpu in ",
              schema.name());
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto& [tensor, alias] : written) {
    if (tensor.sizes() == alias.sizes()) continue;
    reshape(tensor, alias.sizes(), alias.strides(), tensor.storage_offset());
    host(tensor).copy_(alias);
  }
  for (size_t i = base; i < stack->size(); i++) {
    map_tensors((*stack)[i], [&](const Tensor& result) {
      for (auto& [tensor, alias] : written) if (result.is_same(alias)) return tensor;
      return result.defined() ? alias_on(result, resolve(device)) : result;
    });
  }
}

static Tensor empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout>, optional<Device> device,
                    optional<bool>, optional<MemoryFormat> format) {
  DeviceGuard guard(resolve(device));
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_generic(size, &allocator, keys, dtype_or_default(dtype), format);
}

static Tensor empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout>,
                            optional<Device> device, optional<bool>) {
  DeviceGuard guard(resolve(device));
  DispatchKeySet keys(DispatchKey::PrivateUse1);
  return at::detail::empty_strided_generic(size, stride, &allocator, keys, dtype_or_default(dtype));
}

static Tensor copy_from(const Tensor& from, const Tensor& to, bool) {
  NoGradGuard no_grad;
  impl::ExcludeDispatchKeyGuard no_version(DispatchKey::ADInplaceOrView);
  host(to).copy_(host(from));
  return to;
}

static const Tensor& resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat>) {
  if (tensor.sizes() != size) reshape(tensor, size, {}, tensor.storage_offset());
  return tensor;
}

static Tensor& set_storage(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  TORCH_CHECK(storage.device() == tensor.device(), "Attempted to set the storage of a tensor on ", tensor.device(),
              " to one on ", storage.device());
  tensor.unsafeGetTensorImpl()->set_storage_keep_dtype(storage);
  reshape(tensor, size, stride, offset);
  return tensor;
}

static void record_stream(Tensor&, Stream) {}

TORCH_LIBRARY_IMPL(_, PrivateUse1, m) { m.fallback(torch::CppFunction::makeFromBoxedFunction<&fallback>()); }
TORCH_LIBRARY_IMPL(_, AutocastPrivateUse1, m) { m.fallback(torch::CppFunction::makeFallthrough()); }
TORCH_LIBRARY_IMPL(aten, PrivateUse1, m) {
  m.impl("empty.memory_format", ::empty);
  m.impl("empty_strided", ::empty_strided);
  m.impl("_copy_from", copy_from);
  m.impl("resize_", resize);
  m.impl("as_strided", at::native::as_strided_tensorimpl);
  m.impl("view", at::native::view);
  m.impl("unfold", at::native::unfold);
  m.impl("_reshape_alias", at::native::_reshape_alias);
  m.impl("is_set_to", at::native::is_set_to);
  m.impl("record_stream", record_stream);
  m.impl("set_.source_Storage_storage_offset", set_storage);
  m.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(at::native::set_));
  m.impl("set_.source_Tensor", at::native::set_tensor_);
}

TORCH_LIBRARY(stand_in, m) {
  SetAllocator(FAKE, &allocator);
  at::RegisterPrivateUse1HooksInterface(new Hooks);
  m.def("host", host);
  m.def("current", []() -> int64_t { return current; });
  m.def("select", [](int64_t index) { current = index; });
  m.def("use", [](at::Generator given) { generator = given; });
  m.def("live", [](int64_t index) { std::lock_guard lock(counting); return live[index]; });
  m.def("peak", [](int64_t index) { std::lock_guard lock(counting); return peak[index]; });
  m.def("reserved", [](int64_t index) { std::lock_guard lock(counting); return reserved[index]; });
  m.def("empty_cache", [](int64_t index) { std::lock_guard lock(counting); reserved[index] = live[index]; });
  m.def("reset_peak", [](int64_t index) { std::lock_guard lock(counting); peak[index] = live[index]; });
}
