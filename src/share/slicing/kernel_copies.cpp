#include "share/slicing/kernel_copies.h"

#include "share/rewrite/image.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr const char* kIsNvidias = "it is from one of NVIDIA's libraries";

// Their image doesn't tell where a program links them statically.
bool is_named_like_nvidias(std::string_view kernel) {
  return std::ranges::any_of(
      std::array{"cublas", "cudnn", "cufft", "cusolver", "cusparse", "nccl", "nvjet", "xmma"},
      [&](const char* mark) { return kernel.find(mark) != kernel.npos; });
}

}  // namespace

void KernelCopies::note_loaded(void* owner, bool is_library, std::shared_ptr<const Image> image) {
  const std::lock_guard lock(mutex_);
  images_[owner] = {std::move(image), is_library};
}

void KernelCopies::note_unloading(void* owner) {
  const auto paused = pause();
  std::unique_lock lock(mutex_);
  images_.erase(owner);
  pending_.clear();
  std::vector<std::pair<const Context*, CUmodule>> ours;
  // The driver may reuse the kernels' handles, and one with no known owner may be among them.
  std::erase_if(copies_, [&](const auto& one) {
    const auto& [key, known] = one;
    if (known.owner == owner && known.module && !key.first->is_gone)
      ours.emplace_back(key.first, known.module);
    return !known.owner || known.owner == owner;
  });
  lock.unlock();
  for (const auto& [context, module] : ours) {
    const DriverScope scope = context->enter();
    driver_.cuModuleUnload(module);
  }
}

std::shared_ptr<const KernelCopies::Entry> KernelCopies::find(const Context& context,
                                                              CUfunction kernel, bool waits) {
  const Key key{&context, kernel};
  if (waits) {
    const auto paused = pause();
    make(key);
  }
  const std::lock_guard lock(mutex_);
  Known& known = copies_[key];
  if (!known.entry) {
    known.entry = std::make_shared<Entry>();
    pending_.push_back(key);
    if (!maker_) maker_ = clock_.repeat("sluice-rewrite", [this] { return make_pending(); });
    maker_->wake();
  }
  return known.entry;
}

Nanos KernelCopies::make_pending() {
  while (true) {
    const auto paused = pause();
    std::unique_lock lock(mutex_);
    if (pending_.empty()) return 1h;
    const Key key = pending_.front();
    pending_.pop_front();
    lock.unlock();
    make(key);
  }
}

// Copying is paused.
void KernelCopies::make(Key key) {
  if (const std::lock_guard lock(mutex_); copies_[key].is_made || key.first->is_gone) return;
  Entry entry;
  Known known{.is_made = true};
  try {
    const DriverScope scope = key.first->enter();
    entry = {load_copy(key, known), nullptr};
  } catch (const Refusal& refusal) {
    entry.why_not = refusal.reason;
  } catch (const std::exception& error) {
    log::info("a rewritten kernel was refused: {}", error.what());
    entry.why_not = "the driver refused its copy";
  }
  known.entry = std::make_shared<Entry>(std::move(entry));
  const std::lock_guard lock(mutex_);
  copies_[key] = known;
}

KernelCopy KernelCopies::load_copy(Key key, Known& known) {
  CUfunction original = key.second;
  const char* name = "";
  known.owner = owner_of(original, name);
  if (is_named_like_nvidias(name)) throw Refusal(kIsNvidias);
  if (!known.owner) throw Refusal("Sluice didn't see its image being loaded");
  const auto image = with_lock(mutex_, [&] { return images_.at(known.owner).image; });
  if (image->is_nvidias) throw Refusal(kIsNvidias);

  const Nanos start = clock_.now();
  RewrittenKernel rewritten =
      rewrite_kernel(find_cubin(image->bytes, key.first->gpu.architecture, name), name);
  KernelCopy copy{.parameters = std::move(rewritten.parameters)};
  driver_.cuModuleLoadData.checked(&known.module, rewritten.cubin.data());
  driver_.cuModuleGetFunction.checked(&copy.function, known.module, name);

  const auto attribute = [&](CUfunction function, CUfunction_attribute which) {
    int value = 0;
    driver_.cuFuncGetAttribute.checked(&value, which, function);
    return value;
  };
  for (const auto fact : {CU_FUNC_ATTRIBUTE_NUM_REGS, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES,
                          CU_FUNC_ATTRIBUTE_BINARY_VERSION}) {
    if (attribute(original, fact) != attribute(copy.function, fact))
      throw Refusal("the driver runs other code than its image holds");
  }
  if (attribute(original, CU_FUNC_ATTRIBUTE_REQUIRED_CLUSTER_WIDTH) > 0)
    throw Refusal("its blocks are launched to run together");
  for (const auto setting : {CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                             CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT}) {
    driver_.cuFuncSetAttribute.checked(copy.function, setting, attribute(original, setting));
  }
  copy.most_shared_bytes = attribute(original, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
  log::debug("rewrote {} in {:.0f} ms", name, 1e3 * seconds(clock_.now() - start));
  return copy;
}

// A launch may name a CUkernel, in which case this replaces it by its function.
void* KernelCopies::owner_of(CUfunction& kernel, const char*& name) {
  const auto images = with_lock(mutex_, [&] { return images_; });
  CUlibrary library = nullptr;
  CUmodule module = nullptr;
  if (driver_.cuFuncGetName(&name, kernel) || driver_.cuFuncGetModule(&module, kernel)) {
    auto* handle = reinterpret_cast<CUkernel>(kernel);
    driver_.cuKernelGetName.checked(&name, handle);
    driver_.cuKernelGetFunction.checked(&kernel, handle);
    driver_.cuKernelGetLibrary(&library, handle);
    return images.contains(library) ? library : nullptr;
  }
  if (images.contains(module)) return module;

  // A library's function doesn't know its library.
  for (const auto& [owner, loaded] : images) {
    CUkernel candidate = nullptr;
    CUfunction function = nullptr;
    const bool has_it =
        loaded.is_library && !loaded.image->is_nvidias &&
        !driver_.cuLibraryGetKernel(&candidate, static_cast<CUlibrary>(owner), name) &&
        !driver_.cuKernelGetFunction(&function, candidate);
    if (has_it && function == kernel) return owner;
  }
  return nullptr;
}

}  // namespace sluice::share
