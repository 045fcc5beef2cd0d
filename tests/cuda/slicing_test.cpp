#include "cuda/slicing.h"

#include <gtest/gtest.h>

#include "sluice/share.h"

namespace {
bool is_slicing_always = false;
}

// These stand in for libsluice.so.
double sluice_slice_seconds(void* /*stream*/) { return 2e-4; }
double sluice_shortest_slice_seconds() { return 1e-4; }
int sluice_slices_may_round() { return is_slicing_always; }

namespace sluice::cuda {
namespace {

TEST(Slicing, CutsOnlyLongKernelsAndIntoWholeWaves) {
  runtime::Launch launch{
      .tasks = 1 << 20, .threads = 512, .cluster = 8, .work = {.bytes = int64_t{1} << 32}};
  const auto blocks_for = [&](double seconds) {
    launch.slice_seconds = seconds;
    return blocks_per_slice(launch, 132, 4);
  };
  EXPECT_EQ(blocks_for(0), launch.tasks);
  EXPECT_EQ(blocks_for(1), launch.tasks);
  EXPECT_EQ(blocks_for(100e-6) % (132 * 4), 0);
  EXPECT_NEAR(1.0 * launch.tasks / blocks_for(100e-6), 17, 1);
  EXPECT_EQ(blocks_for(1e-9), 132 * 4);
}

TEST(Slicing, LibraryCallsStayWholeUnlessSlicesMayRound) {
  using runtime::SliceLimits;
  is_slicing_always = false;
  EXPECT_EQ(slice_limits(nullptr), (SliceLimits{.kernel_seconds = 2e-4, .call_seconds = 0}));
  EXPECT_EQ(future_slice_limits().call_seconds, 0);
  is_slicing_always = true;
  EXPECT_EQ(slice_limits(nullptr), (SliceLimits{.kernel_seconds = 2e-4, .call_seconds = 2e-4}));
  EXPECT_EQ(future_slice_limits().call_seconds, 1e-4);
}

}  // namespace
}  // namespace sluice::cuda
