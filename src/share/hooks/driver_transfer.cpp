// Copies and memsets.

#include <cudaTypedefs.h>

#include <numeric>

#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

// A copy's size is its last size_t, or is in its descriptor.
template <class Argument>
void read_size(Argument argument, size_t& bytes) {
  if constexpr (std::is_same_v<Argument, size_t>) {
    bytes = argument;
  } else if constexpr (requires { argument->WidthInBytes; }) {
    if (!argument) return;
    bytes = argument->WidthInBytes * argument->Height;
    if constexpr (requires { argument->Depth; }) bytes *= argument->Depth;
  }
}

template <class Function, class... Args>
CUresult transfer(Transfer whole, Next<Function> next, Args... args) {
  constexpr bool kIsAsync = (std::is_same_v<Args, CUstream> || ...);
  const auto issue = [&] { return next(args...); };
  whole.function = next.name;
  whole.stream = next.redirect(args...);
  whole.issue = std::cref(issue);
  return kIsAsync ? schedule(whole) : synchronising([&] { return schedule(whole); });
}

template <class Address>
Address advanced(Address address, size_t bytes) {
  return std::bit_cast<Address>(std::bit_cast<uintptr_t>(address) + bytes);
}

constexpr auto copy_run = [](auto next, auto to, auto from, size_t bytes, auto... stream) {
  const auto part = [&](size_t first, size_t count) {
    return next(advanced(to, first), advanced(from, first), count, next.stream(stream)...);
  };
  return transfer({.kind = Kind::kCopy, .bytes = bytes, .issue_part = std::cref(part)}, next, to,
                  from, bytes, stream...);
};

constexpr auto copy = [](auto next, auto... args) {
  size_t bytes = 0;
  (read_size(args, bytes), ...);
  return transfer({Kind::kCopy, bytes}, next, args...);
};

// The template argument is the position of the sizes, which their count follows.
template <size_t kSizes>
constexpr auto copy_batch = [](auto next, auto... args) {
  const std::tuple all(args...);
  const size_t* sizes = std::get<kSizes>(all);
  const size_t bytes = sizes ? std::reduce(sizes, sizes + std::get<kSizes + 1>(all)) : 0;
  return transfer({Kind::kCopy, bytes}, next, args...);
};

constexpr auto copy_boxes = [](auto next, size_t count, CUDA_MEMCPY3D_BATCH_OP* boxes,
                               auto... rest) {
  size_t bytes = 0;
  for (const auto& box : std::span(boxes, boxes ? count : 0)) {
    bytes += box.extent.width * box.extent.height * box.extent.depth;
  }
  return transfer({Kind::kCopy, bytes}, next, count, boxes, rest...);
};

constexpr auto decompress = [](auto next, CUmemDecompressParams* parts, size_t count,
                               auto... rest) {
  size_t bytes = 0;
  for (const auto& part : std::span(parts, parts ? count : 0)) bytes += part.dstNumBytes;
  return transfer({Kind::kCopy, bytes}, next, parts, count, rest...);
};

constexpr auto fill = [](auto next, CUdeviceptr to, auto value, size_t count, auto... stream) {
  const auto part = [&](size_t first, size_t bytes) {
    return next(to + first, value, bytes / sizeof value, next.stream(stream)...);
  };
  return transfer(
      {.kind = Kind::kMemset, .bytes = count * sizeof value, .issue_part = std::cref(part)}, next,
      to, value, count, stream...);
};

constexpr auto fill_rows = [](auto next, CUdeviceptr to, size_t pitch, auto value, size_t width,
                              size_t height, auto... stream) {
  return transfer({Kind::kMemset, width * height * sizeof value}, next, to, pitch, value, width,
                  height, stream...);
};

using FirstBatch = std::remove_pointer_t<PFN_cuMemcpyBatchAsync_v12080>;
using FirstBoxes = std::remove_pointer_t<PFN_cuMemcpy3DBatchAsync_v12080>;

}  // namespace

SLUICE_HOOK_BOTH(cuMemcpy, _ptds, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyPeer, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpyHtoD_v2, _ptds, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyDtoH_v2, _ptds, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyDtoD_v2, _ptds, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyDtoA_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpyAtoD_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpyHtoA_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpyAtoH_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpyAtoA_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpy2D_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpy2DUnaligned_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpy3D_v2, _ptds, copy);
SLUICE_HOOK_BOTH(cuMemcpy3DPeer, _ptds, copy);

SLUICE_HOOK_BOTH(cuMemcpyAsync, _ptsz, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyPeerAsync, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemcpyHtoDAsync_v2, _ptsz, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyDtoHAsync_v2, _ptsz, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyDtoDAsync_v2, _ptsz, copy_run);
SLUICE_HOOK_BOTH(cuMemcpyHtoAAsync_v2, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemcpyAtoHAsync_v2, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemcpy2DAsync_v2, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemcpy3DAsync_v2, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemcpy3DPeerAsync, _ptsz, copy);
SLUICE_HOOK_BOTH(cuMemPrefetchAsync_v2, _ptsz, copy);
SLUICE_HOOK_BOTH_AS(cuMemPrefetchAsync, CUresult(CUdeviceptr, size_t, CUdevice, CUstream), copy);

SLUICE_HOOK_BOTH(cuMemcpyBatchAsync_v2, _ptsz, copy_batch<2>);
SLUICE_HOOK_BOTH_AS(cuMemcpyBatchAsync, FirstBatch, copy_batch<2>);
SLUICE_HOOK_BOTH(cuMemcpy3DBatchAsync_v2, _ptsz, copy_boxes);
SLUICE_HOOK_BOTH_AS(cuMemcpy3DBatchAsync, FirstBoxes, copy_boxes);
SLUICE_HOOK_BOTH(cuMemPrefetchBatchAsync, _ptsz, copy_batch<1>);
SLUICE_HOOK_BOTH(cuMemDiscardAndPrefetchBatchAsync, _ptsz, copy_batch<1>);
SLUICE_HOOK_BOTH(cuMemBatchDecompressAsync, _ptsz, decompress);

SLUICE_HOOK_BOTH(cuMemsetD8_v2, _ptds, fill);
SLUICE_HOOK_BOTH(cuMemsetD16_v2, _ptds, fill);
SLUICE_HOOK_BOTH(cuMemsetD32_v2, _ptds, fill);
SLUICE_HOOK_BOTH(cuMemsetD2D8_v2, _ptds, fill_rows);
SLUICE_HOOK_BOTH(cuMemsetD2D16_v2, _ptds, fill_rows);
SLUICE_HOOK_BOTH(cuMemsetD2D32_v2, _ptds, fill_rows);

SLUICE_HOOK_BOTH(cuMemsetD8Async, _ptsz, fill);
SLUICE_HOOK_BOTH(cuMemsetD16Async, _ptsz, fill);
SLUICE_HOOK_BOTH(cuMemsetD32Async, _ptsz, fill);
SLUICE_HOOK_BOTH(cuMemsetD2D8Async, _ptsz, fill_rows);
SLUICE_HOOK_BOTH(cuMemsetD2D16Async, _ptsz, fill_rows);
SLUICE_HOOK_BOTH(cuMemsetD2D32Async, _ptsz, fill_rows);

}  // namespace sluice::share
