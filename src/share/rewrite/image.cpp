#include "share/rewrite/image.h"

#include <dlfcn.h>

#include <algorithm>

namespace sluice::share {
namespace {

constexpr uint32_t kWrapperMagic = 0x466243b1, kFatMagic = 0xba55ed50;
constexpr uint64_t kLargestCubin = 1 << 30;

// What nvcc puts in a program, around a pointer to the fat binary.
struct Wrapper {
  uint32_t magic, version;
  const void* image;
};

struct FatHeader {
  uint32_t magic;
  uint16_t version, size;
  uint64_t entries_size;
};

struct FatEntry {
  static constexpr uint16_t kCubin = 2;
  static constexpr uint64_t kLz4 = 0x2000, kZstd = 0x8000, kArchitectureSpecific = 0x100000;

  uint16_t kind, version;
  uint32_t header_size;
  uint64_t padded_size;
  uint32_t compressed_size, unused[2], architecture, name[2];
  uint64_t flags, reserved, whole_size;
};

// These two are on almost every system, so the library needn't depend on them.
template <class Function>
Function* decompressor(const char* file, const char* name) {
  void* library = dlopen(file, RTLD_LAZY);
  void* function = library ? dlsym(library, name) : nullptr;
  if (!function) throw Refusal("its image is compressed, and libzstd or liblz4 is missing");
  return reinterpret_cast<Function*>(function);
}

std::string unpack(const FatEntry& entry, std::string_view stored) {
  if (!(entry.flags & (FatEntry::kLz4 | FatEntry::kZstd))) return std::string(stored);
  if (entry.whole_size > kLargestCubin) throw Refusal("its image is over 1 GiB");
  const std::string_view packed = part_of(stored, 0, entry.compressed_size);
  std::string whole(entry.whole_size, '\0');
  size_t size = 0;
  if (entry.flags & FatEntry::kZstd) {
    using Zstd = size_t(char*, size_t, const char*, size_t);
    size = decompressor<Zstd>("libzstd.so.1", "ZSTD_decompress")(whole.data(), whole.size(),
                                                                 packed.data(), packed.size());
  } else {
    using Lz4 = int(const char*, char*, int, int);
    size = decompressor<Lz4>("liblz4.so.1", "LZ4_decompress_safe")(
        packed.data(), whole.data(), std::ssize(packed), std::ssize(whole));
  }
  if (size != whole.size()) throw Refusal("its image is malformed");
  return whole;
}

}  // namespace

std::string_view extent_of_image(const void* image) {
  const auto* start = static_cast<const char*>(image);
  const auto head = [&]<class T>(T) { return read_at<T>({start, sizeof(T)}, 0); };
  const uint32_t magic = head(uint32_t());
  if (magic == kWrapperMagic) return extent_of_image(head(Wrapper()).image);
  if (magic == kFatMagic) return {start, head(FatHeader()).size + head(FatHeader()).entries_size};
  if (bytes_of(magic) != ELFMAG) return {};
  // Its tables come last.
  const Elf64_Ehdr elf = head(Elf64_Ehdr());
  return {start, std::max(elf.e_shoff + uint64_t{elf.e_shnum} * elf.e_shentsize,
                          elf.e_phoff + uint64_t{elf.e_phnum} * elf.e_phentsize)};
}

Cubin find_cubin(std::string_view image, int architecture, std::string_view kernel) {
  if (image.starts_with(ELFMAG)) return Cubin(std::string(image));

  // As the driver chooses: the latest of the GPU's family that it can run.
  std::vector<std::pair<FatEntry, std::string_view>> candidates;
  if (image.starts_with(bytes_of(kFatMagic))) {
    const auto header = read_at<FatHeader>(image, 0);
    for (std::string_view rest = part_of(image, header.size, header.entries_size); !rest.empty();) {
      const auto entry = read_at<FatEntry>(rest, 0);
      if (entry.header_size < sizeof entry) throw Refusal("its image is malformed");
      const std::string_view stored = part_of(rest, entry.header_size, entry.padded_size);
      const auto built_for = static_cast<int>(entry.architecture);
      if (entry.kind == FatEntry::kCubin && built_for / 10 == architecture / 10 &&
          built_for <= architecture) {
        candidates.emplace_back(entry, stored);
      }
      rest.remove_prefix(entry.header_size + stored.size());
    }
  }
  std::ranges::stable_sort(candidates, std::greater(), [](const auto& one) {
    return std::pair(one.first.architecture, one.first.flags & FatEntry::kArchitectureSpecific);
  });
  for (const auto& [entry, stored] : candidates) {
    Cubin cubin(unpack(entry, stored));
    if (cubin.find(std::string(".text.").append(kernel))) return cubin;
  }
  throw Refusal("the driver compiled it from PTX");
}

}  // namespace sluice::share
