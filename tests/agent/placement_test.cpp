#include "agent/placement.h"

#include <gmock/gmock.h>

namespace sluice::agent {
namespace {

using testing::ElementsAre;

const std::set<std::string> kAll{"a.low0", "a.low1", "b.low0", "b.low1"};

std::vector<Gpu> loaded(double a, double b) {
  return {{.uuid = "a", .server_load = a}, {.uuid = "b", .server_load = b}};
}

TEST(Placement, GoesBesideTheLessBusyServer) {
  EXPECT_THAT(choose_shares({kAll}, loaded(0.6, 0.2), {}), ElementsAre("b.low0"));
  EXPECT_THAT(choose_shares({kAll}, loaded(0.2, 0.6), {}), ElementsAre("a.low0"));
}

TEST(Placement, WeighsOtherJobsAgainstAServer) {
  EXPECT_THAT(choose_shares({kAll}, loaded(0, 0.4), {"a"}), ElementsAre("b.low0"));
  EXPECT_THAT(choose_shares({kAll}, loaded(0, 0.6), {"a"}), ElementsAre("a.low0"));
}

TEST(Placement, GivesEachShareAGpuOfItsOwn) {
  EXPECT_THAT(choose_shares({kAll, {}, 2}, loaded(0, 1), {}), ElementsAre("a.low0", "b.low0"));
  EXPECT_THAT(choose_shares({kAll, {"a.low1"}, 2}, loaded(0, 1), {}),
              ElementsAre("a.low1", "b.low0"));
}

TEST(Placement, GivesNoMoreThanThereIs) {
  EXPECT_THAT(choose_shares({{"b.low1"}, {}, 9}, loaded(0, 1), {}), ElementsAre("b.low1"));
}

}  // namespace
}  // namespace sluice::agent
