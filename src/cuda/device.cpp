#include "cuda/device.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <map>
#include <mutex>

#include "cuda/codegen.h"
#include "cuda/compiler.h"
#include "cuda/driver.h"
#include "cuda/loaded_kernel.h"
#include "cuda/slicing.h"
#include "support/error.h"
#include "support/files.h"
#include "support/rounding.h"

namespace sluice::cuda {
namespace {

using runtime::Copy;
using runtime::KernelCode;
using runtime::Stream;

CUstream as_stream(Stream stream) { return static_cast<CUstream>(stream); }
CUdeviceptr as_address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

class CudaGraph : public runtime::Recording {
 public:
  explicit CudaGraph(CUgraph graph) {
    const CUresult result = driver().cuGraphInstantiateWithFlags(&executable_, graph, 0);
    driver().cuGraphDestroy(graph);
    check(result, "can't instantiate a CUDA graph");
  }
  CudaGraph(const CudaGraph&) = delete;
  ~CudaGraph() override { driver().cuGraphExecDestroy(executable_); }

  void replay(Stream stream) override {
    check(driver().cuGraphLaunch(executable_, as_stream(stream)), "can't launch a CUDA graph");
  }

 private:
  CUgraphExec executable_ = nullptr;
};

// There is one for each GPU, and it lives as long as the process.
class CudaDevice : public runtime::Device {
 public:
  explicit CudaDevice(int index) {
    check(driver().cuInit(0), "CUDA is not available");
    check(driver().cuDeviceGet(&device_, index), fmt::format("can't open GPU {}", index));
    check(driver().cuDevicePrimaryCtxRetain(&context_, device_), "can't create a CUDA context");
    gpu_.capability = 10 * attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR) +
                      attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
    check(driver().cuDeviceGetName(name_, sizeof name_, device_), "can't describe the GPU");
    gpu_.multiprocessors = attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  }

  loop::Target target() const override { return gpu_.target(); }

  KernelCode generate(const loop::Kernel& kernel, std::span<const int64_t> hints,
                      bool wide) const override {
    return cuda::generate(kernel, hints, wide, gpu_);
  }

  std::string prelude() const override { return std::string(ptx_prelude()) + portable_prelude(); }

  std::vector<void*> build(std::span<const KernelCode* const> kernels) override {
    return load(kernels, copy_kernel());
  }

  // Each cubin follows its length, and the copier's is the last.
  std::string export_kernels(std::span<const KernelCode> kernels) const override {
    const KernelCode copier = copy_kernel();
    std::vector<const KernelCode*> all;
    for (const KernelCode& kernel : kernels) all.push_back(&kernel);
    all.push_back(&copier);
    std::string file;
    for (const std::string& cubin : compile_kernels(all, gpu_.capability)) {
      const uint64_t length = cubin.size();
      file.append(reinterpret_cast<const char*>(&length), sizeof length).append(cubin);
    }
    return file;
  }

  std::vector<void*> import_kernels(std::span<const KernelCode> kernels,
                                    const std::filesystem::path& file) override {
    std::vector<KernelCode> codes(kernels.begin(), kernels.end());
    codes.push_back(copy_kernel());
    const std::string contents = read_file(file, SIZE_MAX);
    std::string_view rest = contents;
    std::vector<const KernelCode*> own;
    for (KernelCode& code : codes) {
      uint64_t length = 0;
      if (rest.size() <= sizeof length) fail("{} has too few kernels", file.string());
      std::memcpy(&length, rest.data(), sizeof length);
      code.binary = rest.substr(sizeof length, length);
      rest.remove_prefix(sizeof length + code.binary.size());
      if (&code != &codes.back()) own.push_back(&code);
    }
    activate();
    return load(own, codes.back());
  }

  std::vector<std::string> features() const override {
    return {fmt::format("sm_{}", gpu_.capability)};
  }

  std::vector<void*> load(std::span<const KernelCode* const> kernels, const KernelCode& copier) {
    const std::scoped_lock lock(kernels_mutex_);
    std::vector<const KernelCode*> fresh;
    for (const KernelCode* kernel : kernels) {
      if (!kernels_.contains(kernel->name)) fresh.push_back(kernel);
    }
    // The copier is built with the first kernels, while other cores are compiling too.
    if (!copier_) fresh.push_back(&copier);
    std::vector<std::unique_ptr<LoadedKernel>> loaded = LoadedKernel::load(fresh, gpu_, name_);
    for (size_t i = 0; i < fresh.size(); ++i) kernels_[fresh[i]->name] = std::move(loaded[i]);
    if (!copier_) copier_ = kernels_[copier.name]->function();

    std::vector<void*> functions;
    functions.reserve(kernels.size());
    for (const KernelCode* kernel : kernels) functions.push_back(kernels_[kernel->name].get());
    return functions;
  }

  void activate() override {
    CUdevice current = 0;
    if (driver().cuCtxGetDevice(&current) == CUDA_SUCCESS && current == device_) return;
    check(driver().cuCtxSetCurrent(context_), "can't select a GPU");
  }

  void launch(const runtime::Launch& launch, std::span<int64_t> arguments, Stream stream) override {
    static_cast<LoadedKernel*>(launch.function)->launch(launch, arguments, as_stream(stream));
  }

  size_t alignment() const override { return 16; }

  runtime::Memory allocate(size_t bytes, Stream stream) override {
    // Freed memory stays in the pool, and isn't handed back at each synchronisation.
    std::call_once(pool_created_, [&] {
      const CUmemPoolProps properties{.allocType = CU_MEM_ALLOCATION_TYPE_PINNED,
                                      .location = {CU_MEM_LOCATION_TYPE_DEVICE, {device_}}};
      cuuint64_t keep = UINT64_MAX;
      check(driver().cuMemPoolCreate(&pool_, &properties), "can't create a memory pool");
      check(driver().cuMemPoolSetAttribute(pool_, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, &keep),
            "can't create a memory pool");
    });
    CUdeviceptr address = 0;
    // Kernels read whole words, even where a buffer ends in the middle of one.
    const size_t padded = round_up(std::max<size_t>(bytes, 1), alignment());
    check(driver().cuMemAllocFromPoolAsync(&address, padded, pool_, as_stream(stream)),
          fmt::format("can't allocate {} bytes on the GPU", bytes));
    void* data = reinterpret_cast<void*>(address);
    return {data, std::shared_ptr<void>(data, [context = context_, stream](void* freed) {
              CUcontext popped = nullptr;
              if (driver().cuCtxPushCurrent(context) != CUDA_SUCCESS) return;
              driver().cuMemFreeAsync(as_address(freed), as_stream(stream));
              driver().cuCtxPopCurrent(&popped);
            })};
  }

  // With unified addressing, they have the same address on the GPU.
  std::shared_ptr<int[]> allocate_flags(size_t count) override {
    void* flags = nullptr;
    check(driver().cuMemHostAlloc(&flags, count * sizeof(int), CU_MEMHOSTALLOC_DEVICEMAP),
          "can't allocate pinned memory");
    std::memset(flags, 0, count * sizeof(int));
    return {static_cast<int*>(flags), [](int* freed) { driver().cuMemFreeHost(freed); }};
  }

  void transfer(const Copy& copy, Stream stream) override {
    if (copy.bytes == 0) return;
    check(driver().cuMemcpyAsync(as_address(copy.to), as_address(copy.from), copy.bytes,
                                 as_stream(stream)),
          "can't copy to or from the GPU");
  }

  void synchronize(Stream stream) override {
    const CUresult result = driver().cuStreamSynchronize(as_stream(stream));
    if (result == CUDA_ERROR_ASSERT) fail("index out of range");
    check(result, "the GPU failed");
  }

  runtime::SliceLimits slice_limits(Stream stream) const override {
    return cuda::slice_limits(stream);
  }
  runtime::SliceLimits future_slice_limits() const override { return cuda::future_slice_limits(); }

  bool can_replay(Stream stream) const override {
    return as_stream(stream) != CU_STREAM_PER_THREAD && !is_capturing(as_stream(stream));
  }

  std::unique_ptr<runtime::Recording> record(Stream stream,
                                             const std::function<void(Stream)>& work) override {
    const std::unique_lock lock(capture_mutex_, std::try_to_lock);
    if (!lock) return nullptr;
    // The default stream can't be captured. Libraries keep a workspace for each stream, so
    // recordings that may be replayed side by side are captured on different ones.
    CUstream& twin = twins_[stream];
    if (!twin)
      check(driver().cuStreamCreate(&twin, CU_STREAM_NON_BLOCKING), "can't create a stream");
    check(driver().cuStreamBeginCapture(twin, CU_STREAM_CAPTURE_MODE_RELAXED), "can't capture");
    CUgraph graph = nullptr;
    try {
      work(twin);
    } catch (...) {
      if (driver().cuStreamEndCapture(twin, &graph) == CUDA_SUCCESS) driver().cuGraphDestroy(graph);
      throw;
    }
    check(driver().cuStreamEndCapture(twin, &graph), "can't capture");
    return std::make_unique<CudaGraph>(graph);
  }

  void copy_all(std::span<const Copy> copies, Stream stream) override {
    constexpr size_t kThreads = 256;
    std::array<Copy, 128> batch{};  // As in copy_all.cu.
    void* parameters[] = {&batch};
    while (!copies.empty()) {
      const std::span<const Copy> some = copies.first(std::min(copies.size(), batch.size()));
      std::ranges::copy(some, batch.begin());
      const size_t words = std::ranges::max(some, {}, &Copy::bytes).bytes / 16;
      const size_t blocks =
          std::min<size_t>(words / kThreads, 8 * gpu_.multiprocessors / some.size() + 16) + 1;
      check(driver().cuLaunchKernel(copier_, blocks, some.size(), 1, kThreads, 1, 1, 0,
                                    as_stream(stream), parameters, nullptr),
            "can't launch a copy");
      copies = copies.subspan(some.size());
    }
  }

 private:
  int attribute(CUdevice_attribute which) const {
    int value = 0;
    check(driver().cuDeviceGetAttribute(&value, which, device_), "can't describe the GPU");
    return value;
  }

  CUdevice device_ = 0;
  CUcontext context_ = nullptr;
  Gpu gpu_;
  char name_[256] = {};
  std::once_flag pool_created_;
  CUmemoryPool pool_ = nullptr;

  std::mutex kernels_mutex_;
  std::map<std::string, std::unique_ptr<LoadedKernel>> kernels_;
  CUfunction copier_ = nullptr;

  std::mutex capture_mutex_;
  std::map<Stream, CUstream> twins_;
};

}  // namespace

std::shared_ptr<runtime::Device> open_device(int index) {
  static std::mutex mutex;
  static std::map<int, std::shared_ptr<CudaDevice>> devices;
  const std::scoped_lock lock(mutex);
  std::shared_ptr<CudaDevice>& device = devices[index];
  if (!device) device = std::make_shared<CudaDevice>(index);
  device->activate();
  return device;
}

}  // namespace sluice::cuda
