// Loading modules and libraries. A job keeps their images, for the kernels that it may rewrite.

#include "share/hooks/hook.h"
#include "share/rewrite/image.h"

namespace sluice::share {
namespace {

constexpr size_t kLargestImage = size_t{1} << 30;

bool is_nvidias(std::optional<std::string_view> file) {
  return file && std::ranges::any_of(
                     std::array{"libcublas", "libcudnn", "libcufft", "libcurand", "libcusolver",
                                "libcusparse", "libcutensor", "libnccl", "libnpp", "libnv"},
                     [&](const char* name) { return file->starts_with(name); });
}

template <class Owner>
void keep_image(Owner owner, const void* caller, const std::function<void(Image&)>& fill) {
  attempt([&](Process& process) {
    if (!process.may_slice() || process.settings.rewriting == Rewriting::kOff) return;
    auto image = std::make_shared<Image>();
    image->is_nvidias = is_nvidias(file_holding(caller));
    try {
      if (!image->is_nvidias) fill(*image);
    } catch (const InputError&) {
      return;  // Its kernels stay whole.
    }
    process.environment.kernel_copies.note_loaded(owner, std::is_same_v<Owner, CUlibrary>, image);
  });
}

constexpr auto load_data = [](auto next, auto* owner, const void* data, auto... options) {
  const CUresult result = may_allocate(next, owner, data, options...);
  if (result != CUDA_SUCCESS) return result;
  keep_image(*owner, next.caller, [&](Image& image) {
    image.bytes = extent_of_image(data);
    const auto file = file_holding(image.bytes.data());
    image.is_nvidias = is_nvidias(file);
    if (!file) image.bytes = image.storage = image.bytes;  // The program may free it.
  });
  return result;
};

constexpr auto load_file = [](auto next, auto* owner, const char* path, auto... options) {
  const CUresult result = may_allocate(next, owner, path, options...);
  if (result != CUDA_SUCCESS) return result;
  keep_image(*owner, next.caller,
             [&](Image& image) { image.bytes = image.storage = read_file(path, kLargestImage); });
  return result;
};

constexpr auto unload = [](auto next, auto owner) {
  attempt([&](Process& process) { process.environment.kernel_copies.note_unloading(owner); });
  return may_block(next, owner);
};

}  // namespace

SLUICE_HOOK(cuModuleLoad, load_file);
SLUICE_HOOK(cuModuleLoadData, load_data);
SLUICE_HOOK(cuModuleLoadDataEx, load_data);
SLUICE_HOOK(cuModuleLoadFatBinary, load_data);
SLUICE_HOOK(cuModuleUnload, unload);
SLUICE_HOOK(cuLibraryLoadFromFile, load_file);
SLUICE_HOOK(cuLibraryLoadData, load_data);
SLUICE_HOOK(cuLibraryUnload, unload);

// Loading is lazy, so these may do it.
SLUICE_HOOK(cuModuleGetFunction, may_allocate);
SLUICE_HOOK(cuLibraryGetModule, may_allocate);
SLUICE_HOOK(cuKernelGetFunction, may_allocate);
SLUICE_HOOK(cuFuncLoad, may_allocate);

}  // namespace sluice::share
