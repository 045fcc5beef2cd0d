// Synchronisation, capture, and the ends of streams and contexts.

#include "share/engine/ledger.h"
#include "share/intercept/hook.h"

namespace sluice::share {
namespace {

// Follows a thread client's default stream to where its work went.
constexpr auto on_stream = [](auto next, auto... args) {
  next.redirect(args...);
  return next(args...);
};

constexpr auto synchronise = [](auto next, auto... args) {
  const Nanos called = now();
  const CUresult result = on_stream(next, args...);
  note_synchronisation(called);
  return result;
};

constexpr auto begin_capture = [](auto next, CUstream stream, auto... rest) {
  attempt([](Process& process) { process.before_capture(); });
  const CUresult result = next(next.stream(stream), rest...);
  if (result != CUDA_SUCCESS) attempt([](Process& process) { process.after_capture(); });
  return result;
};

constexpr auto end_capture = [](auto next, CUstream stream, CUgraph* graph) {
  stream = next.stream(stream);
  const bool was_capturing = is_capturing(stream);
  const CUresult result = next(stream, graph);
  if (was_capturing && !is_capturing(stream)) {
    attempt([](Process& process) { process.after_capture(); });
  }
  return result;
};

constexpr auto destroy_stream = [](auto next, CUstream stream) {
  if (stream) attempt([&](Process& process) { process.forget_stream(stream); });
  return next(stream);
};

template <class Destroy, class IsGone>
CUresult end_contexts(Destroy destroy, IsGone is_gone) {
  std::optional<CUresult> result;
  attempt([&](Process& process) {
    const auto forget_if_gone = [&](const Context& context) {
      if (result != CUDA_SUCCESS || !is_gone(context)) return false;
      note_context_gone(context.handle);
      return true;
    };
    process.forget_contexts(forget_if_gone, [&] { result = destroy(); });
  });
  return result ? *result : destroy();
}

constexpr auto destroy_context = [](auto next, CUcontext handle) {
  return end_contexts([&] { return next(handle); },
                      [&](const Context& context) { return context.handle == handle; });
};

// A primary context keeps its handle, but loses its events and memory.
constexpr auto release_primary = [](auto next, CUdevice device) {
  CUcontext primary = active_primary_context(device);
  return end_contexts([&] { return next(device); },
                      [&](const Context& context) {
                        return context.handle == primary && !active_primary_context(device);
                      });
};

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
SLUICE_HOOK_BOTH(cuStreamEndCapture, _ptsz, end_capture);

SLUICE_HOOK(cuStreamDestroy_v2, destroy_stream);
SLUICE_HOOK(cuCtxDestroy_v2, destroy_context);
SLUICE_HOOK(cuDevicePrimaryCtxRelease_v2, release_primary);
SLUICE_HOOK(cuDevicePrimaryCtxReset_v2, release_primary);
// A program that got an older version of these must not end a stream or context unseen.
SLUICE_HOOK_AS(cuStreamDestroy, CUresult(CUstream), destroy_stream);
SLUICE_HOOK_AS(cuDevicePrimaryCtxRelease, CUresult(CUdevice), release_primary);
SLUICE_HOOK_AS(cuDevicePrimaryCtxReset, CUresult(CUdevice), release_primary);

}  // namespace sluice::share
