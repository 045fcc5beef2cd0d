#include "share/engine/enclosure.h"

#include <utility>

#include "share/engine/gpu.h"
#include "support/error.h"
#include "support/log.h"

namespace sluice::share {
namespace {

constexpr Nanos kLongestPause = 1s;

}  // namespace

CUresult Enclosure::run(CUstream stream, double sm_share, const Launch& launch) {
  const std::shared_lock use(in_use_);
  unused_from_ = now() + kLongestPause;
  CUstream detour = detour_of(stream, sm_share);
  if (!detour || !order(stream, detour) || launch(detour) != CUDA_SUCCESS) return launch(stream);
  return order(detour, stream) ? CUDA_SUCCESS : SLUICE_CU(cuStreamSynchronize, detour);
}

void Enclosure::close() {
  const std::scoped_lock lock(in_use_, mutex_);
  for (const auto& [stream, detour] : detours_) SLUICE_CU(cuStreamSynchronize, detour);
  destroy();
}

void Enclosure::close_if_unused() {
  if (now() < unused_from_.load()) return;
  const std::unique_lock use(in_use_, std::try_to_lock);
  if (!use) return;
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, detour] : detours_) {
    if (SLUICE_CU(cuStreamQuery, detour) == CUDA_ERROR_NOT_READY) return;
  }
  destroy();
}

void Enclosure::destroy() {
  unused_from_ = Nanos::max();
  for (const auto& [stream, detour] : std::exchange(detours_, {}))
    SLUICE_CU(cuStreamDestroy, detour);
  if (green_) SLUICE_CU(cuGreenCtxDestroy, std::exchange(green_, nullptr));
}

CUstream Enclosure::detour_of(CUstream stream, double sm_share) noexcept {
  const std::lock_guard lock(mutex_);
  if (has_failed_) return nullptr;
  if (const auto found = detours_.find(stream); found != detours_.end()) return found->second;
  try {
    const DriverScope scope(context_.handle);
    if (!green_) open(sm_share);
    CUstream detour = nullptr;
    SLUICE_CU_CHECK(cuGreenCtxStreamCreate, &detour, green_, unsigned{CU_STREAM_NON_BLOCKING}, 0);
    return detours_[stream] = detour;
  } catch (const std::exception& error) {
    has_failed_ = true;
    log::warn("long kernels can't be confined: {}", error.what());
    return nullptr;
  }
}

void Enclosure::open(double sm_share) {
  const CUdevice device = context_.gpu.device;
  if (active_primary_context(device) != context_.handle) {
    fail<Error>("the program has a context of its own");
  }
  CUdevResource all{};
  CUdevResource part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  SLUICE_CU_CHECK(cuDeviceGetDevResource, device, &all, CU_DEV_RESOURCE_TYPE_SM);
  SLUICE_CU_CHECK(cuDevSmResourceSplitByCount, &part, &parts, &all, nullptr, 0U,
                  static_cast<unsigned>(sm_share * all.sm.smCount));
  SLUICE_CU_CHECK(cuDevResourceGenerateDesc, &description, &part, 1U);
  SLUICE_CU_CHECK(cuGreenCtxCreate, &green_, description, device,
                  unsigned{CU_GREEN_CTX_DEFAULT_STREAM});
  log::info("long kernels are confined to {} of {} SMs", part.sm.smCount, all.sm.smCount);
}

bool Enclosure::order(CUstream first, CUstream then) {
  const Event event = context_.record(first, false);
  const bool is_ordered =
      event && SLUICE_CU(cuStreamWaitEvent, then, event.handle, 0U) == CUDA_SUCCESS;
  context_.recycle(event);
  return is_ordered;
}

}  // namespace sluice::share
