// Synchronisation, capture, and the lives of streams and contexts.

#include "share/hooks/hook.h"

namespace sluice::share {
namespace {

// Follows a thread client's default stream to where its work went.
constexpr auto on_stream = [](auto next, auto... args) {
  next.redirect(args...);
  return next(args...);
};

constexpr auto synchronise = [](auto next, auto... args) {
  return synchronising([&] { return on_stream(next, args...); });
};

constexpr auto begin_capture = [](auto next, CUstream stream, auto... rest) {
  return while_resident([&] {
    attempt([](Process& process) { process.before_capture(); });
    const CUresult result = next(next.stream(stream), rest...);
    if (result != CUDA_SUCCESS) attempt([](Process& process) { process.after_capture(); });
    return result;
  });
};

constexpr auto end_capture = [](auto next, CUstream stream, CUgraph* graph) {
  stream = next.stream(stream);
  const bool was_capturing = driver().is_capturing(stream);
  const CUresult result = next(stream, graph);
  if (was_capturing && !driver().is_capturing(stream)) {
    attempt([](Process& process) { process.after_capture(); });
  }
  return result;
};

constexpr auto destroy_stream = [](auto next, CUstream stream) {
  if (stream) attempt([&](Process& process) { process.forget_stream(stream); });
  return next(stream);
};

// Any of these may drop the last reference to a primary context.
CUresult end_contexts(CUcontext named, const std::function<CUresult()>& destroy) {
  std::optional<CUresult> result;
  attempt([&](Process& process) {
    Memory& memory = process.memory;
    const auto paused = memory.swapper.pause();
    for (CUcontext gone : process.end_contexts(named, [&] { return !*(result = destroy()); })) {
      memory.ledger.release_all(gone);
      memory.allocator.free_all(gone);
      memory.swapper.drop(gone);
    }
  });
  return result ? *result : destroy();
}

constexpr auto destroy_context = [](auto next, CUcontext handle) {
  return end_contexts(handle, [&] { return next(handle); });
};

constexpr auto destroy_green_context = [](auto next, CUgreenCtx green) {
  CUcontext handle = nullptr;
  driver().cuCtxFromGreenCtx(&handle, green);
  return end_contexts(handle, [&] { return next(green); });
};

constexpr auto release_primary = [](auto next, CUdevice device) {
  return end_contexts(nullptr, [&] { return next(device); });
};

// Whatever ends such a wait may be yet to come, so a drain for a swap must know of it.
constexpr auto wait_on_value = [](auto next, CUstream stream, auto... rest) {
  return while_resident([&] {
    const CUresult result = next(stream, rest...);
    attempt([&](Process& process) {
      StreamQueue* queue =
          !result && process.settings.is_swappable() ? process.route(next.named(stream)) : nullptr;
      if (!queue) return;
      Ticket ticket = queue->client.poller.open(*queue);
      queue->client.track(ticket, true);
    });
    return result;
  });
};

// A context takes hundreds of megabytes. Its device comes last.
constexpr auto create_context = [](auto next, auto... args) {
  return with_room([&] { return next(args...); },
                   std::get<sizeof...(args) - 1>(std::tuple(args...)));
};

// From CUDA 13.3 on. Its last two arguments are a callback and its data.
using Recapture = CUresult(CUstream, CUstreamCaptureMode, CUgraph, void*, void*);

}  // namespace

SLUICE_HOOK_BOTH(cuStreamSynchronize, _ptsz, synchronise);
SLUICE_HOOK(cuEventSynchronize, synchronise);
SLUICE_HOOK(cuCtxSynchronize, synchronise);
SLUICE_HOOK(cuCtxSynchronize_v2, synchronise);

SLUICE_HOOK_BOTH(cuStreamQuery, _ptsz, on_stream);
SLUICE_HOOK_BOTH(cuStreamWaitEvent, _ptsz, on_stream);
SLUICE_HOOK_BOTH(cuStreamAddCallback, _ptsz, on_stream);
SLUICE_HOOK_BOTH(cuLaunchHostFunc, _ptsz, on_stream);
SLUICE_HOOK_BOTH(cuEventRecord, _ptsz, on_stream);
SLUICE_HOOK_BOTH(cuEventRecordWithFlags, _ptsz, on_stream);

SLUICE_HOOK_BOTH(cuStreamBeginCapture_v2, _ptsz, begin_capture);
SLUICE_HOOK_BOTH(cuStreamBeginCaptureToGraph, _ptsz, begin_capture);
SLUICE_HOOK_BOTH_AS(cuStreamBeginCapture, CUresult(CUstream), begin_capture);
SLUICE_HOOK_BOTH_AS(cuStreamBeginRecaptureToGraph, Recapture, begin_capture);
SLUICE_HOOK_BOTH(cuStreamEndCapture, _ptsz, end_capture);

SLUICE_HOOK_BOTH(cuStreamWaitValue32_v2, _ptsz, wait_on_value);
SLUICE_HOOK_BOTH(cuStreamWaitValue64_v2, _ptsz, wait_on_value);
SLUICE_HOOK_BOTH(cuStreamWriteValue32_v2, _ptsz, resident);
SLUICE_HOOK_BOTH(cuStreamWriteValue64_v2, _ptsz, resident);
SLUICE_HOOK_BOTH(cuStreamBatchMemOp_v2, _ptsz, wait_on_value);

SLUICE_HOOK(cuDevicePrimaryCtxRetain, create_context);
SLUICE_HOOK(cuCtxCreate_v4, create_context);
SLUICE_HOOK_AS(cuCtxCreate_v2, CUresult(CUcontext*, unsigned, CUdevice), create_context);
SLUICE_HOOK(cuCtxSetLimit, may_allocate);

SLUICE_HOOK(cuStreamDestroy_v2, destroy_stream);
SLUICE_HOOK(cuCtxDestroy_v2, destroy_context);
SLUICE_HOOK(cuGreenCtxDestroy, destroy_green_context);
SLUICE_HOOK(cuDevicePrimaryCtxRelease_v2, release_primary);
SLUICE_HOOK(cuDevicePrimaryCtxReset_v2, release_primary);
// A program that got an older version of these must not end a stream or context unseen.
SLUICE_HOOK_AS(cuStreamDestroy, CUresult(CUstream), destroy_stream);
SLUICE_HOOK_AS(cuCtxDestroy, CUresult(CUcontext), destroy_context);
SLUICE_HOOK_AS(cuDevicePrimaryCtxRelease, CUresult(CUdevice), release_primary);
SLUICE_HOOK_AS(cuDevicePrimaryCtxReset, CUresult(CUdevice), release_primary);

}  // namespace sluice::share
