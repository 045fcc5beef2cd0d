#include "share/runtime/sm_partition.h"

#include "support/log.h"

namespace sluice::share {

CUresult SmPartition::issue(const KernelLaunch& launch) {
  const std::shared_lock use(in_use_);
  unused_from_ = clock_.now() + timing::kPartitionLinger;
  KernelLaunch inside = launch;
  inside.stream = detour_of(launch.stream);
  if (!inside.stream || !order(launch.stream, inside.stream) || inside.issue())
    return launch.issue();
  return order(inside.stream, launch.stream) ? CUDA_SUCCESS
                                             : driver_.cuStreamSynchronize(inside.stream);
}

void SmPartition::close() {
  const std::scoped_lock lock(in_use_, mutex_);
  for (const auto& [stream, detour] : detours_) driver_.cuStreamSynchronize(detour);
  destroy();
}

void SmPartition::close_if_unused() {
  if (clock_.now() < unused_from_.load()) return;
  const std::unique_lock use(in_use_, std::try_to_lock);
  if (!use) return;
  const std::lock_guard lock(mutex_);
  for (const auto& [stream, detour] : detours_) {
    if (driver_.cuStreamQuery(detour) == CUDA_ERROR_NOT_READY) return;
  }
  destroy();
}

void SmPartition::destroy() {
  unused_from_ = Clock::kNever;
  for (const auto& [stream, detour] : std::exchange(detours_, {})) driver_.cuStreamDestroy(detour);
  if (green_) driver_.cuGreenCtxDestroy(std::exchange(green_, nullptr));
}

CUstream SmPartition::detour_of(CUstream stream) noexcept {
  const std::lock_guard lock(mutex_);
  if (has_failed_) return nullptr;
  if (const auto found = detours_.find(stream); found != detours_.end()) return found->second;
  try {
    const DriverScope scope = context_.enter();
    if (!green_) open();
    CUstream detour = nullptr;
    driver_.cuGreenCtxStreamCreate.checked(&detour, green_, CU_STREAM_NON_BLOCKING, 0);
    return detours_[stream] = detour;
  } catch (const std::exception& error) {
    has_failed_ = true;
    log::warn("long kernels can't be confined: {}", error.what());
    return nullptr;
  }
}

void SmPartition::open() {
  if (!context_.is_primary) fail<Error>("the program has a context of its own");
  const CUdevice device = context_.gpu.device;
  CUdevResource all{}, part{};
  unsigned parts = 1;
  CUdevResourceDesc description = nullptr;
  driver_.cuDeviceGetDevResource.checked(device, &all, CU_DEV_RESOURCE_TYPE_SM);
  const auto wanted = static_cast<unsigned>(sm_share_ * all.sm.smCount);
  driver_.cuDevSmResourceSplitByCount.checked(&part, &parts, &all, nullptr, 0, wanted);
  driver_.cuDevResourceGenerateDesc.checked(&description, &part, 1);
  driver_.cuGreenCtxCreate.checked(&green_, description, device, CU_GREEN_CTX_DEFAULT_STREAM);
  log::info("long kernels are confined to {} of {} SMs", part.sm.smCount, all.sm.smCount);
}

bool SmPartition::order(CUstream first, CUstream then) {
  const Event event = context_.record(first, false);
  const bool is_ordered = event && !driver_.cuStreamWaitEvent(then, event.handle, 0);
  context_.recycle(event);
  return is_ordered;
}

}  // namespace sluice::share
