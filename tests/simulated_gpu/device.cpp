// Registers an allocator, a device guard and one fallback kernel under torch's CUDA key.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <ATen/ops/_reshape_alias_native.h>
#include <ATen/ops/as_strided_native.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/set_native.h>
#include <ATen/ops/unfold_native.h>
#include <ATen/ops/view_as_complex_native.h>
#include <ATen/ops/view_as_real_native.h>
#include <ATen/ops/view_native.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/core/impl/alloc_cpu.h>
#include <torch/library.h>

#include <atomic>
#include <cstring>
#include <mutex>
#include <set>

using namespace at;
using std::optional;

namespace {

const Device kGpu(kCUDA, 0);
std::atomic<int64_t> waits{0};

// Memory

class MeteredAllocator : public Allocator {
 public:
  int64_t held = 0;
  int64_t peak = 0;
  int64_t capacity = int64_t{80} << 30;

  DataPtr allocate(size_t bytes) override {
    count(bytes);
    auto* block = new Block{this, c10::alloc_cpu(bytes), static_cast<int64_t>(bytes)};
    if (bytes) std::memset(block->data, 0xff, bytes);  // NaN, or -1: a GPU's fresh memory is not zero
    return {block->data, block, release, kGpu};
  }

  void copy_data(void* to, const void* from, size_t bytes) const override { std::memcpy(to, from, bytes); }

 private:
  struct Block {
    MeteredAllocator* owner;
    void* data;
    int64_t bytes;
  };
  std::mutex lock_;  // the backward pass has a thread of its own

  void count(int64_t bytes) {
    std::lock_guard<std::mutex> guard(lock_);
    TORCH_CHECK_WITH(OutOfMemoryError, bytes <= 0 || held + bytes <= capacity,
                     "CUDA out of memory. Tried to allocate ", bytes, " bytes, with ", capacity - held, " free");
    held += bytes;
    peak = std::max(peak, held);
  }

  static void release(void* context) {
    auto* block = static_cast<Block*>(context);
    block->owner->count(-block->bytes);
    c10::free_cpu(block->data);
    delete block;
  }
};

MeteredAllocator& memory = *new MeteredAllocator;  // never destroyed, since tensors outlive this library's statics

void resize_storage(StorageImpl* storage, size_t bytes) {
  DataPtr next = memory.allocate(bytes);
  if (size_t kept = std::min(bytes, storage->nbytes())) std::memcpy(next.get(), storage->data(), kept);
  storage->set_data_ptr_noswap(std::move(next));
  storage->set_nbytes(bytes);
}

// The device, with one stream whose work is done when a call returns

struct Guard : c10::impl::DeviceGuardImplInterface {
  DeviceType type() const override { return kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return 1; }
  Device getDevice() const override { return kGpu; }
  Device exchangeDevice(Device) const override { return kGpu; }
  void setDevice(Device) const override {}
  void uncheckedSetDevice(Device) const noexcept override {}
  Stream getStream(Device) const override { return Stream(Stream::DEFAULT, kGpu); }
  Stream getDefaultStream(Device device) const override { return getStream(device); }
  Stream getNewStream(Device device, int) const override { return getStream(device); }
  Stream getStreamFromGlobalPool(Device device, bool) const override { return getStream(device); }
  Stream exchangeStream(Stream stream) const override { return stream; }
  bool queryStream(const Stream&) const override { return true; }
  bool queryEvent(void*) const override { return true; }
  void record(void**, const Stream&, const DeviceIndex, const c10::EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  void synchronizeStream(const Stream&) const override { waits++; }
  void synchronizeEvent(void*) const override { waits++; }
  void synchronizeDevice(const DeviceIndex) const override { waits++; }
};

// A `torch.Generator("cuda")`, which CPU kernels refuse as CUDA's kernels refuse theirs.
struct DeviceGenerator : c10::GeneratorImpl {
  Generator host;

  explicit DeviceGenerator(Generator inner) : GeneratorImpl(kGpu, DispatchKeySet(DispatchKey::CUDA)), host(inner) {}
  void set_current_seed(uint64_t seed) override { host.set_current_seed(seed); }
  uint64_t current_seed() const override { return host.current_seed(); }
  uint64_t seed() override { return host.seed(); }
  void set_offset(uint64_t offset) override { host.set_offset(offset); }
  uint64_t get_offset() const override { return host.get_offset(); }
  void set_state(const TensorImpl& state) override { host.unsafeGetGeneratorImpl()->set_state(state); }
  c10::intrusive_ptr<TensorImpl> get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  DeviceGenerator* clone_impl() const override { return new DeviceGenerator(host.clone()); }
};

// Tensors

Tensor gpu_empty(IntArrayRef size, optional<ScalarType> dtype, optional<Layout> = {}, optional<Device> = {},
                 optional<bool> = {}, optional<MemoryFormat> format = {}) {
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_generic(size, &memory, keys, c10::dtype_or_default(dtype), format);
}

Tensor gpu_empty_strided(IntArrayRef size, IntArrayRef stride, optional<ScalarType> dtype, optional<Layout> = {},
                         optional<Device> = {}, optional<bool> = {}) {
  DispatchKeySet keys(DispatchKey::CUDA);
  return at::detail::empty_strided_generic(size, stride, &memory, keys, c10::dtype_or_default(dtype));
}

// The same memory, as a CPU tensor.
Tensor host_view(const Tensor& tensor) {
  if (!tensor.is_cuda()) return tensor;
  auto options = TensorOptions().dtype(tensor.dtype());
  if (!tensor.numel()) return at::empty(tensor.sizes(), options);
  TORCH_CHECK(tensor.storage().nbytes(), "CUDA error: an illegal memory access. This tensor's storage was freed");
  return at::from_blob(const_cast<void*>(tensor.const_data_ptr()), tensor.sizes(), tensor.strides(), options);
}

Tensor upload(const Tensor& tensor) {
  Tensor copy = tensor.is_non_overlapping_and_dense()
                    ? gpu_empty_strided(tensor.sizes(), tensor.strides(), tensor.scalar_type())
                    : gpu_empty(tensor.sizes(), tensor.scalar_type());
  host_view(copy).copy_(tensor);
  return copy;
}

Tensor& gpu_copy(Tensor& to, const Tensor& from, bool non_blocking) {
  if (to.is_cuda() != from.is_cuda() && !non_blocking && to.numel()) waits++;
  host_view(to).copy_(host_view(from));
  return to;
}

const Tensor& gpu_resize(const Tensor& tensor, IntArrayRef size, optional<MemoryFormat> = {}) {
  if (tensor.sizes() == size) return tensor;
  tensor.unsafeGetTensorImpl()->set_sizes_contiguous(size);
  size_t bytes = (tensor.storage_offset() + tensor.numel()) * tensor.itemsize();
  if (tensor.numel() && bytes > tensor.storage().nbytes()) {
    resize_storage(tensor.storage().unsafeGetStorageImpl(), bytes);
  }
  return tensor;
}

Tensor& gpu_set(Tensor& tensor, Storage storage, int64_t offset, IntArrayRef size, IntArrayRef stride) {
  auto* impl = tensor.unsafeGetTensorImpl();
  impl->set_storage_keep_dtype(storage);
  impl->set_storage_offset(offset);
  if (stride.data()) {
    impl->set_sizes_and_strides(size, stride);
  } else {
    impl->set_sizes_contiguous(size);
  }
  return tensor;
}

Tensor gpu_as_strided(const Tensor& tensor, IntArrayRef size, IntArrayRef stride, optional<int64_t> offset) {
  return native::as_strided_tensorimpl(tensor, size, stride, offset);
}

// Every other operator

// Their results, or the shapes of those, have to reach the host.
const std::set<std::string> kWaiting{
    "aten::_local_scalar_dense", "aten::_unique2", "aten::bincount",   "aten::equal",
    "aten::masked_select",       "aten::nonzero",  "aten::unique_dim", "aten::unique_consecutive"};

// Tensor cores add these up in float32, and round once. Most processors' own 16-bit kernels are many times slower.
const std::set<std::string> kProducts{"aten::mm", "aten::addmm", "aten::bmm"};

// One call of a CPU kernel on the device's tensors.
class HostCall {
 public:
  explicit HostCall(const std::string& name) : name_(name) {}

  IValue to_host(const IValue& value, bool in_list = false) {
    if (value.isDevice()) return Device(kCPU);
    if (value.isList()) return map(value, [&](const IValue& item) { return to_host(item, true); });
    if (value.isGenerator()) {
      auto* generator = dynamic_cast<DeviceGenerator*>(value.toGenerator().unsafeGetGeneratorImpl());
      TORCH_CHECK(generator, "Expected a 'cuda' device type for generator but found 'cpu'");
      return generator->host;
    }
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    const Tensor& tensor = value.toTensor();
    bool is_index = in_list && (name_ == "aten::index" || named("index_put"));
    if (is_index && (tensor.is_cpu() || tensor.scalar_type() == kBool)) waits++;
    bool is_scalar = tensor.dim() == 0 && !named("c10d");
    TORCH_CHECK(tensor.is_cuda() || is_scalar || is_index || named("_foreach"),
                "Expected all tensors to be on the same device, but found cuda:0 and cpu in ", name_);
    bool widens = kProducts.count(name_) && c10::isReducedFloatingType(tensor.scalar_type());
    Tensor view = host_view(tensor);
    return arguments_.emplace_back(tensor, widens ? view.to(kFloat) : view).second;
  }

  IValue to_device(const IValue& value) {
    if (value.isList()) return map(value, [&](const IValue& item) { return to_device(item); });
    if (!value.isTensor() || !value.toTensor().defined()) return value;
    for (auto& [given, view] : arguments_) {
      if (!view.is_same(value.toTensor())) continue;
      bool was_resized = !given.numel() && given.sizes() != view.sizes();  // an empty `out=`
      if (was_resized || given.dtype() != view.dtype()) host_view(gpu_resize(given, view.sizes())).copy_(view);
      return given;
    }
    return upload(value.toTensor());
  }

 private:
  const std::string& name_;
  std::vector<std::pair<Tensor, Tensor>> arguments_;

  bool named(const char* part) const { return name_.find(part) != std::string::npos; }

  template <typename Function>
  static IValue map(const IValue& value, Function function) {
    auto list = value.toList().copy();
    for (size_t i = 0; i < list.size(); i++) list.set(i, function(list.get(i)));
    return list;
  }
};

void require_one_dtype(c10::ArrayRef<IValue> arguments) {
  auto dtype = arguments[0].toTensor().dtype();
  for (const IValue& value : arguments) {
    TORCH_CHECK(!value.isTensor() || value.toTensor().dtype() == dtype, "the factors must have the same dtype");
  }
}

void run_on_host(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto& schema = op.schema();
  bool lacks_size = schema.name() == "aten::repeat_interleave" && stack->back().isNone();
  if (lacks_size || kWaiting.count(schema.name())) waits++;
  if (kProducts.count(schema.name())) require_one_dtype(torch::jit::last(*stack, schema.arguments().size()));
  HostCall call(schema.name());
  for (auto value = stack->end() - schema.arguments().size(); value != stack->end(); value++) {
    *value = call.to_host(*value);
  }
  c10::impl::ExcludeDispatchKeyGuard below_autograd(c10::autograd_dispatch_keyset_with_ADInplaceOrView |
                                                    c10::autocast_dispatch_keyset);
  op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  for (auto value = stack->end() - schema.returns().size(); value != stack->end(); value++) {
    *value = call.to_device(*value);
  }
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return 1; }
  DeviceIndex getCurrentDevice() const override { return 0; }
  DeviceIndex current_device() const override { return 0; }
  Allocator* getPinnedMemoryAllocator() const override { return c10::GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex) const override {
    return make_generator<DeviceGenerator>(detail::createCPUGenerator());
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

REGISTER_ALLOCATOR(kCUDA, &memory)
C10_REGISTER_GUARD_IMPL(CUDA, Guard)

TORCH_LIBRARY_IMPL(_, CUDA, library) { library.fallback(torch::CppFunction::makeFromBoxedFunction<&run_on_host>()); }

TORCH_LIBRARY_IMPL(aten, CUDA, library) {
  library.impl("empty.memory_format", gpu_empty);
  library.impl("empty_strided", gpu_empty_strided);
  library.impl("copy_", gpu_copy);
  library.impl("resize_", gpu_resize);
  library.impl("record_stream", +[](Tensor&, Stream) {});
  // The fallback would copy what these have to share.
  library.impl("as_strided", gpu_as_strided);
  library.impl("view", native::view);
  library.impl("view_as_complex", native::view_as_complex);
  library.impl("view_as_real", native::view_as_real);
  library.impl("_reshape_alias", native::_reshape_alias);
  library.impl("unfold", native::unfold);
  library.impl("set_.source_Tensor", native::set_tensor_);
  library.impl("set_.source_Storage", static_cast<Tensor& (*)(Tensor&, Storage)>(native::set_));
  library.impl("set_.source_Storage_storage_offset", gpu_set);
}

extern "C" {
int64_t gpu_held_bytes() { return memory.held; }
int64_t gpu_peak_bytes() { return memory.peak; }
int64_t gpu_waits() { return waits; }
void gpu_wait() { waits++; }
void gpu_reset_peak() { memory.peak = memory.held; }
void gpu_set_capacity(int64_t bytes) { memory.capacity = bytes; }
void gpu_resize_storage(StorageImpl* storage, int64_t bytes) { resize_storage(storage, bytes); }

// For an operator that has a CUDA kernel of its own, which the fallback would not replace.
void gpu_run_on_host(const char* space, const char* name) {
  struct : c10::WarningHandler {
    void process(const c10::Warning&) override {}
  } silent;  // about the kernel that this replaces
  c10::WarningUtils::WarningHandlerGuard guard(&silent);
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_host>());
}
}
