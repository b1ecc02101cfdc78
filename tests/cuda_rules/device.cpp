// Makes device="cuda" work in a CPU build of torch. Such a tensor lives in host memory. Each operator
// is checked against CUDA's rules, and then runs its CPU kernel on tensors relabelled for that call.
// It uses torch's internals, so it is tied to the version in constraints.txt.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/CPUAllocator.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/distributed/c10d/Work.hpp>
#include <torch/library.h>

using namespace c10;
using Names = std::initializer_list<const char*>;
using Listener = void (*)(const char* kind, const char* op, const char* dtype);

namespace {

constexpr DeviceIndex GPUS = 4;
thread_local DeviceIndex current = 0;
Listener listener = nullptr;
int64_t launches = 0;
std::vector<at::Generator> generators;  // those that were made for "cuda"

struct Guard : impl::NoOpDeviceGuardImpl<kCUDA> {
  Device getDevice() const override { return Device(kCUDA, current); }
  void setDevice(Device d) const override { current = d.has_index() ? d.index() : current; }
  void uncheckedSetDevice(Device d) const noexcept override { setDevice(d); }
  Device exchangeDevice(Device d) const override {
    Device before = getDevice();
    setDevice(d);
    return before;
  }
  Stream getStream(Device d) const noexcept override {
    return Stream(Stream::DEFAULT, d.has_index() ? d : getDevice());
  }
  Stream getDefaultStream(Device d) const override { return getStream(d); }
  Stream exchangeStream(Stream s) const noexcept override { return s; }
  DeviceIndex deviceCount() const noexcept override { return GPUS; }
  void record(void**, const Stream&, const DeviceIndex, const EventFlag) const override {}
  void block(void*, const Stream&) const override {}
  bool queryEvent(void*) const override { return true; }
  void synchronizeDevice(const DeviceIndex) const override {}
};
C10_REGISTER_GUARD_IMPL(CUDA, Guard);

void relabel(const Storage& storage, Device device) {
  storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().unsafe_set_device(device);
}

struct Label : TensorImpl {  // a subclass, to reach the protected members
  static void set(const at::Tensor& tensor, Device device) {
    auto* self = static_cast<Label*>(tensor.unsafeGetTensorImpl());
    self->_change_backend_component_keys(device);
    self->device_opt_ = device;
    if (tensor.has_storage()) relabel(tensor.storage(), device);
  }
};

template <class Visit>
void each_tensor(const IValue& value, Visit visit) {
  if (value.isTensor() && value.toTensor().defined()) visit(value.toTensor());
  if (value.isList())
    for (const IValue& item : value.toListRef()) each_tensor(item, visit);
}

bool is_written(const Argument& argument) { return argument.alias_info() && argument.alias_info()->isWrite(); }

// One call of an operator: what its arguments say, once they have passed CUDA's rules.
struct Call {
  const OperatorHandle& op;
  const std::string name = op.schema().name().substr(6);  // after aten:: or c10d::
  const bool copies = is({"copy_", "_to_copy", "_foreach_copy_", "is_same_size"});
  const bool indexes = is({"index", "index_put", "index_put_", "_index_put_impl_"});
  std::vector<std::pair<at::Tensor, Device>> on_gpu;
  std::optional<Device> wanted;
  bool reads_host = false, is_async = false, has_mask = false;

  bool is(Names names) const { return std::find(names.begin(), names.end(), name) != names.end(); }

  void check(const Argument& argument, const at::Tensor& tensor) {
    const bool is_index = indexes && argument.name() == "indices";
    has_mask |= is_index && tensor.scalar_type() == kBool;
    if (tensor.is_cuda()) {
      TORCH_CHECK(copies || on_gpu.empty() || on_gpu.back().second == tensor.device(), name, " mixes two GPUs");
      TORCH_CHECK(!is_index || !on_gpu.empty(), "a tensor on the CPU has indices on a GPU");
      on_gpu.emplace_back(tensor, tensor.device());
    } else if (tensor.is_cpu()) {
      const bool takes_scalars = op.hasTag(at::Tag::pointwise) || indexes || name.starts_with("_scaled_dot") ||
                                 is({"fill_", "masked_fill_", "floor_divide", "rsub"});
      const bool is_scalar = tensor.dim() == 0 && takes_scalars && !is_written(argument);
      // A foreach list may mix devices: CUDA then takes its tensors one at a time.
      TORCH_CHECK(copies || is_index || is_scalar || name.starts_with("_foreach"),
                  "Expected all tensors to be on the same device, but ", argument.name(), " of ", name, " is on the CPU");
      reads_host |= tensor.dim() > 0 || copies;
    }
  }

  // Check an argument, and turn a device or a storage into the CPU's.
  void take(const Argument& argument, IValue& value) {
    each_tensor(value, [&](const at::Tensor& tensor) { check(argument, tensor); });
    if (argument.name() == "non_blocking") is_async = value.toBool();
    if (value.isStorage()) relabel(value.toStorage(), kCPU);
    if (value.isDevice() && (wanted = value.toDevice())->is_cuda()) value = Device(kCPU);
    TORCH_CHECK(!value.isGenerator() || std::count(generators.begin(), generators.end(), value.toGenerator()),
                "Expected a 'cuda' device type for generator but found 'cpu'");
  }

  // cuBLAS takes fewer shapes than the CPU does.
  void check_shapes() const {
    if (name != "_int_mm") return;
    const at::Tensor &a = on_gpu[0].first, &b = on_gpu[1].first;
    TORCH_CHECK(a.size(0) > 16 && a.size(1) % 8 == 0 && b.size(1) % 8 == 0, "_int_mm cannot take these sizes");
  }

  Device result_device() const {
    Device device = wanted.value_or(on_gpu.empty() ? Device(kCUDA) : on_gpu.back().second);
    return device.is_cuda() && !device.has_index() ? Device(kCUDA, current) : device;
  }

  void report() const {
    const auto& returns = op.schema().returns();
    const Device device = result_device();
    const bool is_view = !returns.empty() && returns[0].alias_info() && !is_written(returns[0]);
    launches += !is_view && name.find("empty") == std::string::npos && name != "_unsafe_view";
    const char* dtype = on_gpu.empty() ? "" : toString(on_gpu.back().first.scalar_type());
    const bool crosses = (reads_host || (name == "_to_copy" && device.is_cpu())) && !is_async;
    if (crosses || has_mask || is({"_local_scalar_dense", "nonzero", "equal", "masked_select", "_unique2"}))
      listener("wait", name.c_str(), dtype);
    if (device.is_cuda() && device.index() != current) listener("other GPU", name.c_str(), dtype);
    if (is({"mm", "addmm", "_int_mm"})) listener("gemm", name.c_str(), dtype);
    if (op.schema().name().starts_with("c10d")) listener("collective", name.c_str(), dtype);
  }
};

void run_on_cpu(const OperatorHandle& op, torch::jit::Stack* stack) {
  const auto &arguments = op.schema().arguments(), &returns = op.schema().returns();
  Call call{op};
  bool is_fake = false;  // DTensor and `plan` work on fake tensors, which hold nothing to relabel
  for (const IValue& value : torch::jit::last(stack, arguments.size()))
    each_tensor(value, [&](const at::Tensor& t) { is_fake |= t.has_storage() && t.storage().device().is_meta(); });
  if (is_fake && call.name != "copy_") return op.redispatchBoxed(DispatchKeySet(DispatchKey::Meta), stack);

  for (size_t i = 0; i < arguments.size(); i++) call.take(arguments[i], torch::jit::peek(stack, i, arguments.size()));
  call.check_shapes();
  call.report();
  const Device device = call.result_device();
  for (auto& [tensor, _] : call.on_gpu) Label::set(tensor, kCPU);
  auto restore = make_scope_exit([&] {
    for (auto& [tensor, gpu] : call.on_gpu) Label::set(tensor, gpu);
  });
  {
    impl::ExcludeDispatchKeyGuard no_autocast(autocast_dispatch_keyset);
    at::AutoDispatchBelowADInplaceOrView below;
    op.redispatchBoxed(DispatchKeySet(DispatchKey::CPU), stack);
  }
  for (size_t i = 0; i < returns.size(); i++) {
    IValue& value = torch::jit::peek(stack, i, returns.size());
    // gloo's threads must be done with the tensors before those are relabelled.
    if (value.isCustomClass() && !call.is({"send", "recv_"})) value.toCustomClass<c10d::Work>()->wait();
    if (device.is_cuda() && !is_written(returns[i]))
      each_tensor(value, [&](const at::Tensor& tensor) { call.on_gpu.emplace_back(tensor, device); });
  }
}

}  // namespace

namespace at {
struct CUDAHooks : CUDAHooksInterface {
  CUDAHooks(CUDAHooksArgs) {}
  void init() const override {}
  bool hasCUDA() const override { return true; }
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasPrimaryContext(DeviceIndex) const override { return true; }
  DeviceIndex deviceCount() const override { return GPUS; }
  DeviceIndex getCurrentDevice() const override { return current; }
  Allocator* getPinnedMemoryAllocator() const override { return GetCPUAllocator(); }
  Generator getNewGenerator(DeviceIndex) const override {
    return generators.emplace_back(detail::createCPUGenerator());
  }
};
REGISTER_CUDA_HOOKS(CUDAHooks);
}  // namespace at

extern "C" {
void serve_operator(const char* space, const char* name) {
  // Never freed, since a library's kernels go when it does.
  auto* library = new torch::Library(torch::Library::IMPL, space, DispatchKey::CUDA, __FILE__, __LINE__);
  library->impl(name, torch::CppFunction::makeFromBoxedFunction<&run_on_cpu>());
}
void set_listener(Listener function) { listener = function; }
void set_device(int index) { current = index; }
int current_device() { return current; }
int64_t count_launches() { return launches; }
}

TORCH_LIBRARY(cuda_rules, library) {
  library.def("resize_storage", [](const at::Tensor& tensor, int64_t bytes) {
    auto data = GetCPUAllocator()->allocate(bytes);
    std::memcpy(data.get(), tensor.storage().data(), std::min<size_t>(bytes, tensor.storage().nbytes()));
    data.unsafe_set_device(tensor.device());
    tensor.storage().set_data_ptr_noswap(std::move(data));
    tensor.storage().set_nbytes(bytes);
  });
}
